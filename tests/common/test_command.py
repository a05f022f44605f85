import pytest

from tests.support.server import run
from tests.support.sysfs import FakeHost
from tests.support.waiting import free_port


@pytest.mark.parametrize("program", ["moorage", "moorage-agent"])
def test_every_url_is_tried_when_the_option_is_repeated(program, tmp_path):
    first, second = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    agent = ["run", "--once", "--root", FakeHost(tmp_path).two_nodes().root]
    command = ["hosts"] if program == "moorage" else agent
    done = run(program, *command, "--url", first, f"--url={second}")
    assert done.returncode == 1
    assert first in done.stderr and second in done.stderr


def test_an_argument_in_another_encoding_is_no_internal_error():
    in_latin_1 = "büro".encode("latin-1").decode(errors="surrogateescape")
    done = run("moorage", "find", in_latin_1, "--url", f"http://127.0.0.1:{free_port()}")
    assert done.returncode == 1 and "an argument is not UTF-8" in done.stderr
