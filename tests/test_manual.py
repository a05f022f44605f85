"""The manual's links lead somewhere, and the programs accept its command lines."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from moorage_agent.cli import _parser
from moorage_reconciler.cli.program import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(
    r"(?:^ *(?:\$ )?|\$\(|\| | -- |ssh \S+ )(moorage(?:-agent)? (?!-- )[^|>#)\n]*)", re.M
)

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def anchors(page):
    headings = re.findall(r"^#+ (.+)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@every_page
def test_every_relative_link_resolves(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", FENCED.sub("", page.read_text()))
    assert [link for link in links if not resolves(page, link)] == []


def test_a_test_follows_every_guide():
    tests = "".join(each.read_text() for each in (ROOT / "tests").rglob("test_*.py"))
    followed = set(re.findall(r'Guide\("([\w-]+)"\)', tests))
    assert followed == {each.stem for each in (ROOT / "docs/guides").iterdir()}


def find_command(words):
    """The subcommand that the words name, and the words after it."""
    command = typer.main.get_command(app)
    while hasattr(command, "get_command") and words and not words[0].startswith("-"):
        command = command.get_command(None, words[0])
        assert command, f"no command {words[0]}"
        words = words[1:]
    return command, words


@every_page
def test_every_command_line_parses(page):
    for block in FENCED.findall(page.read_text().replace("\\\n", "")):
        for program, *words in map(shlex.split, COMMAND.findall(block)):
            if program == "moorage-agent":
                _parser().parse_args(words)
            else:
                command, arguments = find_command(words)
                command.make_context(program, arguments)


@every_page
def test_every_command_and_option_that_a_sentence_names_exists(page):
    prose = FENCED.sub("", page.read_text())
    for program, rest in re.findall(r"`(moorage(?:-agent)?)\s([^`]+)`", prose):
        if program == "moorage-agent":
            commands = _parser()._subparsers._group_actions[0].choices
            known = set(commands[rest.split()[0]]._option_string_actions)
        else:
            command, _ = find_command(rest.split())
            known = {"--help", *(name for each in command.params for name in each.opts)}
        assert set(re.findall(r"--[\w-]+", rest)) <= known, rest
