import pytest

from runwright import InvalidInput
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


FILE = '# Shared.\nread_only = true\nmount = ["/a", "~/b:rw",]\n\nmemory_limit = "1GiB"  # less\n'


def load_file(home, content, **overrides):
    home.mkdir(exist_ok=True)
    data = content if isinstance(content, bytes) else content.encode()
    (home / "settings.toml").write_bytes(data)
    return load_settings(home=home, **overrides)


def test_a_flag_wins_over_a_variable_and_that_over_the_file(home, monkeypatch):
    monkeypatch.setenv("TB_USER_ID", "variable")
    monkeypatch.setenv("RUNWRIGHT_PORT", "2")
    monkeypatch.setenv("RUNWRIGHT_CELL_TIMEOUT", "")
    written = 'user = "file"\nport = 3\ncell_timeout = 7\nmax_usd_per_run = 1\nworkdir = ""\n'
    prices = '[model_prices."a/b"]\nprompt = 1\ncompletion = 2'
    settings = load_file(home, written + prices, port=1)
    names = ["port", "user", "cell_timeout", "max_usd_per_run", "workdir"]
    assert [(getattr(settings, name), settings.source_of(name)) for name in names] == [
        (1, "flag"),
        ("variable", "TB_USER_ID"),
        (7, "settings.toml"),
        (1, "settings.toml"),
        (None, "default"),
    ]
    assert settings.model_prices["a/b"].completion == 2


@pytest.mark.parametrize(
    "content",
    [
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("\n", "\r\n"),
        FILE.replace("\n", "\r"),
        FILE.replace("read_only", "  READ-ONLY").replace("mount", "RUNWRIGHT_MOUNT").rstrip(),
        '--read-only = "yes"\nmount = "/a, ~/b:rw"\nmemory_limit = 1_073_741_824',
    ],
    ids=["bom", "utf-16", "crlf", "cr", "case", "as-flags"],
)
def test_the_file_is_read_as_people_save_it(home, content):
    settings = load_file(home, content)
    assert settings.read_only and settings.mount == ["/a", "~/b:rw"]
    assert settings.memory_limit == 2**30


@pytest.mark.parametrize(
    ("content", "hint"),
    [
        ("readonly = true", "Did you mean read_only"),
        ("[sandbox]\nmount = []", "no sections"),
        ('home = "/x"', "RUNWRIGHT_HOME"),
        ("read-only = true\nread_only = false", "twice"),
        ("\nopenrouter_api_key = hunter2", "line 2"),
        ('openrouter_base_url = "hunter2"', "openrouter_base_url: must be"),
        ("cell_timeout = -1", "cell_timeout: Input should be greater"),
        ('mount = ["data:rw"]', "must start with /"),
        ('mcp_config = "mcp.json"', "must start with /"),
        ('user = "é"'.encode("cp1252"), "UTF-8"),
        ("mount = " + "[" * 100_000, "nested"),
        ("#" * 2**21, "1 MiB"),
        ("user =\xa0'ada'", "no-break space"),
    ],
    ids=range(13),
)
def test_a_bad_file_is_named_with_the_cause(home, content, hint):
    with pytest.raises(InvalidInput, match=r"settings\.toml") as refusal:
        load_file(home, content)
    assert hint in str(refusal.value) and "hunter2" not in str(refusal.value)
