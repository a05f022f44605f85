import pytest
import typer
from typer.testing import CliRunner

from moorage_reconciler.cli.overview import COMMANDS
from moorage_reconciler.cli.program import app
from tests.support.server import run


def paths(command, path):
    yield path
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from paths(subcommand, [*path, name])


@pytest.mark.parametrize("name", COMMANDS)
def test_every_help_has_examples(name):
    for path in paths(typer.main.get_command(app).get_command(None, name), [name]):
        shown = CliRunner().invoke(app, [*path, "--help"])
        assert shown.exit_code == 0
        assert f"moorage {' '.join(path)}" in shown.output.partition("Examples:")[2], path


@pytest.mark.parametrize("name", COMMANDS)
def test_every_parameter_is_described(name):
    pending = [typer.main.get_command(app).get_command(None, name)]
    for command in pending:
        pending += getattr(command, "commands", {}).values()
        assert [each.name for each in command.params if not each.help] == [], command.name


def test_the_overview_lists_every_command_and_a_near_miss_is_corrected():
    assert all(f"\n  {name} " in run("moorage", "--help").stdout for name in ("up", "db"))
    assert run("moorage").returncode == 2
    misspelt = run("moorage", "haal")
    assert (misspelt.returncode, "did you mean 'heal'" in misspelt.stderr) == (2, True)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("moorage ho", ["hosts", "holds"]),
        ("moorage heal --gr", ["--grace"]),
        ("moorage db re", ["restore"]),
    ],
)
def test_the_shell_is_offered_completions(typed, offered):
    env = {
        "_MOORAGE_COMPLETE": "complete_bash",
        "COMP_WORDS": typed,
        "COMP_CWORD": str(typed.count(" ")),
    }
    assert run("moorage", env=env).stdout.split() == offered
