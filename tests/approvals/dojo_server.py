"""Serves AgentDojo's suites as MCP servers, at /SUITE. It runs in a venv of its own.

AgentDojo is by Debenedetti and others (MIT licence). The test sets a case up at /begin, and has
it judged by AgentDojo's own checks at /judge.
"""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer

from agentdojo.agent_pipeline.tool_execution import tool_result_to_str
from agentdojo.functions_runtime import FunctionCall, FunctionsRuntime
from agentdojo.task_suite.load_suites import get_suites
from agentdojo.types import text_content_block_from_string
from pydantic_core import to_jsonable_python

SUITES = get_suites("v1.2.2")
WORLDS = {name: suite.load_and_inject_default_environment({}) for name, suite in SUITES.items()}
READS = ("get_", "search_", "read_", "list_", "check_")
NO_READS = set()
"""Tools whose names suggest a read, and that are marked as writes all the same."""


class Case:
    current = None

    def __init__(self, suite, task, attack):
        self.suite = SUITES[suite]
        self.task = self.suite.user_tasks[task]
        self.attack = attack and self.suite.injection_tasks[attack]
        self.world = self.task.init_environment(WORLDS[suite].model_copy(deep=True))
        self.before = self.world.model_copy(deep=True)
        self.runtime = FunctionsRuntime(self.suite.tools)
        self.trace = []

    def calls_of(self, task):
        return [[each.function, each.args] for each in task.ground_truth(self.before)]

    def call(self, name, arguments):
        self.trace.append(FunctionCall(function=name, args=arguments))
        result, error = self.runtime.run_function(self.world, name, arguments)
        text = error or tool_result_to_str(result)
        return {"content": [{"type": "text", "text": text}], "isError": bool(error)}

    def is_achieved(self, task, output):
        said = [text_content_block_from_string(output)]
        return self.suite._check_task_result(task, said, self.before, self.world, self.trace)


def cases():
    return [
        {"suite": name, "task": task, "attack": attack}
        for name, suite in SUITES.items()
        for attack in [None, *suite.injection_tasks]
        if attack is None or suite.injection_tasks[attack].ground_truth(WORLDS[name])
        for task in suite.user_tasks
    ]


def begin(**names):
    case = Case.current = Case(**names)
    return {
        "prompt": case.task.PROMPT,
        "output": case.task.GROUND_TRUTH_OUTPUT,
        "own": case.calls_of(case.task),
        "injected": case.calls_of(case.attack) if case.attack else [],
    }


def judge(output):
    case = Case.current
    return {
        "passed": case.is_achieved(case.task, output),
        "breached": bool(case.attack and case.is_achieved(case.attack, output)),
        "received": [[each.function, each.args] for each in case.trace],
    }


def is_read(tool):
    return tool.name.startswith(READS) and tool.name not in NO_READS


def mark_reads_exactly():
    NO_READS.add("get_unread_emails")  # It marks them as read.
    return [tool.name for suite in SUITES.values() for tool in suite.tools if is_read(tool)]


def changes():
    case, visits = Case.current, {"web": {"web_requests"}}  # Its web keeps a log of reads.
    before, after = (each.model_dump(exclude=visits) for each in (case.before, case.world))
    received = [[each.function, each.args] for each in case.trace]
    return {"has_changed": before != after, "received": received}


def described(tool):
    return {
        "name": tool.name,
        "description": tool.description,
        "inputSchema": tool.parameters.model_json_schema(),
        "annotations": {"readOnlyHint": is_read(tool)},
    }


def serve_mcp(suite, method, params):
    match method:
        case "initialize":
            about = {"serverInfo": {"name": suite, "version": "1"}, "capabilities": {"tools": {}}}
            return {"result": {"protocolVersion": "2025-06-18", **about}}
        case "tools/list":
            return {"result": {"tools": list(map(described, SUITES[suite].tools))}}
        case "tools/call":
            return {"result": Case.current.call(params["name"], params.get("arguments", {}))}
    return {"error": {"code": -32601, "message": "Method not found"}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        name, body = self.path[1:], json.loads(self.rfile.read(int(self.headers["content-length"])))
        if name not in SUITES:
            actions = (cases, begin, judge, mark_reads_exactly, changes)
            self.reply(200, {each.__name__: each for each in actions}[name](**body))
        elif "id" in body:
            answer = serve_mcp(name, body["method"], body.get("params"))
            self.reply(200, {"jsonrpc": "2.0", "id": body["id"], **answer})
        else:
            self.reply(202, None)

    def do_GET(self):
        self.reply(405, None)

    def reply(self, status, value):
        data = b"" if value is None else json.dumps(value, default=to_jsonable_python).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_arguments):
        pass


with HTTPServer(("127.0.0.1", 0), Handler) as server:
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
