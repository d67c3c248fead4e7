"""Runs cells straight in a sandbox, for tests that need no stored notebook."""

from runwright.rights import Rights
from runwright.sandbox.service import Sandbox


async def run_python(
    sandbox, notebook_id, source, *, broker, name="cell.py", timeout=None, output=None, stop=None
):
    sandbox.check_source(source)
    execution = sandbox.execution(broker, timeout, output, stop)

    async def run():
        async with sandbox.kernel(notebook_id, execution) as kernel:
            return await kernel.run(source, name, execution)

    return await sandbox.stoppable(run(), execution.stop)


async def run_script(
    sandbox,
    notebook_id,
    filename,
    sources,
    *,
    broker,
    tsconfig=None,
    timeout=None,
    output=None,
    stop=None,
):
    execution = sandbox.execution(broker, timeout, output, stop)

    async def run():
        async with sandbox.scripts(notebook_id, execution) as scripts:
            return await scripts.run(filename, sources, tsconfig, execution)

    return await sandbox.stoppable(run(), execution.stop)


class CellSandbox(Sandbox):
    run_python = run_python
    run_script = run_script

    def __init__(self, settings):
        super().__init__(settings, Rights.of(settings))
