"""MCP tasks from a client's side, alike in both generations."""

from tests.support.server import GENERATIONS, eventually


class TaskClient:
    """Wraps a `Session` that was opened with `tasks=True`."""

    def __init__(self, session):
        self.session = session
        self._is_modern = session.client.protocol_version == GENERATIONS[1]

    async def start(self, tool, /, **arguments):
        """The task's id."""
        call = {"name": tool, "arguments": arguments}
        if not self._is_modern:
            return (await self.session.request("tools/call", **call, task={}))["task"]["taskId"]
        created = await self.session.request("tools/call", **call)
        assert created["resultType"] == "task", created
        return created["taskId"]

    async def get(self, task_id):
        return await self.session.request("tasks/get", taskId=task_id)

    async def cancel(self, task_id):
        return await self.session.request("tasks/cancel", taskId=task_id)

    async def result(self, task_id):
        """Waits for the tool's result."""
        if not self._is_modern:
            return await self.session.request("tasks/result", taskId=task_id)

        async def ended():
            task = await self.get(task_id)
            return task["status"] != "working" and task

        return (await eventually(ended))["result"]
