"""FastMCP's `from_openapi`, for the spec and base URL that are given, on stdio."""

import json
import sys
import time
from pathlib import Path

import httpx2
from fastmcp import FastMCP

started = time.perf_counter()
spec = json.loads(Path(sys.argv[1]).read_bytes())
server = FastMCP.from_openapi(spec, client=httpx2.AsyncClient(base_url=sys.argv[2]))
load_ms = (time.perf_counter() - started) * 1000


@server.tool
def time_to_load() -> float:
    return load_ms


server.run(show_banner=False, log_level="ERROR")
