import ast
import html
import re
from datetime import timedelta
from itertools import combinations, pairwise
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

import runwright
from runwright.clock import now
from runwright.models.accounts import DailySpend
from runwright.notebooks.html.blocks import blocks
from runwright.notebooks.html.markup import Formatter
from runwright.notebooks.model import CellOutput, Display
from runwright.planner.budget import Budget, Limit
from runwright.runs.records import Node
from runwright.web.views.chart import spending_chart
from runwright.web.views.graph import draw
from runwright.web.views.wording import CELL_PHRASES, JOB_PHRASES, PHRASES, in_page_words

SOURCES = list(Path(runwright.__file__).parent.rglob("*.py"))
formatter = Formatter(limit=100_000)


@given(st.lists(st.sets(st.integers(0, 11), max_size=3), min_size=1, max_size=12))
def test_nothing_in_a_graph_lies_behind_a_box(wishes):
    unset = {"started_at": None, "finished_at": None, "error": None, "detail": {}}
    drawing = draw(
        [
            Node(id=str(at), depends_on=[str(n) for n in after if n < at], status="queued", **unset)
            for at, after in enumerate(wishes)
        ]
    )
    for one, other in combinations(drawing.boxes, 2):
        assert abs(one.x - other.x) >= one.width or abs(one.y - other.y) >= one.height
    for box in drawing.boxes:
        assert 0 <= box.x <= drawing.width - box.width and 0 <= box.y <= drawing.height - box.height
        for edge in drawing.edges:
            numbers = [float(number) for number in re.findall(r"[\d.]+", edge.path)]
            points = list(zip(numbers[::2], numbers[1::2], strict=True))
            for (x1, y1), (x2, y2) in pairwise(points):
                x, y = (x1 + x2) / 2 - box.x, (y1 + y2) / 2 - box.y
                assert not (0 < x < box.width and 0 < y < box.height)


def test_the_chart_loses_no_money_when_it_runs_out_of_colours():
    counts = {"calls": 1, "prompt_tokens": 1, "completion_tokens": 1}
    spending = [
        DailySpend(day=now().date() - timedelta(back), model=f"m{usd}", usd=usd, **counts)
        for back in (0, 28)
        for usd in range(9)
    ]
    chart = spending_chart(spending)
    assert [each.name for each in chart.series] == ["m8", "m7", "m6", "m5", "m4", "Other models"]
    assert (chart.total, chart.top, chart.series[-1].usd) == (72, 40, 12)
    assert sum(piece.height for piece in chart.pieces) == pytest.approx(100 * 72 / 40)


@given(st.text("ab \t\n\"'<&#`{}\\é"), st.sampled_from(["py", "ts", "js", "json", "txt"]))
def test_highlighted_code_is_the_same_text(source, language):
    assert html.unescape(re.sub("<[^>]*>", "", formatter.code(source, language))) == source


def test_markdown_keeps_what_a_reader_needs():
    assert "<em>a</em>" in formatter.markdown('<!--c-->\n<img src="x.jpg">\n*a*', True)
    assert "List&lt;String&gt;" in formatter.markdown("a List<String>")
    assert '<td align="right">1' in formatter.markdown("|a|\n|-:|\n|1|")
    assert "Image: cat</a>" in formatter.markdown("![cat](https://example.com/cat.png)")
    assert '<img alt="" src="data:image/png' in formatter.markdown(
        "![](data:image/png;base64,AA==)"
    )


@pytest.mark.parametrize(
    ("text", "with_html", "formulas"),
    [
        ("So $a_1 * b_1 * c$, and $ x $", True, 2),
        ("$$\nx^2\n$$\n\n\\begin{align}\na &= b\n\\end{align}", True, 2),
        ("So \\(x^2\\), and\n\n\\[\n\\frac{a}{b}\n\\]", False, 2),
        ("From $5 to $10.\n\nOr US$ 3 and US$ 4. `$a$` \\$b\\$", False, 0),
        ("$\\frac{$ $\\def\\a{\\a\\a}\\a$ $" + "{" * 2000 + "$", True, 0),
        ("$x" * 20_000, True, 0),
    ],
    ids=range(6),
)
def test_formulas_are_typeset_and_prices_are_not(text, with_html, formulas):
    assert formatter.markdown(text, with_html).count("<math") == formulas


def test_a_formula_brings_in_no_markup():
    shown = formatter.markdown(r"$\text{<h1 onclick=a()>b</h1>} \href{javascript:a()}{c}$")
    assert "<math" in shown and not re.search("<h1|onclick|href", shown)


def test_a_table_of_phrases_has_only_what_a_service_still_says():
    trees = [ast.parse(path.read_text()) for path in SOURCES if "web" not in path.parent.parts[-2:]]
    texts = [Budget().exceeded(limit) for limit in get_args(Limit)]
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Constant | ast.JoinedStr):
            parts = getattr(node, "values", [node])
            texts.append("".join(str(x.value) if type(x) is ast.Constant else "{}" for x in parts))
    said, phrases = "; ".join(texts), PHRASES | CELL_PHRASES | JOB_PHRASES
    assert [phrase for phrase in phrases if phrase.strip("; ") not in said] == []


def test_only_a_runs_own_ids_get_names():
    message = "tier-2 failed. acme/tier-2 and tier-9 said: merge"
    assert in_page_words(message, ["tier-2", "merge"]) == "Try 2" + message.removeprefix("tier-2")


SWELLING = {
    "long": "*a* " * 30_000,
    "deep": "<div>" * 15_000,
    "left open": "<p>" + "".join(f"<b id={n}>" for n in range(4000)) + "<p>x" * 4000,
    "references": f"[a]: https://a.example/{'a' * 40_000}\n\n" + "[a] " * 10_000,
    "short rows": ("|a" * 250 + "\n" + "|-" * 250 + "\n" + "a\n" * 250 + "\n") * 50,
}


@pytest.mark.parametrize("name", SWELLING)
def test_text_past_a_limit_stays_plain(name):
    shown = formatter.markdown(SWELLING[name], True)
    assert shown == f"<pre><code>{html.escape(SWELLING[name])}</code></pre>"


def test_code_that_would_take_minutes_to_highlight_stays_plain():
    assert formatter.code('"\\' * 20_000, "js") == "&#34;\\" * 20_000


def test_outputs_keep_their_order_and_fall_back_to_text():
    script_only = {"text/html": "<div id=a></div><script>draw()</script>", "text/plain": "Figure"}
    output = CellOutput(
        stdout="1%\r\x1b[1m99%\x1b[0m\r\nafter",
        displays=[Display(data=script_only, stdout_offset=16)],
    )
    assert [block.content for block in blocks(formatter, output)] == ["99%\n", "Figure", "after"]


def test_only_printed_columns_are_kept_from_wrapping():
    def has_columns(text):
        return next(blocks(formatter, CellOutput(stdout=text))).has_columns

    assert has_columns("   month  sales\n0      1     45\n")
    assert not has_columns("A long answer.  It has  gaps.\n  And a second line.\n")
