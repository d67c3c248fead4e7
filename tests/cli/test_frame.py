"""What every command has in common."""

import json

import pytest
import typer

from runwright.cli.flags import split_settings
from runwright.cli.main import root
from runwright.cli.output import print_table
from runwright.settings import Settings, flag_name
from tests.support.server import run_cli, run_cli_here


def test_settings_are_flags_before_and_after_the_command(home):
    before = ["--user", "Ada", "--mount", "a", "--allow-network"]
    after = ["--mount=b,c", "--json", "--database-url", "postgresql://u:hunter2@db/x"]
    shown = run_cli(home, *before, "settings", *after, user="bob", cell_timeout=7)
    values = {each["flag"]: each["value"] for each in json.loads(shown.stdout)}
    assert values["--user"] == "ada"
    assert values["--mount"] == ["a", "b", "c"]
    assert (values["--allow-network"], values["--cell-timeout"]) == (True, 7)
    assert "hunter2" not in shown.stdout


def test_settings_shows_where_each_value_comes_from(home):
    home.mkdir()
    (home / "settings.toml").write_text("read_only = true")
    shown = run_cli(home, "settings", "--port", "1", cell_timeout=7)
    rows = {line.split()[0]: line.split()[2:4] for line in shown.stdout.splitlines()}
    assert [rows[flag] for flag in ("--port", "--cell-timeout", "--read-only", "--max-cells")] == [
        ["1", "flag"],
        ["7.0", "RUNWRIGHT_CELL_TIMEOUT"],
        ["True", "settings.toml"],
        ["5000", "default"],
    ]
    assert "runwright worker --read-only" in shown.stderr


def test_what_is_not_a_setting_reaches_the_command_in_order():
    words = ["ask", "--mode", "x", "--no-allow-network", "-5", "--use", "--", "--user", "text"]
    assert split_settings(words) == (
        {"allow_network": False},
        ["ask", "--mode", "x", "-5", "--use", "--", "--user", "text"],
    )


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["srve"], "serve"),
        (["settings", "--cell-timeout", "soon"], "RUNWRIGHT_CELL_TIMEOUT"),
        (["settings", "--home"], "--home"),
        (["settings", "--nope"], "--nope"),
        (["serve", "--oidc-issuer", "https://id.example.com"], "Add --http"),
        (["ask", "hi", "--count", "3"], "--mode collective"),
        (["token", "create", " "], "user id"),
        (["token", "revoke", "nobody"], "token list"),
    ],
)
def test_bad_usage_exits_with_2_and_a_message(home, arguments, hint):
    refused = run_cli(home, *arguments)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert hint in refused.stderr and "Traceback" not in refused.stderr


@pytest.mark.parametrize(
    ("words", "note"),
    [
        ("schedules add job @daily --notify json://a", "secrets set RUNWRIGHT_NOTIFY"),
        ("schedules add job @daily --saved-timeout 5", "--saved-timeout has no effect"),
        ("schedules add job @daily --confirm off --user ada --max-usd-per-firing 0", None),
        ("schedules resume abc --confirm off", "`schedules edit`"),
        ("runs prune --keep-runs-days 3", "--keep-runs-days has no effect on `runs prune`"),
        ("tools call saved job --max-schedule-failures 3", "settings.toml"),
        ("worker --no-serve-runs --port 80", "--port only changes links"),
        ("serve --toolsets nope --oidc-allow anyone", "--oidc-allow has no effect on `serve`"),
        ("serve --http --sandbox none --oidc-allow anyone --port 80", None),
        ("settings --oidc-allow anyone --rate-limit 5", None),
    ],
)
def test_a_setting_that_its_command_does_not_use_is_named(home, words, note):
    lines = run_cli_here(home, *words.split()).stderr.splitlines()
    notes = [each for each in lines if each.startswith("runwright: --")]
    assert [note in each for each in notes] == [True] * bool(note)


def test_work_that_cannot_be_done_exits_with_1(home):
    home.write_text("a file")
    failed = run_cli(home, "token", "list")
    assert failed.returncode == 1
    assert "RUNWRIGHT_HOME" in failed.stderr and "Traceback" not in failed.stderr


def walk(command, *words):
    yield words, command
    for name in command.list_commands(None) if hasattr(command, "commands") else []:
        yield from walk(command.get_command(None, name), *words, name)


def settings_shown(help_text):
    rows = help_text.partition("\nsetting ")[2].splitlines()
    return {row.split()[0]: row for row in rows if row.startswith("--")}


def test_help_shows_the_settings_that_matter_with_their_defaults(home):
    shown = settings_shown(run_cli(home, "run", "--help", cell_timeout=7).stdout)
    assert shown["--cell-timeout"].split()[1] == "30"
    assert shown["--confirm"].split()[1] == "writes"
    assert "--mount" in shown and "--port" not in shown
    assert "--tool-timeout" in settings_shown(run_cli_here(home, "tools", "call", "-h").stdout)


def test_every_command_shows_a_few_settings_and_takes_them_all(home):
    fields = {flag_name(name): field for name, field in Settings.model_fields.items()}
    every_flag = [flag if f.annotation is bool else f"{flag}=1" for flag, f in fields.items()]
    for words, command in walk(typer.main.get_command(root)):
        if hasattr(command, "commands"):
            continue
        helped = run_cli_here(home, *words, *every_flag, "--help")
        assert helped.returncode == 0, (words, helped.stderr)
        shown = settings_shown(helped.stdout)
        assert 1 <= len(shown) <= 12 and "runwright settings" in helped.stdout, words
        assert all(row.endswith(fields[flag].description) for flag, row in shown.items())


def test_every_command_has_help_and_no_option_that_a_setting_would_take():
    taken = {flag_name(name) for name in Settings.model_fields}
    commands = [command for _, command in walk(typer.main.get_command(root))]
    assert {"serve", "token", "revoke"} <= {command.name for command in commands}
    for command in commands:
        assert command.help, command.name
        assert not taken & {flag for each in command.params for flag in each.opts}, command.name


def test_a_table_shows_text_as_text(capsys):
    print_table(["name", "note"], [("[bold]a[/]", "x\n\x1b[2J" + "y" * 300), (None, 1)])
    _, first, second = capsys.readouterr().out.splitlines()
    assert first.split() == ["[bold]a[/]", "x", "[2J" + "y" * 300]
    assert second.split() == ["1"]
