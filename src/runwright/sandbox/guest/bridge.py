"""Connects `sandbox_py` to the host."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from . import failures, items, sandbox_py
from .fetching import fetch
from .link import Link
from .servers import SERVERS, ServerImporter
from .values import encode


class Bridge:
    def __init__(self, link: Link, *, with_tool_caller: bool = True) -> None:
        self.link = link
        self.servers = ServerImporter(link)
        servers = self.servers.package
        vars(sandbox_py).update(servers=servers, outputs=_Outputs(self), _spawner=self._spawn)
        vars(sandbox_py).update(_ask_host=self._ask, _fetcher=partial(fetch, link))
        vars(sandbox_py).update(_each=items.each, _notifier=self._notify, _link=link)
        failures.install()
        if with_tool_caller:
            sandbox_py.register_tool_caller(self._call_tool)
        sys.modules.update({"sandbox_py": sandbox_py, SERVERS: servers})
        sys.meta_path.insert(0, self.servers)

    async def _ask(self, method: str, **params: Any) -> Any:
        return await self.link.ask_async(method, **params, **items.place())

    async def _call_tool(self, server: str, tool: str, arguments: dict[str, Any]) -> Any:
        name, names = f"{server}.{tool}", {"server": server, "tool": tool}
        with failures.InFlight(name):
            arguments = failures.passed_on(arguments)
            if failures.failure_in_the_way() and await self._may_write(names):
                failures.before_write(name)
            result = await self._ask("call_tool", **names, arguments=arguments)
        if result.get("is_stand_in"):
            return _StandIn(result, self.link)
        return result if result.get("successful", True) else failures.FailedResult(name, result)

    async def _may_write(self, names: dict[str, str]) -> bool:
        with suppress(RuntimeError):  # The tool is not offered.
            return not await self.link.ask_async("only_reads", **names)
        return True

    async def _notify(self, text: str) -> None:
        with failures.InFlight("job.notify"):
            failures.before_write("job.notify")
            try:
                await self._ask("notify", text=text)
            except RuntimeError as refusal:
                raise sandbox_py.ToolError(f"job.notify failed: {refusal}", "refused") from None

    async def _spawn(self, task: str, options: dict[str, Any]) -> str:
        with failures.InFlight("spawn"):
            return str(await self._ask("spawn", task=task, options=options))


class _StandIn(dict[str, Any]):
    """The result of a write that a dry run held back. It tells the host if its `data` is read."""

    def __init__(self, result: dict[str, Any], link: Link) -> None:
        super().__init__(result)
        self._link: Link | None = link

    def __getitem__(self, key: str) -> Any:
        if key in ("data", "content", "parts") and (link := self._link):
            self._link = None
            link.ask("recall", name="runwright.stand_in_read")
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _Outputs(Mapping[str, Any]):
    """`sandbox_py.outputs`, which fetches one value at a time because values can be large.

    A planner task's notebook also assigns to it, and reads those values back as JSON data.
    """

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge
        self._assigned: dict[str, bytes] = {}

    def __setitem__(self, key: str, value: Any) -> None:
        self._assigned[key] = encode({"value": value})

    def __getitem__(self, key: str) -> Any:
        if key in self._assigned:
            return json.loads(self._assigned[key])["value"]
        if key not in self:
            raise KeyError(f"{key!r} is not among the outputs {self._keys()}")
        return self._bridge.link.ask("output", key=key)

    def __contains__(self, key: object) -> bool:
        return key in self._keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys())

    def __len__(self) -> int:
        return len(self._keys())

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the restored kernel's own `outputs`, with the assigned values."""
        return getattr, (sandbox_py, "outputs"), {"_assigned": self._assigned}

    def __repr__(self) -> str:
        return f"<outputs {self._keys()}>"

    def _keys(self) -> list[str]:
        return list(dict.fromkeys([*self._bridge.link.ask("output_keys"), *self._assigned]))
