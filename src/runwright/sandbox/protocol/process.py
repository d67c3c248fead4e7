"""Runs code in a guest process: sends the order, serves its requests, and enforces the timeout."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from runwright import tracing
from runwright.errors import Unavailable
from runwright.json_values import JsonObject
from runwright.sandbox.broker import Broker
from runwright.sandbox.jails.running import Exit, RunningJail
from runwright.sandbox.output import Output, Pipe
from runwright.sandbox.protocol import explanations
from runwright.sandbox.protocol.channel import BrokenProtocol, Channel
from runwright.sandbox.protocol.messages import BrokerCall, Cleared, Finished, Ready, Shown, Widget
from runwright.sandbox.protocol.requests import RequestHandler
from runwright.sandbox.results import STOPPED_EXIT_CODE, TIMEOUT_EXIT_CODE, CellOutput, Display
from runwright.work import TICK_SECONDS, TimeLimit, Timer, WorkContext

START_TIMEOUT_SECONDS = 120
INTERRUPT_TIMEOUT_SECONDS = 1
# Our own orders, such as the self-test, keep only enough output to explain a failure.
INTERNAL_OUTPUT_BYTES = 4096


@dataclass(frozen=True)
class Execution:
    """The broker, timeout, output and stop signal of one run of code."""

    broker: Broker
    timeout: float
    output: Output = field(default_factory=lambda: Output(INTERNAL_OUTPUT_BYTES))
    stop: asyncio.Event = field(default_factory=asyncio.Event)
    work: WorkContext = field(
        default_factory=lambda: WorkContext(f"execution:{secrets.token_hex(8)}")
    )
    """Holds the execution's clock, and is nested in the work of whoever started it."""


@dataclass
class GuestOutcome:
    """How an execution ended."""

    exit_code: int = 0
    duration_ms: float = 0
    done: Finished | None = None
    exit: Exit | None = None
    """Set if the process ended instead of reporting."""
    timed_out: bool = False
    stopped: bool = False
    reason: str | None = None
    """Why the code was ended, if its own output doesn't say."""
    tool_calls: int = 0
    request_problems: Sequence[str] = ()
    """Why requests to the proxy got no reply. Not every client shows that."""

    def as_cell(self, output: Output) -> CellOutput:
        if self.reason:
            output.stderr.write_line(self.reason)
        return CellOutput(
            stdout=output.stdout.text(),
            stderr=output.stderr.text(),
            exit_code=self.exit_code,
            duration_ms=self.duration_ms,
            timed_out=self.timed_out,
            stopped=self.stopped,
            truncated=output.truncated,
            displays=output.displays,
            error=self.done.error if self.done else None,
            notice=self.done.notice if self.done else None,
            exited=bool(self.done and self.done.exited),
            widgets=output.widgets,
        )


def never_started() -> GuestOutcome:
    return GuestOutcome(STOPPED_EXIT_CODE, stopped=True, reason="Stopped before it started.")


class GuestProcess:
    def __init__(
        self,
        jail: RunningJail,
        order: JsonObject,
        *,
        merged: bool = False,
        extra: Sequence[int] = (),
    ) -> None:
        """Starts the process. With `merged`, its stderr goes to stdout, which keeps their order."""
        self.jail = jail
        self._is_ready = False
        self._pipes = [Pipe()] if merged else [Pipe(), Pipe()]
        self._channel = Channel(jail.settings.message_limit)
        streams = [self._pipes[0].guest_end, self._pipes[-1].guest_end, self._channel.guest_end]
        self._port = jail.new_proxy_port()
        self._unit, self._exit = jail.spawn(order, [*streams, *extra], self._port)
        self._exit.add_done_callback(lambda _: self._hang_up())

    @property
    def ended(self) -> Exit | None:
        return self._exit.result() if self._exit.done() else None

    def explain(self, ended: Exit) -> str:
        cause = explanations.explain_exit(self.jail.settings, ended)
        return f"The kernel ended between cells. {cause or ''}".rstrip()

    async def wait_for_snapshot(self, timeout: float) -> None:
        """Waits until an ended kernel's snapshot has written the variables, or else kills it."""
        if snapshot := self.ended and self.ended.snapshot:
            await asyncio.wait([snapshot], timeout=timeout)
            if not snapshot.done():
                self.jail.kill_snapshot(self._unit)
                await asyncio.wait([snapshot])

    async def ready(self) -> None:
        if self._is_ready:
            return
        timer = Timer(START_TIMEOUT_SECONDS, self._channel.hang_up)
        try:
            first = await self._channel.receive()
        except BrokenProtocol:
            first = None
        finally:
            timer.cancel()
        if first is None or not isinstance(first[0], Ready):
            raise Unavailable(f"The sandbox could not start: {await self._start_failure()}")
        self._is_ready = True

    async def run(
        self, order: JsonObject, execution: Execution, *, interruptible: bool = False
    ) -> GuestOutcome:
        """Sends the order and waits for its end.

        Never cancel this: set `execution.stop` instead.
        """
        if not (user := execution.broker.user):  # Our own orders, such as the self-test, have none.
            return await self._run(order, execution, interruptible)
        with tracing.span(
            "code", {"user.id": user, "runwright.code.action": order.get("action")}
        ) as span:
            outcome = await self._run(order, execution, interruptible)
            span.set({"process.exit.code": outcome.exit_code})
            span.fail("timeout" if outcome.timed_out else "failed" if outcome.exit_code else None)
            return outcome

    async def _run(
        self, order: JsonObject, execution: Execution, interruptible: bool
    ) -> GuestOutcome:
        await self.ready()
        if execution.stop.is_set():
            return never_started()
        for pipe, stream in zip(
            self._pipes, (execution.output.stdout, execution.output.stderr), strict=False
        ):
            pipe.listen(stream.write)
        requests = RequestHandler(execution.broker, self.jail.check_limits)
        outcome, started = GuestOutcome(), time.monotonic()
        with execution.work.entered():
            exchange = asyncio.create_task(
                self._exchange(order, requests, execution.output, outcome)
            )
        with self.jail.watching(), self._proxying(execution) as outcome.request_problems:
            in_time = await self._wait_in_time(exchange, requests, execution)
        execution.work.end()
        if not in_time:
            outcome.stopped = execution.stop.is_set()
            outcome.timed_out = not outcome.stopped
            requests.revoke()
            await self._end(exchange, interruptible)
        elif outcome.exit and outcome.exit.code < 0:
            # Closing a notebook stops its cells and kills them. The kill may be seen first.
            outcome.stopped = execution.stop.is_set()
        await exchange
        for pipe in self._pipes:
            pipe.pause()
        outcome.duration_ms = (time.monotonic() - started) * 1000
        outcome.tool_calls = requests.tool_calls
        self._set_exit_code_and_reason(outcome, execution)
        return outcome

    def close(self, *, kill: bool = True) -> None:
        if kill and not self.ended:
            self.jail.kill(self._unit, detached_too=False)
        self._channel.close()
        if self._port:
            self._port.close()
        for pipe in self._pipes:
            pipe.close()

    def _hang_up(self) -> None:
        self._channel.hang_up()
        if self._port:
            self._port.close()

    def _proxying(self, execution: Execution) -> AbstractContextManager[list[str]]:
        if self._port is None:
            return nullcontext([])
        return self._port.serving(execution.broker, execution.work)

    async def _exchange(
        self, order: JsonObject, requests: RequestHandler, output: Output, outcome: GuestOutcome
    ) -> None:
        token = secrets.token_hex(8)
        await self._channel.send({"type": "run", "token": token, **order})
        try:
            while received := await self._channel.receive():
                match received[0]:
                    case BrokerCall() as call:
                        await self._channel.serve(call, requests)
                    case Shown() | Cleared() | Widget() as message:
                        self._show(message, received[1], output)
                        await asyncio.sleep(0)
                    case Finished() as done if done.token == token:
                        outcome.done = done
                        return
                    case _:
                        raise BrokenProtocol("a message out of turn")
        except BrokenProtocol as problem:
            outcome.reason = f"Ended, because it sent the host {problem}."
            self.jail.kill(self._unit)
        outcome.exit = await self._exit

    def _show(self, message: Shown | Cleared | Widget, size: int, output: Output) -> None:
        for pipe in self._pipes:
            pipe.drain()
        match message:
            case Shown(data=data, is_value=is_value, metadata=metadata, display_id=display_id):
                display = Display(
                    data=data, is_value=is_value, metadata=metadata, display_id=display_id
                )
                output.show(display, size, is_update=message.is_update)
            case Cleared(wait=wait):
                output.clear(wait=wait)
            case Widget():
                output.set_widget(message.id, message.model, size)

    async def _wait_in_time(
        self, exchange: asyncio.Task[None], requests: RequestHandler, execution: Execution
    ) -> bool:
        """Returns whether the code ended before its deadline or a stop.

        Time spent on installs, on waiting for approvals and asleep doesn't count.
        """
        stopping = asyncio.create_task(execution.stop.wait())
        work, grace = execution.work, self.jail.settings.max_cell_timeout
        limit = TimeLimit(execution.timeout, work.clock() + execution.timeout, work.clock)
        work.time_limit = limit
        while (left := limit.left) > 0 and not exchange.done() and not stopping.done():
            pause = TICK_SECONDS if work.is_waiting else min(left, TICK_SECONDS)
            await asyncio.wait([exchange, stopping], timeout=pause, return_when="FIRST_COMPLETED")
            if requests.installing and grace > 0:
                grace -= (spent := left - limit.left)
                limit.deadline += spent
        stopping.cancel()
        return exchange.done()

    async def _end(self, exchange: asyncio.Task[None], interruptible: bool) -> None:
        if interruptible:
            self.jail.interrupt(self._unit)
            await asyncio.wait([exchange], timeout=INTERRUPT_TIMEOUT_SECONDS)
        self._channel.cancel_calls()
        if self._port:
            self._port.disconnect()
        if not exchange.done():
            self._channel.hang_up()
            self.jail.kill(self._unit)
            await self._exit

    def _set_exit_code_and_reason(self, outcome: GuestOutcome, execution: Execution) -> None:
        settings, ended = self.jail.settings, outcome.exit
        if ended := ended or (self.ended if outcome.timed_out or outcome.stopped else None):
            outcome.exit = ended
            outcome.exit_code = ended.code if ended.code >= 0 else 128 - ended.code
        elif outcome.done:
            outcome.exit_code = outcome.done.exit_code

        if outcome.timed_out:
            outcome.exit_code = TIMEOUT_EXIT_CODE
            outcome.reason = explanations.timed_out(settings, execution.timeout)
        elif outcome.stopped:
            outcome.exit_code, outcome.reason = STOPPED_EXIT_CODE, "Stopped."
        elif not outcome.reason:
            report = outcome.done.report if outcome.done else None
            report = report or execution.output.stderr.tail()
            unseen = [each for each in outcome.request_problems if each not in report]
            note = "\n".join(unseen) or explanations.explain_error(self.jail, report)
            hit_limit = ended is not None and ended.limit is not None
            cause = explanations.explain_exit(settings, ended) if ended else None
            outcome.reason = cause if hit_limit else note or cause

    async def _start_failure(self) -> str:
        self.jail.kill(self._unit)
        await self._exit
        printed = bytearray()
        self._pipes[-1].listen(printed.extend)
        self._pipes[-1].pause()
        last_line = printed.decode(errors="replace").strip().rpartition("\n")[2][:500]
        return last_line or self.jail.last_logged() or "its process ended and printed nothing"
