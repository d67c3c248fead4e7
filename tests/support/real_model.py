"""Small real models on loopback: SmolLM2-Instruct, quantized, and served by llama.cpp.

`llama-server` is taken from PATH, or else installed from conda-forge with micromamba. It and the
weights are kept in the user's cache. That build uses no AVX on x86, so for the larger model put one
on PATH that was compiled for your CPU. `python -m tests.support.real_model [MODEL]`
serves until Ctrl-C.
"""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx2
import platformdirs
from filelock import FileLock
from uv import find_uv_bin

MODEL = "smollm2-135m"
LARGER_MODEL = "smollm2-1.7b"
SOURCES = {
    MODEL: ("HuggingFaceTB/SmolLM2-135M-Instruct", "Q8_0"),
    LARGER_MODEL: ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "Q4_0"),
}
CACHE = platformdirs.user_cache_path("runwright-tests") / "real-model"
CONVERTER_NEEDS = ("gguf", "huggingface-hub", "ml-dtypes", "safetensors")
START_SECONDS = 120


@contextlib.contextmanager
def real_model(model=MODEL):
    """Gives settings, by field name, that point runwright at the model."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "lock"):
        program, weights = _llama_server(), _weights(model)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --alias {model} --ctx-size 8192 --jinja"
    options += " --temp 0 --parallel 1"  # The same replies each time, and one prompt cache.
    options += " --cache-ram 1200 --ubatch-size 128"  # Keeps one long prompt, and no more.
    options += " --no-warmup --fit off --flash-attn off"  # Flash attention is slower on a CPU.
    options += " --spec-type ngram-simple"  # Small models repeat themselves; this speeds that up.
    options += " --threads 1"  # Its threads spin, so more of them crawl on a busy machine.
    log = CACHE / f"{model}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [program, "--model", weights, *options.split()], stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while not _is_ready(port):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield {"openrouter_base_url": f"http://127.0.0.1:{port}/v1"}
    finally:
        process.kill()
        process.wait()


def _is_ready(port):
    with contextlib.suppress(httpx2.HTTPError):
        return httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    return False


def _llama_server():
    program = Path(shutil.which("llama-server") or CACHE / "llama.cpp" / "bin" / "llama-server")
    if not program.exists():
        assert shutil.which("micromamba"), "Put llama-server or micromamba on PATH."
        install = ["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        subprocess.run(
            ["micromamba", *install, "--prefix", program.parents[1], "llama.cpp=*=cpu*"], check=True
        )
    return program


def _weights(model):
    repo, quantization = SOURCES[model]
    file = CACHE / f"{model}.gguf"
    if not file.exists():
        draft = file.with_suffix(".part")
        run = [
            find_uv_bin(),
            "run",
            "--quiet",
            "--no-project",
            "--isolated",
            "--python",
            sys.executable,
        ]
        needs = [f"--with={name}" for name in CONVERTER_NEEDS]
        converter = Path(__file__).with_name("to_gguf.py")
        subprocess.run(
            [*run, *needs, "python", "-P", converter, repo, draft, quantization],
            env={**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1"},
            check=True,
        )
        draft.rename(file)
    return file


if __name__ == "__main__":
    with real_model(*sys.argv[1:]) as settings, contextlib.suppress(KeyboardInterrupt):
        print(f"export OPENROUTER_BASE_URL={settings['openrouter_base_url']}", flush=True)
        signal.pause()
