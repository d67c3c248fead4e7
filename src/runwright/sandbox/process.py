"""One guest process, and one piece of work in it: send the order, serve it, end it in time."""

import asyncio
import secrets
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass

from runwright.errors import Unavailable
from runwright.sandbox.box import Box, Exit
from runwright.sandbox.broker import Broker, JsonObject
from runwright.sandbox.channel import BrokenProtocol, Channel
from runwright.sandbox.messages import Call, Done, Ready, Shown
from runwright.sandbox.output import Output, Pipe
from runwright.sandbox.requests import Requests
from runwright.sandbox.results import STOPPED_EXIT_CODE, TIMEOUT_EXIT_CODE, CellResult, Display

START_PATIENCE_SECONDS = 120
INTERRUPT_PATIENCE_SECONDS = 1
INSTALL_RECHECK_SECONDS = 0.25


@dataclass(frozen=True)
class Job:
    """What every execution has."""

    broker: Broker
    timeout: float
    output: Output
    stop: asyncio.Event


@dataclass
class Outcome:
    exit_code: int = 0
    duration_ms: float = 0
    done: Done | None = None
    exit: Exit | None = None
    """Set if the process ended instead of reporting."""
    timed_out: bool = False
    stopped: bool = False
    reason: str | None = None
    """Why it was ended, where the code's own output doesn't say."""
    tool_calls: int = 0

    def as_cell(
        self, output: Output, *, restored: bool = False, notice: str | None = None
    ) -> CellResult:
        if self.reason:
            output.stderr.write_line(self.reason)
        return CellResult(
            stdout=output.stdout.text(),
            stderr=output.stderr.text(),
            exit_code=self.exit_code,
            duration_ms=self.duration_ms,
            timed_out=self.timed_out,
            stopped=self.stopped,
            truncated=output.truncated,
            displays=output.displays,
            error=self.done.error if self.done else None,
            restored=restored,
            notice=notice,
        )


def never_started() -> Outcome:
    return Outcome(STOPPED_EXIT_CODE, stopped=True, reason="Stopped before it started.")


class GuestProcess:
    def __init__(
        self, box: Box, order: JsonObject, *, merged: bool = False, extra: Sequence[int] = ()
    ) -> None:
        """With `merged`, stderr goes to stdout, which keeps their order."""
        self.box = box
        self._is_ready = False
        self._pipes = [Pipe()] if merged else [Pipe(), Pipe()]
        self._channel = Channel(box.settings.message_limit)
        streams = [self._pipes[0].guest_end, self._pipes[-1].guest_end, self._channel.guest_end]
        self._unit = box.spawn(order, [*streams, *extra])
        self._watch()

    @property
    def ended(self) -> Exit | None:
        return self._exit.result() if self._exit.done() else None

    def reconnect(self) -> int:
        """For a standby that takes over: a new channel. Gives the descriptor to hand to it."""
        self._channel.close()
        self._channel = Channel(self.box.settings.message_limit)
        self._is_ready = False
        self._watch()
        return self._channel.guest_end

    async def ready(self) -> None:
        if self._is_ready:
            return
        timer = asyncio.get_running_loop().call_later(START_PATIENCE_SECONDS, self._channel.hang_up)
        try:
            first = await self._channel.receive()
        except BrokenProtocol:
            first = None
        finally:
            timer.cancel()
        if first is None or not isinstance(first[0], Ready):
            raise Unavailable(f"The sandbox could not start: {await self._why_not()}")
        self._is_ready = True

    async def run(self, order: JsonObject, job: Job, *, interruptible: bool = False) -> Outcome:
        """Never cancel this: set `job.stop`."""
        await self.ready()
        if job.stop.is_set():
            return never_started()
        for pipe, stream in zip(self._pipes, (job.output.stdout, job.output.stderr), strict=False):
            pipe.listen(stream.write)
        requests = Requests(job.broker, self.box.check_limits)
        outcome, started = Outcome(), time.monotonic()
        talk = asyncio.create_task(self._converse(order, requests, job.output, outcome))
        if not await self._in_time(talk, requests, job):
            outcome.stopped = job.stop.is_set()
            outcome.timed_out = not outcome.stopped
            requests.revoke()
            await self._end(talk, interruptible)
        await talk
        for pipe in self._pipes:
            pipe.pause()
        outcome.duration_ms = (time.monotonic() - started) * 1000
        outcome.tool_calls = requests.tool_calls
        self._explain(outcome, job.timeout)
        return outcome

    def close(self, *, kill: bool = True) -> None:
        if kill and not self.ended:
            self.box.kill(self._unit)
        self._channel.close()
        for pipe in self._pipes:
            pipe.close()

    def _watch(self) -> None:
        channel = self._channel
        self._exit = self.box.next_exit(self._unit)
        self._exit.add_done_callback(lambda _: channel.hang_up())

    async def _converse(
        self, order: JsonObject, requests: Requests, output: Output, outcome: Outcome
    ) -> None:
        token = secrets.token_hex(8)
        await self._channel.send({"type": "run", "token": token, **order})
        try:
            while received := await self._channel.receive():
                match received[0]:
                    case Call() as call:
                        await self._channel.serve(call, requests)
                    case Shown(data=data, is_value=is_value):
                        self._pipes[0].drain()
                        output.show(Display(data, is_value, output.stdout.position()), received[1])
                        await asyncio.sleep(0)
                    case Done() as done if done.token == token:
                        outcome.done = done
                        return
                    case _:
                        raise BrokenProtocol("a message out of turn")
        except BrokenProtocol as problem:
            outcome.reason = f"Ended, because it sent the host {problem}."
            self.box.kill(self._unit)
        outcome.exit = await self._exit

    async def _in_time(self, talk: asyncio.Task[None], requests: Requests, job: Job) -> bool:
        """Waits for the work, its deadline or a stop. Time spent on installs is not the code's."""
        stopping = asyncio.create_task(job.stop.wait())
        left, grace = job.timeout, self.box.settings.max_cell_timeout
        while left > 0 and not talk.done() and not stopping.done():
            before = time.monotonic()
            pause = min(left, INSTALL_RECHECK_SECONDS) if job.broker.install else left
            await asyncio.wait([talk, stopping], timeout=pause, return_when="FIRST_COMPLETED")
            if requests.installing and grace > 0:
                grace -= time.monotonic() - before
            else:
                left -= time.monotonic() - before
        stopping.cancel()
        return talk.done()

    async def _end(self, talk: asyncio.Task[None], interruptible: bool) -> None:
        if interruptible:
            self.box.interrupt(self._unit)
            await asyncio.wait([talk], timeout=INTERRUPT_PATIENCE_SECONDS)
        self._channel.cancel_calls()
        if not talk.done():
            self._channel.hang_up()
            self.box.kill(self._unit)
            await self._exit

    def _explain(self, outcome: Outcome, timeout: float) -> None:
        settings, ended = self.box.settings, outcome.exit
        if ended := ended or (self.ended if outcome.timed_out or outcome.stopped else None):
            outcome.exit = ended
            outcome.exit_code = ended.code if ended.code >= 0 else 128 - ended.code
        elif outcome.done:
            outcome.exit_code = outcome.done.exit_code

        if outcome.timed_out:
            outcome.exit_code = TIMEOUT_EXIT_CODE
            outcome.reason = (
                f"Timed out after {timeout:g} s. A call may ask for a timeout of up to "
                f"{settings.max_cell_timeout:g} s."
            )
        elif outcome.stopped:
            outcome.exit_code, outcome.reason = STOPPED_EXIT_CODE, "Stopped."
        elif ended and ended.limit == "memory":
            size = settings.memory_limit.human_readable()
            outcome.reason = f"Ended for using more than {size} of memory (RUNWRIGHT_MEMORY_LIMIT)."
        elif ended and ended.limit == "processes":
            count = settings.process_limit
            outcome.reason = f"Ended for having over {count} processes (RUNWRIGHT_PROCESS_LIMIT)."
        elif ended and ended.code < 0 and not outcome.reason:
            outcome.reason = f"Ended by signal {-ended.code} ({signal.strsignal(-ended.code)})."

    async def _why_not(self) -> str:
        self.box.kill(self._unit)
        await self._exit
        said = bytearray()
        self._pipes[-1].listen(said.extend)
        self._pipes[-1].pause()
        last_line = said.decode(errors="replace").strip().rpartition("\n")[2][:500]
        return last_line or self.box.complaint() or "its process ended without a word"
