"""Notebooks as resources, under Srcbook's URIs."""

from runwright.notebooks.filenames import PACKAGE_JSON
from runwright.server.toolset import Call, Listed
from runwright.server.toolsets.notebooks import shapes, tools
from runwright.server.toolsets.notebooks.shapes import toolset

SESSION = "srcbook://session/{sessionId}"
LISTED = 200
NO_DEPENDENCIES = '{\n  "type": "module",\n  "dependencies": {}\n}'


@toolset.resource("srcbook://notebooks")
async def notebooks(call: Call) -> shapes.Listing:
    """The notebooks that were changed last."""
    return await tools.notebook_list(call, tools.List(limit=LISTED))


@toolset.resource(SESSION)
async def notebook(call: Call, session_id: str) -> shapes.Opened:
    """A notebook and its cells."""
    return await tools.notebook_open(call, tools.Open(session_id=session_id))


@toolset.resource(SESSION + "/cell/{cellId}")
async def cell(call: Call, session_id: str, cell_id: str) -> shapes.Cell:
    """One cell."""
    stored = await call.app.notebooks.cell(call.user, session_id, cell_id)
    await call.app.notebooks.mark_read(session_id, [stored])
    return shapes.Cell.of(stored)


@toolset.resource(SESSION + "/cell/{cellId}/output")
async def output(call: Call, session_id: str, cell_id: str) -> shapes.OutputPage:
    """The start of a cell's stored output."""
    return await tools.cell_output(call, tools.Page(session_id=session_id, cell_id=cell_id, wait=0))


@toolset.resource(SESSION + "/package.json")
async def package_json(call: Call, session_id: str) -> str:
    """A notebook's npm dependencies."""
    listed = await call.app.notebooks.file(call.user, session_id, PACKAGE_JSON)
    return listed.content if listed else NO_DEPENDENCIES


@toolset.listing
async def own_notebooks(call: Call) -> list[Listed]:
    page = await call.app.notebooks.search(call.user, limit=LISTED)
    return [Listed(SESSION.format(sessionId=each.id), each.title) for each in page.notebooks]
