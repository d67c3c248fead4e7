from hypothesis import given
from hypothesis import strategies as st

from runwright.sandbox.output import Stream, clip


@given(st.lists(st.text("abc\n", max_size=80)), st.integers(1, 50))
def test_a_stream_keeps_everything_or_exactly_its_head_and_tail(pieces, half):
    stream, whole = Stream(2 * half), "".join(pieces)
    for piece in pieces:
        stream.write(piece.encode())
    gap = f"\n[... {len(whole) - 2 * half:,} bytes were not kept ...]\n"
    assert stream.text() == (whole[:half] + gap + whole[-half:] if stream.truncated else whole)


@given(st.integers(0, 3000), st.integers(200, 1000))
def test_clipped_text_fits_with_its_hint(length, limit):
    clipped = clip("x" * length, limit, "see more")
    assert len(clipped) <= limit
    assert ("see more" in clipped) == (length > limit)
