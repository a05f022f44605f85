"""Following a page of docs/guides as it is printed."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

from tests.support.server import BIN

GUIDES = Path(__file__).parents[2] / "docs/guides"
_COMMANDS = re.compile(r"```sh\n(.*?)```(?:\s*```text\n(.*?)```)?", re.DOTALL)


def terminal(env, directory):
    """A shell in which `moorage` is installed."""

    def run(script):
        path = {"PATH": f"{BIN}:{os.defpath}", "HOME": str(directory), "COLUMNS": "200"}
        return subprocess.run(
            ["sh", "-ec", script],
            env=os.environ | env | path,
            cwd=directory,
            capture_output=True,
            text=True,
            timeout=280,
        )

    return run


def is_shown(line, printed):
    """Columns may be of any width, and `...` stands for any text."""
    parts = (re.escape(" ".join(part.split())) for part in line.split("..."))
    return re.search(".*".join(parts), " ".join(printed.split()))


class Guide:
    """A block of commands must exit 0, or as its comment `# exits N` says. It must print each
    line of a `text` block that follows it.
    """

    def __init__(self, name):
        sections = (GUIDES / f"{name}.md").read_text().split("\n## ")
        numbered = (re.match(r"(\d+)\. (.*)", each, re.DOTALL) for each in sections)
        self._steps = {int(each[1]): each[2] for each in numbered if each}
        self._left = [each for text in sections for each in _COMMANDS.findall(text)]

    @contextlib.contextmanager
    def at(self, terminal):
        """Fails unless every block of commands is run meanwhile."""
        self._run = terminal
        yield self
        assert not self._left, f"never run: {self._left}"

    def settings(self, step):
        return "".join(re.findall(r"```toml\n(.*?)```", self._steps[step], re.DOTALL))

    def follow(self, step, own=None):
        """What each block printed. `own` has the reader's values for the page's examples."""
        outputs = []
        for script, shown in _COMMANDS.findall(self._steps[step]):
            self._left.remove((script, shown))
            for example, value in (own or {}).items():
                script = script.replace(example, str(value))
            done = self._run(script)
            printed = done.stdout + done.stderr
            status = re.search(r"# exits (\d)", script)
            assert done.returncode == (int(status[1]) if status else 0), script + printed
            assert "Traceback" not in printed, printed
            assert [e for e in shown.splitlines() if not is_shown(e, printed)] == [], printed
            outputs.append(printed)
        return outputs
