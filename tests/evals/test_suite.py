import gzip
import json
import tracemalloc

import pytest

from runwright import InvalidInput, LimitExceeded
from runwright.evals.spec import make_spec, parse_options
from runwright.evals.suite import read_samples, read_suite
from runwright.settings import load_settings
from tests.evals.support import FUNCTION_CASE, numbered_cases, write_lines

FIRST = '{"id": "café", "task": "日本語\u2028, }", "check": "assert answer", "public_check": "1"}'
SECOND = '{"id": "2", "task": "Two", "check": "pass"}'
CLEAN = f"{FIRST}\n{SECOND}\n"


@pytest.fixture
def settings(home):
    return load_settings(home=home)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.rstrip().encode(),
        f"\n# Cases\n  {FIRST}  \n\n// More\n\ufeff{SECOND}\n\n".encode(),
        CLEAN.replace("}\n", ", },\n").encode(),
        CLEAN.replace('"task"', '"Task"').replace("public_check", "publicCheck").encode(),
        CLEAN.replace('"2"', '2, "source": {"a": 1}').encode(),
        gzip.compress(CLEAN.encode("utf-8-sig")),
        gzip.compress(f"{FIRST}\n".encode()) + gzip.compress(SECOND.encode()),
    ],
    ids=[
        "clean",
        "bom",
        "utf-16",
        "crlf",
        "cr",
        "no-newline",
        "comments",
        "commas",
        "case",
        "extra",
        "gzip",
        "gzips",
    ],
)
def test_a_suite_reads_the_same_however_it_was_saved(settings, tmp_path, content):
    (path := tmp_path / "Suite é.JSONL").write_bytes(content)
    assert [case.model_dump() for case in read_suite(settings, path)] == [
        json.loads(FIRST),
        json.loads(SECOND) | {"public_check": None},
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"id": "b", "task": ', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('["b"]', "not a JSON object"),
        ('{"id": "b", "task": "t"}', "`check` is missing"),
        ('{"id": "b", "task": "t", "check": " "}', "`check` is empty"),
        ('{"id": "b", "task": ["t"], "check": "1"}', "`task` must be text"),
        ('{"id": "b", "task": "t", "check": "assert ("}', "`check` is not valid Python"),
        ('{"id": "b", "task": "t", "check": "1", "public_check": "return"}', "`public_check` is"),
        (json.dumps(FUNCTION_CASE | {"entry_point": "f); g("}), "must be the name of a function"),
        (SECOND.replace('"2"', "2"), "duplicate id '2', also on line 1"),
        ("\udce9", "not UTF-8"),
    ],
    ids=lambda value: value[:30].encode(errors="replace").decode(),
)
def test_a_bad_line_is_named(settings, tmp_path, line, cause):
    path = tmp_path / "suite.jsonl"
    path.write_bytes(f"{SECOND}\r\n\r\n{line}\r\n".encode(errors="surrogateescape"))
    with pytest.raises(InvalidInput, match=r"suite\.jsonl, line 3: ") as refusal:
        read_suite(settings, path)
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "has no cases"),
        (gzip.compress(CLEAN.encode())[:-20], "damaged"),
        (None, "Can't read"),
    ],
    ids=["empty", "damaged", "missing"],
)
def test_a_file_without_cases_is_refused(settings, tmp_path, content, cause):
    if content:
        (tmp_path / "suite").write_bytes(content)
    with pytest.raises(InvalidInput, match=cause):
        read_suite(settings, tmp_path / "suite")


def test_a_gzip_bomb_is_refused_without_being_unpacked(home, tmp_path):
    (bomb := tmp_path / "bomb.gz").write_bytes(gzip.compress(b"\n" * 2**23) * 100)
    settings = load_settings(home=home, eval_file_limit="1MiB")
    tracemalloc.start()
    try:
        with pytest.raises(LimitExceeded, match="RUNWRIGHT_EVAL_FILE_LIMIT"):
            read_suite(settings, bomb)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_samples_of_both_forms_are_matched_to_cases(settings, tmp_path):
    cases = read_suite(settings, numbered_cases(2))
    lines = [{"id": "n1", "answer": ""}, {"task_id": "n1", "completion": "  b"}]
    path = write_lines(tmp_path / "samples.jsonl", lines)
    assert read_samples(settings, path, cases) == {"n0": [], "n1": ["", "  b"]}
    write_lines(path, [*lines, {"id": "n2", "answer": "c"}])
    with pytest.raises(InvalidInput, match="line 3: the suite has no case 'n2'"):
        read_samples(settings, path, cases)


def test_single_tries_each_model_and_other_modes_get_all(settings):
    options = parse_options(modes=["Single", "cascade", "single"], models=["a", "b"], limit=2)
    spec = make_spec(settings, numbered_cases(5), None, options)
    assert [variant.name for variant in spec.variants] == ["single a", "single b", "cascade a, b"]
    assert [attempt.case.id for attempt in spec.attempts()] == 3 * ["n0"] + 3 * ["n1"]


@pytest.mark.parametrize(
    ("samples", "options", "cause"),
    [
        (None, {"repeat": 0}, "repeat"),
        (None, {"limit": -1}, "limit"),
        (None, {"max_usd": float("nan")}, "max_usd"),
        (None, {"modes": ["best"]}, "'cascade'"),
        (None, {"repeat": 10**12}, "RUNWRIGHT_MAX_EVAL_ATTEMPTS"),
        (None, {"timeout": 10**6}, "RUNWRIGHT_MAX_CELL_TIMEOUT"),
        ([{"id": "n0", "answer": ""}], {"models": ["a"]}, "ready answers"),
    ],
)
def test_bad_options_are_refused(settings, samples, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        make_spec(settings, numbered_cases(1), samples, parse_options(**options))
