"""IPython's shell, adapted to send its output, errors and `pip install` commands to the host."""

# mypy: disallow-untyped-calls=False

from __future__ import annotations

import builtins
import importlib
import re
import shlex
import subprocess
import sys
import traceback
import warnings
from contextlib import nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from IPython.core.compilerop import CachingCompiler
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.error import StdinNotImplementedError as NoStdin
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from .. import failures, tracebacks
from ..link import Link
from .frontend import Frontend

PIP_COMMAND = re.compile(r"\s*(?:\S*python[\d.]* +-m +|uv +)?pip3? +(install .*)")
IGNORED_FLAGS = re.compile(r"-[qU]+|--(quiet|upgrade|user|no-cache-dir|hash=\S+)")
UPGRADE_FLAG = re.compile(r"\s(-q*U[qU]*|--upgrade)(\s|$)")
FILE_OPTION = re.compile(r"(?:-r|--requirement)[= ]*(.*)")
COMMENT = re.compile(r"(^|\s)#.*")
DEEPEST_INCLUDE = 10
# Inside these calls, such as `%%capture`, IPython shows an error and then goes on.
SWALLOWING_CALLS = ("run_line_magic", "run_cell_magic", "compute_format_data")
NO_STDIN = "raw_input was called, but this frontend does not support input requests."
MOST_NOTICE_CHARACTERS = 1000
_read_line = input


class StdinNotImplementedError(NoStdin, EOFError):
    """The error of `input()`. Code can catch it as Jupyter's error or as plain Python's."""


class CellCompiler(CachingCompiler):
    cell_name = "cell.py"

    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        return self.cell_name


class ValueHook(DisplayHook):
    def compute_format_data(self, result: Any) -> Any:
        # Nobody sees the values of a saved notebook's cells.
        with failures.unseen(when=failures.is_strict):
            return super().compute_format_data(result)

    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: dict[str, Any], md_dict: Any = None) -> None:
        shell: Any = self.shell
        content = {"data": format_dict, "metadata": md_dict, "execution_count": self.prompt_count}
        shell.kernel.publish("execute_result", content)

    def log_output(self, format_dict: dict[str, Any]) -> None:
        pass


class Publisher(DisplayPublisher):
    def publish(self, data: dict[str, Any], metadata: Any = None, *_: Any, **options: Any) -> None:
        shell: Any = self.shell
        content = {"data": data, "metadata": metadata, "transient": options.get("transient")}
        kind = "update_display_data" if options.get("update") else "display_data"
        shell.kernel.publish(kind, content)

    def clear_output(self, wait: bool = False) -> None:
        shell: Any = self.shell
        shell.kernel.publish("clear_output", {"wait": wait})


class ZMQInteractiveShell(InteractiveShell):
    """The kernel's shell. Libraries detect a notebook by this class name, which is ipykernel's."""

    compile: CellCompiler
    link: Link
    kernel: Frontend
    notice: str | None = None
    _hidden_error: BaseException | None = None

    def execute(self, source: str, name: str) -> BaseException | None:
        """Runs a cell, and returns the exception that ended it, if any."""
        self.compile.cell_name, self.notice = name, None
        result = self.run_cell(source, store_history=True)
        if not failures.is_strict:  # A saved notebook fails at its end instead.
            failures.note_if_unawaited(result.result)
            notes = failures.listed(failures.take_unchecked()) + (self.notice or "")
            self.notice = notes.rstrip()[:MOST_NOTICE_CHARACTERS] or None
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        hidden, self._hidden_error = self._hidden_error, None
        error: BaseException | None = result.error_before_exec or result.error_in_exec
        return hidden if error is None else error

    @property
    def parent_header(self) -> dict[str, Any]:
        return self.kernel.get_parent()

    def get_parent(self) -> dict[str, Any]:
        return self.parent_header

    def transform_cell(self, raw_cell: str) -> str:
        cell: str = super().transform_cell(raw_cell)
        # IPython drops leading blank lines, which would shift the lines that errors name.
        return "\n" * raw_cell[: len(raw_cell) - len(raw_cell.lstrip())].count("\n") + cell

    def pip(self, line: str) -> None:
        """Install packages for this notebook: %pip install NAME... or %pip install -r FILE"""
        try:
            print(self.link.ask("install", packages=_requirements(line)))
        except (RuntimeError, ValueError) as refusal:
            raise UsageError(str(refusal)) from refusal.__cause__
        if UPGRADE_FLAG.search(line):
            print("-U upgrades nothing here. Name the version: %pip install 'NAME>=VERSION'")
        importlib.invalidate_caches()

    def system(self, cmd: str) -> None:
        command = self.var_expand(cmd, depth=1)
        if install := PIP_COMMAND.fullmatch(command):
            self.pip(install[1])
        else:
            code = self.user_ns["_exit_code"] = subprocess.call(command, shell=True)
            if code:  # As in Jupyter, the cell goes on and succeeds.
                self.notice = f"`!{tracebacks.shorten(command, 200)}` exited with code {code}."

    def showtraceback(self, exc_tuple: Any = None, *_: Any, **__: Any) -> None:
        raised = (exc_tuple or sys.exc_info())[1]
        error = getattr(sys, "last_value", None) if raised is None else raised  # As for `%tb`.
        if raised is not None and self._would_be_swallowed():
            self._hidden_error = raised
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
        if isinstance(error, SyntaxError) and not self._has_run(error):
            error.filename, error.__traceback__ = self.compile.cell_name, None
        usage = isinstance(error, UsageError)
        report = f"UsageError: {error}" if usage else tracebacks.describe(error).rstrip("\n")
        name, message = type(error).__name__, tracebacks.message_of(error)
        content = {"ename": name, "evalue": message, "traceback": report.split("\n")}
        self.kernel.publish("error", content)

    def showsyntaxerror(self, *_: Any, **__: Any) -> None:
        self.showtraceback()

    def _would_be_swallowed(self) -> bool:
        frames = traceback.walk_stack(sys._getframe())
        found = any(frame.f_code.co_name in SWALLOWING_CALLS for frame, _ in frames)
        return found and not self.kernel.is_capturing

    def _has_run(self, error: BaseException) -> bool:
        """Whether the cell had begun to run when the error was raised, and was not still parsed."""
        frames = traceback.walk_tb(error.__traceback__)
        return any(frame.f_globals is self.user_global_ns for frame, _ in frames)

    def show_help(self, data: Any, *_: Any, **__: Any) -> None:
        """Displays the help of `name?`, marked so that it is not saved, as in Jupyter."""
        bundle = data if isinstance(data, dict) else {"text/plain": data}
        self.display_pub.publish(bundle, {"runwright": "pager"})

    def ask_exit(self) -> None:
        raise SystemExit

    def enable_gui(self, gui: str | None = None) -> None:
        pass

    def init_completer(self) -> None:
        """Leaves the completer for its first use, since it takes a quarter of the start-up."""

    @cached_property
    def Completer(self) -> Any:  # type: ignore[override]
        super().init_completer()
        return vars(self)["Completer"]

    def init_virtualenv(self) -> None:
        pass

    # These two stop IPython from keeping all output and tracebacks, which the host already stores.
    def _tee(self, channel: Any) -> Any:
        return nullcontext()

    def _format_exception_for_storage(self, *_: Any, **__: Any) -> dict[str, Any]:
        return {}


def _input(prompt: object = "") -> str:
    if sys.stdin is sys.__stdin__:
        raise StdinNotImplementedError(NO_STDIN)
    return _read_line(prompt)


def create_shell(link: Link, frontend: Frontend) -> ZMQInteractiveShell:
    config = Config()
    config.HistoryManager.enabled = False
    # Other libraries look for this section, or for this module.
    config.IPKernelApp.parent_appname = ""
    sys.modules["ipykernel.zmqshell"] = sys.modules[__name__]
    shell = ZMQInteractiveShell.instance(
        config=config,
        compiler_class=CellCompiler,
        displayhook_class=ValueHook,
        display_pub_class=Publisher,
        colors="nocolor",
    )
    shell.link, shell.kernel = link, frontend
    shell.register_magic_function(shell.pip, "line", "pip")
    shell.set_hook("show_in_pager", ZMQInteractiveShell.show_help)
    vars(builtins).update(input=_input)
    warnings.filterwarnings("ignore", "To exit: use")
    return shell


def _requirements(line: str) -> list[str]:
    """Returns the requirements in pip's arguments.

    Raises `ValueError` with a message for the user.
    """
    words = [word for word in shlex.split(line, comments=True) if not IGNORED_FLAGS.fullmatch(word)]
    if words[:1] != ["install"] or len(words) < 2:
        raise ValueError("Only `%pip install NAME...` and `%pip install -r FILE` work here.")
    found = []
    remaining = iter(words[1:])
    for word in remaining:
        option = FILE_OPTION.fullmatch(word)
        found += _read_requirements(Path(option[1] or next(remaining, "")), 1) if option else [word]
    return found


def _read_requirements(file: Path, depth: int) -> list[str]:
    if depth > DEEPEST_INCLUDE:
        raise ValueError(f"{file} includes itself, or files that are nested too deeply.")
    try:
        text = file.read_text("utf-8-sig")
    except OSError as error:
        raise ValueError(f"{file} can't be read: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    found = []
    for line in text.replace("\\\n", " ").splitlines():
        words = COMMENT.sub("", line).split()
        entry = " ".join(word for word in words if not IGNORED_FLAGS.fullmatch(word))
        if option := FILE_OPTION.fullmatch(entry):
            found += _read_requirements(file.parent / option[1], depth + 1)
        elif entry:
            found.append(entry)
    return found
