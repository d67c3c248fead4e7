"""Stands in for systemctl, loginctl and launchctl, whichever it is called as.

It really starts the service from its file, once. `$HOME/calls` lists what it was asked.
"""

import fcntl
import os
import plistlib
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

HOME = Path.home()
PID = HOME / "pid"


def is_running():
    with PID.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def stop():
    if is_running():
        os.kill(int(PID.read_text()), signal.SIGTERM)
    while is_running():
        time.sleep(0.05)


def start(command, variables, log):
    with PID.open("w") as file, open(log, "a") as output:
        fcntl.flock(file, fcntl.LOCK_EX)
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        variables |= {"HOME": str(HOME)}
        process = subprocess.Popen(command, env=variables, pass_fds=[file.fileno()], **streams)
        file.write(str(process.pid))


def start_unit(name):
    lines = (HOME / ".config/systemd/user" / name).read_text().replace("%%", "%").splitlines()
    pairs = [line.split("=", 1) for line in lines if "=" in line]
    variables = dict(shlex.split(v)[0].split("=", 1) for k, v in pairs if k == "Environment")
    command = shlex.split(dict(pairs)["ExecStart"].replace("$$", "$"))
    start(command, variables, dict(pairs)["StandardOutput"].removeprefix("append:"))


with (HOME / "calls").open("a") as calls:
    print(*sys.argv[1:], file=calls)
match sys.argv[1:]:
    case ["systemctl", "--user", "show-environment" | "daemon-reload"]:
        pass
    case ["systemctl", "--user", "enable", file]:
        assert os.path.isfile(file)
    case ["systemctl", "--user", "restart", name]:
        stop()
        start_unit(name)
    case ["systemctl", "--user", "disable", "--now", _] | ["launchctl", "bootout", _]:
        stop()
    case ["systemctl", "--user", "show", "--value", "--property=SubState", _]:
        print("running" if is_running() else "auto-restart")
    case ["loginctl", *_]:
        sys.exit("Access denied")
    case ["launchctl", "print", target]:
        sys.exit(0 if target.count("/") == 1 or is_running() else 113)
    case ["launchctl", "enable", _]:
        pass
    case ["launchctl", "bootstrap", _, file] if not is_running():
        agent = plistlib.loads(Path(file).read_bytes())
        start(agent["ProgramArguments"], agent["EnvironmentVariables"], agent["StandardErrorPath"])
    case _:
        sys.exit("Unknown command, or the service is loaded already")
