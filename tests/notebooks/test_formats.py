import json
import os

import nbformat
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from runwright import Conflict, InvalidInput, LimitExceeded
from runwright.notebooks.checks import checked_document
from runwright.notebooks.formats import files
from runwright.notebooks.model import CellOutput, Document, NewCell
from runwright.settings import load_settings

SETTINGS = load_settings()
HEAD = '<!-- srcbook:{"language":"typescript"} -->\n\n# Título\n\n'
SRCMD = HEAD + "Some *text*.\n\n###### a.ts\n\n```typescript\nlet é = 1\n\nlet b\n```\n\nEnd.\n"
JUPYTER = {
    "nbformat": 4,
    "nbformat_minor": 5,
    "metadata": {"kernelspec": {"name": "p", "display_name": "P"}, "colab": {"x": [1.5]}},
    "cells": [
        {
            "cell_type": "markdown",
            "id": "m",
            "metadata": {"tags": ["intro"]},
            "attachments": {"a.png": {"image/png": "aGk="}},
            "source": ["# Día\n", "![](attachment:a.png)"],
        },
        {"cell_type": "raw", "id": "r", "metadata": {"format": "text/latex"}, "source": ["\\x"]},
        {
            "cell_type": "code",
            "id": "c",
            "metadata": {"scrolled": True},
            "execution_count": 7,
            "source": ["print(1)\n", "1/0"],
            "outputs": [
                {"output_type": "stream", "name": "stderr", "text": ["a\n"]},
                {"output_type": "stream", "name": "stdout", "text": ["1\n"]},
                {"output_type": "display_data", "data": {"application/json": []}, "metadata": {}},
                {"output_type": "error", "ename": "E", "evalue": "", "traceback": ["\x1b[31mE"]},
            ],
        },
    ],
}

PIECES = [
    *("\n", "\n\n", " ", "    ", "\t", "#", "# ", "###### ", "a.ts", "```", "````", "~~~", "`"),
    *("> ", "- ", "1. ", "===", "---", "<!--", "-->", "<pre>", "<div>", "[a]: b", "[a](b)", "\\"),
    *("<!-- runwright:break -->", "<!-- runwright:raw -->", '<!-- srcbook:{"a":1} -->', "\0", "é"),
    *("\x0c", "\u2028", "\xa0", "\ufeff", "\n###### b.js\n```\nx\n```\n", "- " * 70, "> " * 70),
]
pieces = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
texts = pieces | st.text(st.characters(codec="utf-8", exclude_characters="\r"), max_size=20)
filenames = st.sampled_from(["_a_.py", "b.mts", "cell2.ts", "cell1.py", "package.json", None])
cells = st.builds(NewCell, type=st.sampled_from(["markdown", "raw"]), content=texts) | st.builds(
    NewCell, type=st.just("code"), content=texts, filename=filenames
)
documents = st.builds(
    Document,
    title=texts.filter(lambda title: title.split() and len(title) < 500),
    language=st.sampled_from(["typescript", "javascript", "python"]),
    cells=st.lists(cells, max_size=6, unique_by=lambda cell: cell.filename or object()),
    extras=st.fixed_dictionaries({"srcbook": st.fixed_dictionaries({"tsconfig.json": texts})}),
).map(lambda document: checked_document(SETTINGS, document))


def parse(content):
    return checked_document(SETTINGS, files.parse(SETTINGS, content))


def essence(document, trim=False):
    def content(cell):
        lines = cell.content.split("\n")
        for end in (0, -1) if trim and cell.type == "markdown" else ():
            while lines and not lines[end].strip(" \t"):
                lines.pop(end)
        return lines

    listed = [(cell.type, cell.filename, content(cell)) for cell in document.cells]
    return document.title, document.language, document.extras["srcbook"], listed


@given(documents)
def test_srcmd_keeps_all_but_blank_lines_around_markdown(document):
    text = files.render(SETTINGS, document, "srcmd")
    assert essence(parse(text), trim=True) == essence(document, trim=True)


@given(documents)
def test_an_exported_srcmd_has_one_title_and_code_after_each_filename(document):
    tokens = MarkdownIt("commonmark", {"maxNesting": 200}).parse(
        files.render(SETTINGS, document, "srcmd")
    )
    blocks = [token.tag for token in tokens if token.level == 0 and token.nesting >= 0]
    assert blocks.count("h1") == 1
    after_filenames = [blocks[at + 1] for at, tag in enumerate(blocks) if tag == "h6"]
    assert after_filenames == ["code" for cell in document.cells if cell.type == "code"]


@given(documents)
def test_ipynb_keeps_everything_and_is_valid(document):
    text = files.render(SETTINGS, document, "ipynb")
    nbformat.validate(json.loads(text))
    assert essence(parse(text)) == essence(document)


@settings(max_examples=int(os.environ.get("TEST_FUZZ_EXAMPLES", 300)))
@given(st.lists(st.sampled_from([*PIECES, "\r", "\r\n"]), max_size=25).map("".join))
def test_any_text_is_refused_clearly_or_survives_an_export(body):
    try:
        opened = parse(HEAD + body)
    except InvalidInput as refusal:
        assert "Line" in str(refusal) or "are named" in str(refusal)
    else:
        assert essence(parse(files.render(SETTINGS, opened, "srcmd")), trim=True) == essence(
            opened, trim=True
        )


@pytest.mark.anyio
async def test_a_stored_file_is_exported_as_it_came(make_app, database_url):
    notebooks = make_app(database_url=database_url).notebooks
    srcmd = await notebooks.open_content("me", SRCMD)
    assert await notebooks.export("me", srcmd.id) == SRCMD
    jupyter = await notebooks.open_content("me", json.dumps(JUPYTER))
    assert (jupyter.title, jupyter.language) == ("Día", "python")
    assert json.loads(await notebooks.export("me", jupyter.id, "ipynb")) == JUPYTER
    output = await notebooks.output("me", jupyter.id, "c")
    assert (output.stdout, output.stderr, output.exit_code) == ("1\n", "a\nE\n", 1)


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + SRCMD,
        SRCMD.replace("\n", "\r\n"),
        SRCMD.replace("\n", "\r"),
        SRCMD.rstrip(),
        "\n\n" + SRCMD.replace("\n\n#", "\n\n\n  \n#") + "\n\n",
        SRCMD.replace("a.ts", "a.ts  ").replace("-->", "--> ").replace("```\n", "```  \n"),
        SRCMD.replace("```typescript", "~~~TS").replace("```", "~~~"),
        SRCMD.replace('{"language":"typescript"}', ' { "language": "TypeScript", }'),
        SRCMD.replace("# Título", "Título\n===").replace("a.ts\n\n", "a.ts\n"),
    ],
)
def test_srcmd_as_people_save_it(variant):
    assert essence(parse(variant.encode())) == essence(parse(SRCMD))


@pytest.mark.parametrize("text", [SRCMD, json.dumps(JUPYTER)], ids=["srcmd", "ipynb"])
def test_a_notebook_as_powershell_writes_it(text):
    assert essence(parse(text.replace("\n", "\r\n").encode("utf-16"))) == essence(parse(text))


def test_an_ipynb_written_by_hand_is_filled_in():
    cells = [{"cell_type": "code", "source": "1"}, {"cell_type": "markdown", "source": "a"}]
    bare = {"nbformat": 4, "nbformat_minor": 5, "cells": cells}
    for notebook in (bare, bare | {"metadata": {"kernelspec": {"name": "python3"}}}):
        document = checked_document(SETTINGS, files.parse(SETTINGS, json.dumps(notebook)))
        assert [cell.content for cell in document.cells] == ["1", "a"]
        nbformat.validate(json.loads(files.render(SETTINGS, document, "ipynb")))


def test_cells_and_outputs_of_a_later_jupyter_are_kept():
    later = [
        {"cell_type": "sql", "id": "a", "metadata": {}, "source": ["select 1"], "outputs": [7]},
        {"cell_type": "form", "id": "b", "metadata": {"x": 1}, "fields": {"year": 2026}},
        JUPYTER["cells"][2] | {"outputs": [{"output_type": "hologram", "depth": 3}]},
    ]
    notebook = JUPYTER | {"nbformat_minor": 99, "cells": later}
    document = parse(json.dumps(notebook))
    assert [(cell.type, cell.content) for cell in document.cells[:2]] == [
        ("raw", "select 1"),
        ("raw", ""),
    ]
    assert json.loads(files.render(SETTINGS, document, "ipynb")) == notebook

    with pytest.raises(InvalidInput, match="cell 1 has the unknown type 'sql'") as refusal:
        parse(json.dumps(notebook | {"nbformat_minor": 5}))
    assert str(refusal.value).count("ipynb is invalid") == 1


@pytest.mark.parametrize("content", ["", "[]", "<html>"])
def test_a_file_named_ipynb_is_judged_as_one(content):
    with pytest.raises(InvalidInput, match=r"ipynb is invalid"):
        files.parse(SETTINGS, content, "a.IPYNB")


def test_an_empty_path_is_not_the_current_folder():
    with pytest.raises(InvalidInput, match="can't be a path"):
        files.full_path("")


def test_ipynb_as_editors_save_it():
    crlf = "\ufeff\r\n" + json.dumps(JUPYTER, indent=1).replace("\n", "\r\n")
    assert essence(parse(crlf.encode())) == essence(parse(json.dumps(JUPYTER)))
    twins = JUPYTER | {"nbformat_minor": 2, "cells": [JUPYTER["cells"][1]] * 2}
    nbformat.validate(json.loads(files.render(SETTINGS, parse(json.dumps(twins)), "ipynb")))
    old = {"nbformat": 3, "nbformat_minor": 0, "metadata": {"name": ""}, "worksheets": [{}]}
    old["worksheets"][0]["cells"] = [{"cell_type": "code", "input": ["1"], "outputs": []}]
    assert essence(parse(json.dumps(old)))[3] == [("code", "cell1.py", ["1"])]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no metadata comment"),
        (SRCMD.replace("# Título", ""), "no level-1 heading"),
        (HEAD + "# Another", "Line 5.*one level-1 heading"),
        (HEAD + "###### Notes", "Line 5.*not a valid filename"),
        (HEAD + "###### a.ts\n\ntext", "Line 5.*fenced block"),
        (HEAD + "###### a.ts", "Line 5.*fenced block"),
        (HEAD + "###### a.ts\n```\n1\n", "Line 5.*no closing fence"),
        (HEAD + "###### a.ts\n[a.ts](./src/a.ts)", "Open the Srcbook's folder"),
        (HEAD + "###### package.json\n```\n```\n" * 2, "2 cells are named package.json"),
        (HEAD + "- " * 70 + "a\n\n###### a.ts\n```\n```\n", "Line 5.*too deep"),
        (HEAD.replace("typescript", "ruby"), "one of typescript"),
        (HEAD.replace('"}', '"'), "line 1 is not valid JSON"),
        (HEAD.replace('"typescript"', "[" * 5000), "nested too deeply"),
        (SRCMD.encode("latin-1"), r"not UTF-8 text \(line 3\)"),
        (b"\xef\xbb\xbf\n\n\xe9", r"not UTF-8 text \(line 3\)"),
        ('{"cells": [', "not valid JSON.*line 1"),
        ('{"a":' * 5000, "not valid JSON"),
        ('{"name": "a-package"}', "nbformat"),
        ('{"nbformat": 4, "nbformat_minor": 5}', "missing"),
        (json.dumps(JUPYTER | {"cells": [{"cell_type": "code", "metadata": {}}]}), "/cells/0"),
        (json.dumps(JUPYTER | {"metadata": {"language_info": {"name": "R"}}}), "is in 'r'"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_a_broken_file_gets_its_cause(content, cause):
    with pytest.raises(InvalidInput, match=cause):
        parse(content)


def json_paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from json_paths(value[key], (*path, key))


@pytest.mark.parametrize("wrong", [None, 4.0, "x", [1], {"a": 1}])
def test_a_wrong_value_anywhere_in_an_ipynb_is_refused_or_kept(wrong):
    refused = 0
    for *parents, key in list(json_paths(JUPYTER))[1:]:
        holder = notebook = json.loads(json.dumps(JUPYTER))
        for parent in parents:
            holder = holder[parent]
        holder[key] = wrong
        try:
            opened = parse(json.dumps(notebook))
        except InvalidInput:
            refused += 1
        else:
            assert essence(parse(files.render(SETTINGS, opened, "ipynb"))) == essence(opened)
    assert refused > 10


def test_limits(tmp_path):
    huge = tmp_path / "huge.ipynb"
    huge.touch()
    os.truncate(huge, SETTINGS.notebook_size_limit + 1)
    with pytest.raises(LimitExceeded, match="RUNWRIGHT_NOTEBOOK_SIZE_LIMIT"):
        files.load(SETTINGS, huge)
    most = HEAD + "".join(f"###### c{n}.ts\n```\n```\n" for n in range(5000))
    assert len(parse(most).cells) == 5000
    with pytest.raises(LimitExceeded, match="RUNWRIGHT_MAX_CELLS"):
        parse(most + "one more")


def test_a_long_srcmd_is_read_in_stretches_with_the_same_result():
    contents = ["x = 1\n\n# not a title\n" * size for size in (1, 1600, 200, 1)]
    kinds = ("code", "markdown", "raw")
    cells = [NewCell(type=kind, content=text + "x") for text in contents for kind in kinds]
    cells.append(
        NewCell(type="markdown", content="A somewhat longer paragraph.\n\n" * 1500 + "End")
    )
    document = Document(title="Long", language="python", cells=cells, extras={"srcbook": {}})
    document = checked_document(SETTINGS, document)
    text = files.render(SETTINGS, document, "srcmd")
    assert essence(parse(text)) == essence(document)
    with pytest.raises(InvalidInput, match=f"Line {len(text.splitlines()) + 1}:"):
        parse(text + "# Second title")


@pytest.mark.parametrize("filling", ["a", "a\n", "a\n\n", "- a\n"])
def test_a_huge_cell_is_refused_before_the_rest_is_parsed(filling):
    with pytest.raises(LimitExceeded, match=r"Line [45]: this cell is too long"):
        files.parse(load_settings(source_limit=1000), HEAD + filling * 2_000_000)


def test_the_folder_form_goes_out_and_in(tmp_path):
    document = parse(SRCMD + "\n###### package.json\n\n```json\n{}\n```\n")
    document.extras["srcbook"]["tsconfig.json"] = {"compilerOptions": {}}
    for _ in range(2):
        files.save(SETTINGS, document, tmp_path, files.check_target(SETTINGS, tmp_path))
    assert "[a.ts](./src/a.ts)" in (tmp_path / "README.md").read_text()
    assert (tmp_path / "src/a.ts").read_text() == "let é = 1\n\nlet b"
    assert essence(files.load(SETTINGS, tmp_path)) == essence(document)
    (tmp_path / "tsconfig.json").write_text('\ufeff{"strict": true, // why\r\n}')
    metadata = files.load(SETTINGS, tmp_path / "README.md").extras["srcbook"]
    assert metadata == {"tsconfig.json": {"strict": True}}


def test_a_folder_brings_in_no_file_from_outside(tmp_path):
    (tmp_path / "canary").write_text("canary")
    folder = tmp_path / "book"
    (folder / "src").mkdir(parents=True)
    (folder / "README.md").write_text(HEAD + "###### a.ts\n\n[a.ts](../canary)")
    with pytest.raises(InvalidInput, match=r"Can't read .*src/a\.ts"):
        files.load(SETTINGS, folder)
    (folder / "src/a.ts").symlink_to(tmp_path / "canary")
    with pytest.raises(InvalidInput, match="link out of"):
        files.load(SETTINGS, folder)


@pytest.mark.anyio
async def test_export_replaces_only_a_notebook(make_app, tmp_path):
    notebooks = make_app().notebooks
    ids = ("me", (await notebooks.open_content("me", SRCMD)).id)
    target = tmp_path / "Mi cuaderno é.IPYNB"
    for _ in range(2):
        await notebooks.export_path(*ids, target)
    assert (await notebooks.open_path("me", target)).title == "Título"
    (tmp_path / "src").mkdir()
    for precious in ("notes.md", "data.ipynb", "src/a.ts"):
        (tmp_path / precious).write_text("# precious")
    for path in ("notes.md", "data.ipynb", "."):
        with pytest.raises(InvalidInput, match="won't be replaced"):
            await notebooks.export_path(*ids, tmp_path / path)
    for path, cause in [("a.py", "end the name"), ("no/a.ipynb", "no such"), ("\0", "a path")]:
        with pytest.raises(InvalidInput, match=cause):
            await notebooks.export_path(*ids, tmp_path / path)
    kept = {(tmp_path / name).read_text() for name in ("notes.md", "data.ipynb", "src/a.ts")}
    assert kept == {"# precious"}
    assert not (tmp_path / "README.md").exists()


@pytest.mark.anyio
async def test_a_program_replaces_a_folder_unless_it_was_edited_since(make_app, tmp_path):
    notebooks = make_app().notebooks
    (folder := tmp_path / "book").mkdir()
    (tmp_path / "link").symlink_to(folder)
    for _ in range(2):
        await notebooks.export_path("me", (await notebooks.open_content("me", SRCMD)).id, folder)
    opened = await notebooks.open_path("me", folder / "README.md")
    (folder / "src/a.ts").write_text("edited")
    with pytest.raises(Conflict, match=r"a\.ts has changed"):
        await notebooks.export_path("me", opened.id, tmp_path / "link")
    assert (folder / "src/a.ts").read_text() == "edited"


def test_a_title_is_a_heading_and_no_comment():
    texts = ["```python\n# a comment\n```\n<!--\n# hidden\n-->", "~~~\n# open", "a\n# Title\nb"]
    cells = [{"cell_type": "markdown", "source": text} for text in texts]
    assert parse(json.dumps({"nbformat": 4, "nbformat_minor": 4, "cells": cells})).title == "Title"


def test_jupyter_does_not_run_a_cell_of_another_language():
    output = CellOutput(stdout="1\n")
    cells = [
        NewCell(type="code", content="1", filename=f"a.{x}", output=output) for x in ("ts", "py")
    ]
    text = files.render(SETTINGS, Document(title="a", language="python", cells=cells), "ipynb")
    nbformat.validate(saved := json.loads(text))
    assert [cell["cell_type"] for cell in saved["cells"]] == ["raw", "code"]
    opened = [(cell.type, cell.filename, cell.output.stdout) for cell in parse(text).cells]
    assert opened == [("code", "a.ts", "1\n"), ("code", "a.py", "1\n")]
