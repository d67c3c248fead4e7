import pytest

from runwright.errors import InvalidInput
from runwright.settings import load_settings


def test_a_flag_wins_over_a_variable_and_ours_over_a_legacy_one(monkeypatch):
    monkeypatch.setenv("TB_USER_ID", " Legacy ")
    assert load_settings().user == "legacy"
    monkeypatch.setenv("RUNWRIGHT_USER", "ours")
    assert load_settings().user == "ours"
    assert load_settings(user="flag").user == "flag"


def test_lists_and_sizes_are_read_as_people_type_them(monkeypatch):
    monkeypatch.setenv("RUNWRIGHT_PLAN_PACKAGES", "pandas, numpy,")
    monkeypatch.setenv("RUNWRIGHT_MEMORY_LIMIT", "512MiB")
    settings = load_settings()
    assert (settings.plan_packages, settings.memory_limit) == (["pandas", "numpy"], 512 * 2**20)


@pytest.mark.parametrize(
    ("variable", "value"),
    [("RUNWRIGHT_SANDBOX", "docker"), ("RUNWRIGHT_CELL_TIMEOUT", "nan"), ("TB_USER_ID", " ")],
)
def test_a_bad_value_names_its_variable(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(InvalidInput, match=variable):
        load_settings()
