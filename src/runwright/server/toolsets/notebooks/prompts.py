"""Prompts that a person can pick in their client."""

from pydantic import Field

from runwright.notebooks.outputs import shorten
from runwright.server.toolset import Call
from runwright.server.toolsets.notebooks.shapes import (
    CamelArguments,
    CellRef,
    Language,
    NotebookRef,
    toolset,
)


class Analysis(CamelArguments):
    dataset_description: str = Field(description="What the data is, and where")
    analysis_goals: str = Field("", description="What you want to find out")
    language: Language = Field("python", description="python, typescript or javascript")


class Debugging(CellRef):
    error_message: str = Field("", description="What went wrong. Default: the cell's stored stderr")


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
    ids = (call.user, arguments.session_id, arguments.cell_id)
    cell, output = await call.app.notebooks.cell(*ids), await call.app.notebooks.output(*ids)
    stderr = shorten(output.stderr, call.app.settings.result_output_limit) if output else ""
    error = arguments.error_message or stderr or "None is stored. Run it with cell_execute."
    return (
        f"Cell {cell.id} ({cell.filename or cell.type}) of notebook {arguments.session_id} doesn't "
        "do what it should. Find the cause, fix it with cell_update and run=true, and check the "
        f"new output.\n\nIts code:\n{cell.content}\n\nIts error:\n{error}"
    )


@toolset.prompt
async def optimize_notebook(call: Call, arguments: NotebookRef) -> str:
    """Make a notebook faster and easier to read, with the same results."""
    whole = await call.app.notebooks.changes(call.user, arguments.session_id)
    timings = [
        f"- {cell.filename} (cell {cell.id}): "
        + (f"{cell.output.duration_ms:.0f} ms" if cell.output else "not run")
        for cell in whole.cells
        if cell.filename
    ]
    return (
        f"Make notebook {arguments.session_id} ({whole.notebook.title}) faster and easier to read. "
        "Read it with notebook_open, and begin with the slowest cells. Edit with cell_update, then "
        "use notebook_execute with restart=true to show that the results are the same.\n\n"
        "Its code cells, and how long each took:\n" + ("\n".join(timings) or "It has none yet.")
    )
