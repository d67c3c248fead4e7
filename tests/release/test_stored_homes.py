"""What users stored with any release opens whole."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from runwright import NotFound, Runwright, __version__
from tests.release.stored_home import HOMES
from tests.support.server import run_cli


def test_this_release_has_left_a_home():
    assert (HOMES / __version__ / "runwright.db").exists()


@pytest.mark.parametrize("stored", sorted(HOMES.iterdir()), ids=lambda path: path.name)
def test_an_earlier_home_opens_whole(stored, home):
    shutil.copytree(stored, home)
    ids = json.loads((stored / "ids.json").read_text())
    with Runwright(home=home) as client:
        notebook = client.notebooks.get(ids["notebook"])
        text, first, second, third = notebook.cells()
        assert "# Café 日本" in notebook.export() and text.content == "## Notes"
        assert (first.output.stdout, first.output.value) == ("é\n", "42")
        assert (second.filename, second.output.stdout) == ("second.ts", "42\n")
        assert "ZeroDivisionError" in third.output.stderr
        assert notebook.run("open('kept.txt').read()").value == "'a file'"
        assert client.as_user("ada").notebooks.get(ids["other_notebook"]).cells() == []
        with pytest.raises(NotFound):
            client.notebooks.get(ids["other_notebook"])

        run = client.runs.result(ids["run"], include_raw=True)
        assert (run.status, run.merged_output) == ("completed", "Paris")
        assert len(run.raw_outputs) >= 3 and run.cost.usd_estimate > 0
        merged = client.runs.artifact(ids["run"])
        assert merged.metadata.sha256 == hashlib.sha256(b"Paris").hexdigest()
        assert Path(merged.metadata.path).read_text() == "Paris"
        assert client.runs.spending(days=None) != []

        task = client.planner.result(ids["task"])
        assert (task.final_summary, task.raw_outputs["sandbox.product"]) == ("It is 42.", 42)
        assert "6 * 7" in client.notebooks.get(task.notebook_id).export()
        report = client.evals.report(ids["eval"])
        assert (report.total, report.passed) == (1, 1)
    assert "ada" in run_cli(home, "token", "list").stdout
