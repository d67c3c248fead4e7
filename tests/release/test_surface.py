from tests.release import surface


def test_the_public_surface_is_as_recorded():
    current, recorded = surface.current(), surface.recorded()
    assert sorted(recorded - current) == [], "programs rely on these: put them back"
    assert sorted(current - recorded) == [], "if these are meant to last, run `make surface`"
