"""Writes a home's service file, and starts and stops it, under systemd or launchd."""

import getpass
import hashlib
import os
import plistlib
import re
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import platformdirs

from runwright.errors import Unavailable

MARK = "Written by `runwright service install`, which overwrites it."
RESTART_SECONDS = 5
OWN_SUPERVISOR = (
    "Without one, as in a container, run `runwright service run` under something that restarts it "
    "whenever it ends."
)


@dataclass(frozen=True)
class ServiceSpec:
    command: Sequence[str]
    variables: Mapping[str, str]
    log: Path
    stop_seconds: int


class ServiceManager(Protocol):
    name: str
    file: Path

    def require(self) -> None:
        """Raises if the manager can't be reached."""

    def render(self, spec: ServiceSpec) -> bytes: ...

    def start(self) -> None:
        """Starts the service anew from its file, now and at each login."""

    def remove(self) -> None:
        """Stops the service, and deletes its file."""

    def has_crashed(self) -> bool: ...

    def outlast_logout(self, *, ask: bool) -> str | None:
        """Says what would end the service at a logout. With `ask`, first tries to prevent that."""


def manager_for(home: Path) -> ServiceManager:
    """Returns this machine's manager. Each home has a service of its own name."""
    is_default = home == platformdirs.user_data_path("runwright").resolve()
    name = "runwright" + ("" if is_default else f"-{hashlib.sha256(bytes(home)).hexdigest()[:8]}")
    return Launchd(f"{name}.service") if shutil.which("launchctl") else Systemd(f"{name}.service")


class Systemd:
    def __init__(self, name: str) -> None:
        self.name = name
        self.file = platformdirs.user_config_path("systemd") / "user" / name

    def require(self) -> None:
        if (asked := _run("systemctl", "--user", "show-environment")).returncode:
            raise Unavailable(
                f"There is no systemd for this user here: {asked.stderr.strip().rstrip('.')}. Log "
                f"in as the user, and not through su or sudo. {OWN_SUPERVISOR}"
            )

    def render(self, spec: ServiceSpec) -> bytes:
        # systemd refuses a program whose path has a quote, so `env` starts it.
        command = " ".join(_quoted(word.replace("$", "$$")) for word in spec.command)
        lines = [
            f"# {MARK}",
            "[Unit]",
            "Description=runwright: jobs, the page and webhooks",
            "StartLimitIntervalSec=0",
            "",
            "[Service]",
            f"ExecStart=/usr/bin/env {command}",
            *(f"Environment={_quoted(f'{k}={v}')}" for k, v in spec.variables.items()),
            f"StandardOutput=append:{str(spec.log).replace('%', '%%')}",
            "Restart=always",
            f"RestartSec={RESTART_SECONDS}",
            f"TimeoutStopSec={spec.stop_seconds}",
            "# Only runwright gets SIGTERM, so that its jobs can finish their writes.",
            "KillMode=mixed",
            "# A job that runs out of memory doesn't stop the others.",
            "OOMPolicy=continue",
            "",
            "[Install]",
            "WantedBy=default.target",
        ]
        return "".join(f"{line}\n" for line in lines).encode()

    def start(self) -> None:
        for words in (["daemon-reload"], ["enable", str(self.file)], ["restart", self.name]):
            _checked("systemctl", "--user", *words)

    def remove(self) -> None:
        _checked("systemctl", "--user", "disable", "--now", self.name)
        self.file.unlink(missing_ok=True)
        _checked("systemctl", "--user", "daemon-reload")

    def has_crashed(self) -> bool:
        state = _run("systemctl", "--user", "show", "--value", "--property=SubState", self.name)
        return state.stdout.strip() in ("auto-restart", "failed")

    def outlast_logout(self, *, ask: bool) -> str | None:
        user = getpass.getuser()
        if _run("loginctl", "show-user", "--property=Linger", user).stdout.strip() == "Linger=yes":
            return None
        if ask and not _run("loginctl", "--no-ask-password", "enable-linger", user).returncode:
            return None
        return f"It stops when you log out. To keep it running: sudo loginctl enable-linger {user}"


class Launchd:
    def __init__(self, name: str) -> None:
        self.name = name
        self.file = Path.home() / "Library" / "LaunchAgents" / f"{name}.plist"
        self._domain = f"gui/{os.getuid()}"
        self._target = f"{self._domain}/{name}"

    def require(self) -> None:
        if _run("launchctl", "print", self._domain).returncode:
            raise Unavailable(f"launchd runs it only while you are logged in. {OWN_SUPERVISOR}")

    def render(self, spec: ServiceSpec) -> bytes:
        agent = {
            "Comment": MARK,
            "Label": self.name,
            "ProgramArguments": list(spec.command),
            "EnvironmentVariables": dict(spec.variables),
            "WorkingDirectory": str(Path.home()),
            "StandardOutPath": str(spec.log),
            "StandardErrorPath": str(spec.log),
            "RunAtLoad": True,
            "KeepAlive": True,
            "ThrottleInterval": RESTART_SECONDS,
            "ExitTimeOut": spec.stop_seconds,
            "ProcessType": "Interactive",  # launchd throttles the CPU and disk of other types.
        }
        return plistlib.dumps(agent)

    def start(self) -> None:
        self._stop()
        _checked("launchctl", "enable", self._target)
        _checked("launchctl", "bootstrap", self._domain, str(self.file))

    def remove(self) -> None:
        self._stop()
        self.file.unlink(missing_ok=True)

    def has_crashed(self) -> bool:
        said = _run("launchctl", "print", self._target).stdout
        return re.search(r"last exit code = [1-9]|last terminating signal", said) is not None

    def outlast_logout(self, *, ask: bool) -> str | None:
        return "It runs while you are logged in and this Mac is awake."

    def _stop(self) -> None:
        """Stops the service and waits for its process to end. `bootstrap` fails until it has."""
        if _run("launchctl", "print", self._target).returncode == 0:
            _run("launchctl", "bootout", self._target)
        deadline = time.monotonic() + 120
        while _run("launchctl", "print", self._target).returncode == 0:
            if time.monotonic() > deadline:
                raise Unavailable(f"It doesn't stop. Try: launchctl bootout {self._target}")
            time.sleep(0.2)


def _quoted(text: str) -> str:
    return '"' + re.sub(r'[\\"]', r"\\\g<0>", text).replace("%", "%%") + '"'


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except FileNotFoundError:
        return subprocess.CompletedProcess(command, 127, "", f"{command[0]} is not installed")


def _checked(*command: str) -> None:
    if (ran := _run(*command)).returncode:
        raise Unavailable(f"`{' '.join(command)}` failed: {ran.stderr.strip()}")
