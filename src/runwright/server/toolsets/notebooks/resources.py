"""Notebooks as resources under Srcbook's URIs, and prompts that a person can pick in a client."""

import re
from typing import Annotated

from pydantic import Field

from runwright.errors import InvalidInput
from runwright.notebooks.model import PACKAGE_JSON
from runwright.notebooks.outputs import shorten
from runwright.server.toolset import Arguments, Call, ListedResource
from runwright.server.toolsets.notebooks import shapes, tools
from runwright.server.toolsets.notebooks.shapes import Language, toolset

SESSION = "srcbook://session/{sessionId}"
LISTED = 200
NO_DEPENDENCIES = '{\n  "type": "module",\n  "dependencies": {}\n}'
PLACEHOLDER = r"^\$\d$"
"""opencode gets each prompt once, with $1, $2 and so on as arguments, and fills those in later."""
Placeholder = Annotated[str, Field(pattern=PLACEHOLDER)]


@toolset.resource("srcbook://notebooks")
async def notebooks(call: Call) -> shapes.NotebookList:
    """The notebooks that were changed last."""
    return await tools.notebook_list(call, tools.ListNotebooks(limit=LISTED))


@toolset.resource(SESSION)
async def notebook(call: Call, session_id: str) -> shapes.Opened:
    """A notebook and its cells."""
    return await tools.notebook_open(call, tools.OpenNotebook(session_id=session_id))


@toolset.resource(SESSION + "/cell/{cellId}")
async def cell(call: Call, session_id: str, cell_id: str) -> shapes.CellInfo:
    """One cell."""
    stored = await call.app.notebooks.cell(call.user, session_id, cell_id)
    await call.app.notebooks.mark_read(session_id, [stored])
    return shapes.CellInfo.of(stored)


@toolset.resource(SESSION + "/cell/{cellId}/output")
async def output(call: Call, session_id: str, cell_id: str) -> shapes.OutputPage:
    """The start of a cell's stored output."""
    return await tools.cell_output(
        call, tools.ReadOutput(session_id=session_id, cell_id=cell_id, wait=0)
    )


@toolset.resource(SESSION + "/package.json")
async def package_json(call: Call, session_id: str) -> str:
    """A notebook's npm dependencies."""
    listed = await call.app.notebooks.file(call.user, session_id, PACKAGE_JSON)
    return listed.content if listed else NO_DEPENDENCIES


@toolset.listing
async def own_notebooks(call: Call) -> list[ListedResource]:
    page = await call.app.notebooks.search(call.user, limit=LISTED)
    return [
        ListedResource(SESSION.format(sessionId=each.id), each.title) for each in page.notebooks
    ]


class Analysis(Arguments):
    dataset_description: str = Field(description="What the data is, and where")
    analysis_goals: str = Field("", description="What you want to find out")
    language: Language | Placeholder = Field(
        "python", description="python, typescript or javascript"
    )


class Debugging(Arguments):
    cell_content: str = Field("", description="The code, unless a stored cell is named")
    error_message: str = Field("", description="What went wrong. Default: the cell's stored stderr")
    session_id: str = Field("", description="The notebook of a stored cell")
    cell_id: str = Field("", description="The stored cell")


class Optimizing(Arguments):
    session_id: str = Field(description="The notebook")


@toolset.prompt
async def create_analysis_notebook(call: Call, arguments: Analysis) -> str:
    """Build and run a notebook that analyses a data set."""
    return (
        f"Analyse this data in a new {arguments.language} notebook.\n\n"
        f"Data: {arguments.dataset_description}\n"
        f"Goals: {arguments.analysis_goals or 'describe it, and say what stands out'}\n\n"
        "Start with notebook_create, and get packages with deps_install. Add one small cell at a "
        "time with cell_create and run=true, and read its output before you write the next: load "
        "the data, check its quality, then answer each goal. End with a Markdown cell of findings "
        "that quotes only figures that a cell computed."
    )


@toolset.prompt
async def debug_code_cell(call: Call, arguments: Debugging) -> str:
    """Find and fix what is wrong with a cell."""
    code, error = arguments.cell_content, arguments.error_message
    how = "try a fix in a notebook with cell_create and run=true"
    if re.match(PLACEHOLDER, arguments.cell_id):
        how += f" (or cell_update, if named here: {arguments.session_id} {arguments.cell_id})"
    elif arguments.cell_id:
        ids = (call.user, arguments.session_id, arguments.cell_id)
        cell, output = await call.app.notebooks.cell(*ids), await call.app.notebooks.output(*ids)
        stderr = shorten(output.stderr, call.app.settings.result_output_limit) if output else ""
        await call.app.notebooks.mark_read(arguments.session_id, [cell])
        code, error = cell.content, error or stderr
        how = f"fix cell {cell.id} of notebook {arguments.session_id} with cell_update and run=true"
    elif not code:
        raise InvalidInput("Give cell_content, or else session_id and cell_id.")
    return (
        f"This cell doesn't do what it should. Find the cause, {how}, and check the new output."
        f"\n\nIts code:\n{code}\n\nIts error:\n{error or 'Not known yet. Run it to see.'}"
    )


@toolset.prompt
async def optimize_notebook(call: Call, arguments: Optimizing) -> str:
    """Make a notebook faster and easier to read, with the same results."""
    task = (
        "faster and easier to read. Read it with notebook_open, and begin with the slowest cells. "
        "Edit with cell_update, then use notebook_execute with restart=true to show that the "
        "results are the same."
    )
    if re.match(PLACEHOLDER, arguments.session_id):
        return f"Make notebook {arguments.session_id} {task}"
    whole = await call.app.notebooks.changes(call.user, arguments.session_id)
    timings = [
        f"- {cell.filename} (cell {cell.id}): "
        + (f"{cell.output.duration_ms:.0f} ms" if cell.output else "not run")
        for cell in whole.cells
        if cell.filename
    ]
    return (
        f"Make notebook {arguments.session_id} ({whole.notebook.title}) {task}\n\n"
        "Its code cells, and how long each took:\n" + ("\n".join(timings) or "It has none yet.")
    )
