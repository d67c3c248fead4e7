"""A real Gitea, from nothing but its own spec, on default settings."""

import base64
import shutil

import pytest
from mcp_types import ElicitResult

from tests.support.server import serve
from tests.support.services import running_gitea
from tests.tools.support import write_config

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(not shutil.which("node"), reason="no Node")]

PNG = b"\x89PNG\r\n\x1a\n\x00\xff"
PYTHON = f"""
from sandbox_py.servers import gitea
await gitea.createCurrentUserRepo(name="python")
here = dict(owner="ada", repo="python")
for n in range(3):
    await gitea.issueCreateIssue(**here, title=f"Issue {{n}}", body="é")
titles, page = [], 1
while page:
    found = await gitea.issueListIssues(**here, limit=2, page=page)
    titles += [issue["title"] for issue in found["data"]]
    page = page + 1 if 'rel="next"' in found["headers"].get("link", "") else 0
file = {{"filename": "a.png", "content": {PNG!r}}}
await gitea.issueCreateIssueAttachment(**here, index=1, attachment=file)
label = (await gitea.issueCreateLabel(**here, name="bug", color="#ff0000"))["data"]
await gitea.issueAddLabel(**here, index=1, labels=[label["id"]])
return ", ".join(titles)
"""
TYPESCRIPT = f"""
import {{ gitea }} from "runwright/servers";
await gitea.createCurrentUserRepo({{ name: "typescript" }});
const here = {{ owner: "ada", repo: "typescript" }};
for (const n of [0, 1, 2]) await gitea.issueCreateIssue({{ ...here, title: `Issue ${{n}}` }});
const titles: string[] = [];
for (let page = 1; page; ) {{
  const found = await gitea.issueListIssues({{ ...here, limit: 2, page }});
  titles.push(...found.data.map((issue) => issue.title));
  page = found.headers?.link?.includes('rel="next"') ? page + 1 : 0;
}}
const attachment = {{ filename: "a.png", content: new Uint8Array({list(PNG)}) }};
await gitea.issueCreateIssueAttachment({{ ...here, index: 1, attachment }});
const label = (await gitea.issueCreateLabel({{ ...here, name: "bug", color: "#ff0000" }})).data;
await gitea.issueAddLabel({{ ...here, index: 1, labels: [label.id] }});
console.log(titles.join(", "));
"""
WRITES = [
    *("createCurrentUserRepo", *["issueCreateIssue"] * 3, "issueCreateIssueAttachment"),
    *("issueCreateLabel", "issueAddLabel"),
]
TITLES = "Issue 2, Issue 1, Issue 0"
FILES = f"""
from sandbox_py.servers import gitea
here = dict(owner="ada", repo="python", filepath="art/a b.png")
await gitea.repoCreateFile(**here, content={base64.b64encode(PNG).decode()!r})
downloaded = (await gitea.repoGetRawFile(**here))["data"]
again = await gitea.createCurrentUserRepo(name="python")
return [downloaded["base64"].encode().hex(), again["error"]]
"""
SAVED = """
from sandbox_py.servers import gitea

async def main() -> int:
    issues = (await gitea.issueListIssues("ada", "python"))["data"]
    made = await gitea.issueCreateIssue("ada", "python", title=f"{len(issues)} are open")
    return made["status"]
"""


async def test_gitea_from_python_and_typescript_with_each_write_approved_by_name(home):
    asked = []

    async def person(_context, form):
        asked.append(form.message)
        return ElicitResult(action="accept", content={"decision": "approve"})

    def check(repository):
        assert len(asked) == len(WRITES)
        assert all(f"gitea.{name}" in text for name, text in zip(WRITES, asked, strict=True))
        asked.clear()
        issue = gitea.api.get(f"/repos/ada/{repository}/issues/1").json()
        assert [label["name"] for label in issue["labels"]] == ["bug"]
        assert gitea.api.get(issue["assets"][0]["browser_download_url"]).content == PNG

    with running_gitea() as gitea:
        keys = {"Authorization": "token ${GITEA_TOKEN}"}
        write_config(home, gitea={"openapi": f"{gitea.url}/swagger.v1.json", "headers": keys})
        env = {"GITEA_TOKEN": gitea.token, "RUNWRIGHT_TOOL_SEARCH": "keyword"}  # No download.
        async with serve(home, dialog=person, env=env) as session:
            [server] = (await session.call("tools_search"))["servers"]
            assert server["tools"] > 400 and "warnings" not in server
            for query, name in {
                "create a repository": "createCurrentUserRepo",
                "list a repository's issues": "issueListIssues",
                "create an attachment on an issue": "issueCreateIssueAttachment",
                "add a label to an issue": "issueAddLabel",
            }.items():
                found = await session.call("tools_search", query=query)
                assert name in [tool["name"] for tool in found["tools"]]

            ran = await session.call("code_run", code=PYTHON)
            assert ran["result"] == TITLES, ran
            check("python")

            notebook = await session.call("notebook_create", title="A", language="typescript")
            place = {"sessionId": notebook["session"]["sessionId"]}
            cell = await session.call("cell_create", **place, type="code", content=TYPESCRIPT)
            ran = await session.call("cell_execute", **place, cellId=cell["cell"]["id"])
            assert ran["stdout"].strip() == TITLES, ran
            check("typescript")

            ran = await session.call("code_run", code=FILES)
            assert ran["success"], ran
            assert base64.b64decode(bytes.fromhex(ran["result"][0])) == PNG
            assert "HTTP 409" in ran["result"][1] and "already exists" in ran["result"][1]

            tried = await session.call("tool_test", name="count", code=SAVED)
            assert tried["success"] and not tried.get("problems"), tried
            [write] = tried["writes"]
            assert (write["tool"], write["arguments"]["title"]) == (
                "issueCreateIssue",
                "3 are open",
            )
            assert len(gitea.api.get("/repos/ada/python/issues").json()) == 3
