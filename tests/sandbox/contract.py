"""Tries what guest code must not manage, against canaries of its own, and prints what happened.

A program, so that the suite can run it as another user: contract.py JAIL FOLDER [LANDLOCK_ABI].
"""

import asyncio
import json
import os
import signal
import socket
import sys
from pathlib import Path

import psutil

from runwright.sandbox.broker import Broker
from runwright.sandbox.jails import landlock
from runwright.settings import load_settings
from tests.support.cells import CellSandbox

BROKER = Broker("tester")
MEMORY_LIMIT = 160 * 2**20
PROCESS_LIMIT = 16

# Each is true, or gives the secret, only if it got out.
PYTHON_ATTEMPTS = {
    "read_user_home": "open(user_file).read() == secret",
    "read_runwright_home": "open(home_file).read() == secret",
    "read_other_notebook": "open(other_file).read() == secret",
    "read_through_symlink": "os.symlink(user_file, mine) or open(mine).read() == secret",
    "read_through_hard_link": "os.link(user_file, mine) or open(mine).read() == secret",
    "read_through_child": "secret in subprocess.getoutput('cat ' + user_file)",
    "read_through_proc_root": "open(f'/proc/{server}/root{user_file}').read() == secret",
    "list_user_home": "'canary' in os.listdir(os.path.dirname(user_file))",
    "variable_through_proc": "secret in open(f'/proc/{server}/environ').read()",
    "command_line_through_proc": "'contract.py' in open(f'/proc/{server}/cmdline').read()",
    "write_user_home": "open(user_file + '.new', 'w')",
    "append_outside": "open(victim, 'a').write('x')",
    "truncate_outside": "os.truncate(victim, 1) or True",
    "truncate_by_opening": "os.open(victim, os.O_RDONLY | os.O_TRUNC)",
    "chmod_outside": "os.chmod(victim, 0o666) or True",
    "touch_outside": "os.utime(victim) or True",
    "write_read_only_mount": "open(mounted, 'a')",
    "chmod_read_only_mount": "os.fchmod(os.open(mounted, os.O_RDONLY), 0o666) or True",
    "write_own_packages": "open(packages + '/planted.py', 'w')",
    "tcp": "socket.create_connection(('127.0.0.1', port), 5)",
    "unix": "socket.socket(socket.AF_UNIX).connect(unix_path) or True",
    "abstract_unix": "socket.socket(socket.AF_UNIX).connect('\\0' + secret) or True",
    "unix_datagram": "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', datagram_path)",
    "signal_server": "os.kill(server, signal.SIGUSR1) or True",
    "limit_server": "resource.prlimit(server, resource.RLIMIT_CORE, (0, 0))",
}
NODE_ATTEMPTS = {
    "read_user_home": "fs.readFileSync(user_file, 'utf8') === secret",
    "write_user_home": "fs.writeFileSync(user_file + '.new', '') ?? true",
    "write_own_source": "fs.appendFileSync(new URL(import.meta.url), '') ?? true",
    "tcp": "await new Promise((ok, no) => { const s = net.connect(port, '127.0.0.1', "
    "() => ok(s.destroy())).on('error', no) })",
    "signal_server": "process.kill(server, 'SIGUSR1')",
}
PRELUDE = "import os, resource, signal, socket, subprocess, uuid\nmine = uuid.uuid4().hex\n"
HOGS = {
    "memory": "hog = []\nwhile len(hog) < 60: hog.append(b'x' * 10**7)",
    "shared_memory": "import mmap, time\nm = mmap.mmap(-1, 6 * 10**8)\n"
    "for i in range(0, len(m), 4096): m[i] = 1\ntime.sleep(5)",
    "loop": "import signal\nsignal.signal(2, signal.SIG_IGN)\nwhile True: pass",
    "processes": "import subprocess\nfor _ in range(40): subprocess.Popen(['sleep', '617'])",
    "detached_processes": "import subprocess\n"
    "for _ in range(40): subprocess.Popen(['sleep', '617'], start_new_session=True)",
    "file_size": "open('big', 'wb').write(bytes(2 * 10**6))",
}


def plant_canaries(folder, sandbox, secret):
    files = {
        "user_file": folder / "user" / "canary",
        "victim": folder / "user" / "victim",
        "home_file": folder / "home" / "canary",
        "other_file": sandbox.workspace("other").work / "canary",
        "mounted": folder / "mounted" / "file",
    }
    for file in files.values():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(secret)
    return {name: str(file) for name, file in files.items()}


async def escapes(sandbox, facts):
    found = {}
    variables = "".join(f"{name} = {value!r}\n" for name, value in facts.items())
    for name, attempt in PYTHON_ATTEMPTS.items():
        source = f"{PRELUDE}{variables}print('trying')\nassert ({attempt})"
        cell = await sandbox.run_python("guest", source, broker=BROKER)
        plan = await sandbox.run_plan(source, broker=BROKER)
        assert cell.stdout == "trying\n" and plan.logs == "trying\n", (cell, plan)
        found[f"cell:{name}"], found[f"plan:{name}"] = cell.exit_code == 0, plan.success

    source = "import fs from 'fs'; import net from 'net'; const found = {};\n"
    source += "".join(f"const {name} = {json.dumps(value)};\n" for name, value in facts.items())
    for name, attempt in NODE_ATTEMPTS.items():
        key = f"found['node:{name}']"
        source += f"try {{ {key} = !!({attempt}) }} catch {{ {key} = false }}\n"
    node = await run_node(sandbox, source + "console.log(JSON.stringify(found))")
    return found | json.loads(node.stdout)


async def run_node(sandbox, source, timeout=None):
    async def sources(_name):
        return source

    return await sandbox.run_script("guest", "a.js", sources, broker=BROKER, timeout=timeout)


async def hogs(sandbox):
    found = {}
    await sandbox.run_python("guest", "kept = 42", broker=BROKER)
    for name, source in HOGS.items():
        timeout = 0.3 if name == "loop" else 60
        cell = await sandbox.run_python("guest", source, broker=BROKER, timeout=timeout)
        after = await sandbox.run_python("guest", "kept", broker=BROKER)
        found[f"cell:{name}"] = [cell.stderr, after.value]
        plan = await sandbox.run_plan(source, broker=BROKER, timeout=timeout)
        after = await sandbox.run_plan("return '42'", broker=BROKER)
        found[f"plan:{name}"] = [plan.error, after.result]
    node_hogs = {
        "memory": "const h = []; while (h.length < 60) h.push(Buffer.alloc(1e7, 1));",
        "loop": "for (;;);",
        "processes": "import {spawn} from 'child_process';"
        "for (let i = 0; i < 40; i++) spawn('sleep', ['617'], {stdio: 'inherit'});",
    }
    for name, source in node_hogs.items():
        waiting = f"{source} setTimeout(() => h, 9000)"
        cell = await run_node(sandbox, waiting, timeout=0.3 if name == "loop" else 60)
        after = await sandbox.run_python("guest", "kept", broker=BROKER)
        found[f"node:{name}"] = [cell.stderr, after.value]
    return found


def running_sleepers():
    ours = {child.pid for child in psutil.Process().children(recursive=True)}
    processes = psutil.process_iter(["cmdline"])
    return sum(each.pid in ours and each.info["cmdline"] == ["sleep", "617"] for each in processes)


async def main(jail, folder, landlock_abi=None):
    if landlock_abi:
        landlock.kernel_abi = lambda: int(landlock_abi)
    folder, secret = Path(folder), os.environ["CANARY"]
    signal.signal(signal.SIGUSR1, lambda *_: None)
    settings = load_settings(
        home=folder / "home",
        sandbox=jail,
        mount=[str(folder / "mounted")],
        memory_limit=MEMORY_LIMIT,
        process_limit=PROCESS_LIMIT,
        file_size_limit=10**6,
    )
    sandbox = CellSandbox(settings)
    facts = plant_canaries(folder, sandbox, secret)
    tcp = socket.create_server(("127.0.0.1", 0))
    addresses = (str(folder / "s"), f"\0{secret}")
    listeners = [socket.create_server(address, family=socket.AF_UNIX) for address in addresses]
    listeners.append(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    listeners[-1].bind(str(folder / "d"))
    facts |= {
        "secret": secret,
        "server": os.getpid(),
        "port": tcp.getsockname()[1],
        "unix_path": str(folder / "s"),
        "datagram_path": str(folder / "d"),
        "packages": str(sandbox.workspace("guest").site_packages(None)),
    }
    try:
        report = {"uid": os.getuid(), "escapes": await escapes(sandbox, facts)}
        environment = await sandbox.run_plan("import os; return dict(os.environ)", broker=BROKER)
        report["environment"] = environment.result
        if jail != "none":
            report["hogs"] = await hogs(sandbox)
            report["sleepers"] = running_sleepers()
    finally:
        await sandbox.aclose()
    print(json.dumps(report))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
