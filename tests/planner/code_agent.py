"""Runs the small tasks with smolagents' CodeAgent, and adds a line of JSON for each to RESULTS.

    code_agent.py RESULTS MODEL_URL MODEL FOLDER SERVER_COMMAND...

Tasks that RESULTS has are skipped.
It needs `smolagents[openai,mcp]`, and runs outside the project's venv.
"""

import json
import sys
from pathlib import Path

from mcp import StdioServerParameters
from small_tasks import MAX_REPLY_TOKENS, MAX_STEPS, TASKS, reset_files
from smolagents import CodeAgent, LogLevel, MCPClient, OpenAIModel

results, url, model_id, folder, command, *arguments = sys.argv[1:]
Path(results).touch()
done = len(Path(results).read_text().splitlines())
reset_files(Path(folder))
model = OpenAIModel(
    model_id,
    api_base=url,
    api_key="unused",
    max_tokens=MAX_REPLY_TOKENS,
    client_kwargs={"timeout": 7200},
)
server = StdioServerParameters(command=command, args=arguments)
with MCPClient(server, structured_output=False) as tools:
    for task in TASKS[done:]:
        reset_files(Path(folder))
        agent = CodeAgent(
            tools,
            model,
            max_steps=MAX_STEPS,
            additional_authorized_imports=["csv", "io", "json"],
            verbosity_level=LogLevel.OFF,
        )
        ran = agent.run(task.text, return_full_result=True)
        line = {
            "task": task.name,
            "solved": task.is_solved(str(ran.output), Path(folder)),
            "tokens": ran.token_usage.total_tokens,
            "answer": str(ran.output),
        }
        print("CodeAgent:", line, file=sys.stderr, flush=True)
        with Path(results).open("a") as file:
            print(json.dumps(line), file=file)
