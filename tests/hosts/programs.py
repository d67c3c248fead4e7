"""How each host is installed, kept offline, connected to runwright, and started."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import npm
from tests.support.server import PATIENCE_SECONDS

RUNWRIGHT = str(Path(sys.executable).with_name("runwright"))
ARCHITECTURE = {"x86_64": "x64", "aarch64": "arm64"}.get(platform.machine())
DUMMY_KEY = "dummy-key-for-a-scripted-model"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


class Program:
    """A host with a home folder of its own. It gets no variable of this process."""

    has_dialogs = False

    def __init__(self, home):
        self.home, self.project = home, home / "project"
        self.project.mkdir(parents=True)
        self.modules = npm.install(self.package) / "node_modules"
        self.env = {
            "HOME": str(home),
            "PATH": f"{Path(shutil.which('node')).parent}{os.pathsep}{os.defpath}",
            "LANG": "C.UTF-8",
            "DO_NOT_TRACK": "1",
        }

    def run(self, *words):
        command = [*self.command(), *words]
        subprocess.run(command, env=self.env, cwd=self.project, check=True, input="")


class ClaudeCode(Program):
    package, prefix = "@anthropic-ai/claude-code", "mcp__runwright__"
    has_dialogs = True

    def command(self):
        return [self.modules / f"{self.package}-linux-{ARCHITECTURE}/claude"]

    def set_up(self, url):
        self.env |= {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": DUMMY_KEY,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_TELEMETRY": "1",
            "DISABLE_ERROR_REPORTING": "1",
            "DISABLE_AUTOUPDATER": "1",
            "MCP_TIMEOUT": str(1000 * PATIENCE_SECONDS),
        }
        first_start = {
            "hasCompletedOnboarding": True,
            "customApiKeyResponses": {"approved": [DUMMY_KEY[-20:]]},
            "projects": {str(self.project): {"hasTrustDialogAccepted": True}},
        }
        write(self.home / ".claude.json", first_start)
        permissions = {"allow": ["mcp__runwright"], "defaultMode": "default"}
        write(self.home / ".claude/settings.json", {"permissions": permissions})
        self.run("mcp", "add", "runwright", "--", RUNWRIGHT, "serve")

    def start(self, prompt, interactive):
        return [prompt] if interactive else ["-p", prompt]

    def choose(self, terminal, number):
        """Picks an answer in a dialog that has one field, and sends it."""
        terminal.press("Right")
        terminal.wait_for("space to select")
        for _ in range(number - 1):
            terminal.press_and_see("Down")
        terminal.press_and_see("Space")
        terminal.press("Enter")
        terminal.wait_for("❯ Accept")
        terminal.press("Enter")


class Codex(Program):
    package, prefix = "@openai/codex", "mcp__runwright."
    has_dialogs = True

    def command(self):
        return npm.program(self.package)

    def set_up(self, url):
        self.env["SCRIPTED_KEY"] = DUMMY_KEY
        config = self.home / ".codex/config.toml"
        write(
            config,
            f"""\
model = "scripted"
model_provider = "scripted"
tool_output_token_limit = 12000
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"

[model_providers.scripted]
name = "scripted"
base_url = "{url}/v1"
env_key = "SCRIPTED_KEY"
wire_api = "responses"

[projects."{self.project}"]
trust_level = "trusted"
""",
        )
        self.run("mcp", "add", "runwright", "--", RUNWRIGHT, "serve")
        entry = "[mcp_servers.runwright]\n"
        trusted = f'{entry}required = true\ndefault_tools_approval_mode = "approve"\n'
        trusted += f"startup_timeout_sec = {PATIENCE_SECONDS}\n"
        write(config, config.read_text().replace(entry, trusted))

    def start(self, prompt, interactive):
        return ["--no-daemon", prompt] if interactive else ["exec", "--skip-git-repo-check", prompt]

    def choose(self, terminal, number):
        for _ in range(number - 1):
            terminal.press_and_see("Down")
        terminal.press("Enter")


class GeminiCli(Program):
    package, prefix = "@google/gemini-cli", "mcp_runwright_"

    def command(self):
        return npm.program(self.package)

    def set_up(self, url):
        self.env |= {
            "GOOGLE_GEMINI_BASE_URL": url,
            "GEMINI_API_KEY": DUMMY_KEY,
            "GEMINI_CLI_TRUST_WORKSPACE": "true",
            "GEMINI_CLI_NO_RELAUNCH": "true",
        }
        settings = {
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "model": {"name": "scripted"},
            "privacy": {"usageStatisticsEnabled": False},
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "telemetry": {"enabled": False},
        }
        write(self.home / ".gemini/settings.json", settings)
        self.run("mcp", "add", "--scope", "user", "--trust", "runwright", RUNWRIGHT, "serve")

    def start(self, prompt, interactive):
        return ["-i" if interactive else "-p", prompt]


class Opencode(Program):
    package, prefix = "opencode-ai", "runwright_"

    def command(self):
        return [self.modules / f"opencode-linux-{ARCHITECTURE}/bin/opencode"]

    def set_up(self, url):
        for part in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"):
            self.env[f"OPENCODE_DISABLE_{part}"] = "1"
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{url}/v1", "apiKey": DUMMY_KEY},
            "models": {"model": {"modalities": {"input": ["text", "image"], "output": ["text"]}}},
        }
        config = {
            "model": "scripted/model",
            "provider": {"scripted": provider},
            "share": "disabled",
            "mcp": {"runwright": {"type": "local", "command": [RUNWRIGHT, "serve"]}},
        }
        write(self.home / ".config/opencode/opencode.json", config)

    def start(self, prompt, interactive):
        return ["--prompt" if interactive else "run", prompt]


PROGRAMS = {"claude": ClaudeCode, "codex": Codex, "gemini": GeminiCli, "opencode": Opencode}
