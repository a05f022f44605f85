from typing import Literal

import pytest

from moorage_common.config import Section, load_config
from moorage_common.durations import parse_duration
from moorage_common.errors import ConfigError
from moorage_common.wire.base import Positive


class Device(Section, frozen=True):
    count: Positive = 1


class Example(Section, frozen=True):
    layout: Literal["numa", "flat"] = "numa"
    devices: tuple[Device, ...] = ()


TEXT = 'layout = "flat"\n[[devices]]\ncount = 2\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_byte_order_marks_and_line_ends_change_nothing(tmp_path, encoding, line_end):
    (tmp_path / "a.toml").write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert load_config(tmp_path / "a.toml", Example) == Example("flat", (Device(2),))


def test_every_error_names_the_file_the_key_and_what_was_expected(tmp_path):
    path = tmp_path / "a.toml"
    path.write_text('layout = "nmua"\n[[devices]]\ncount = 0\n[[devices]]\ncuont = 1\n')
    with pytest.raises(ConfigError) as refusal:
        load_config(path, Example)
    assert str(refusal.value).splitlines() == [
        f"{path}: layout: expected one of 'numa', 'flat', got 'nmua'",
        f"{path}: devices[0].count: expected a whole number >= 1, got 0",
        f"{path}: devices[1].cuont: unknown key; did you mean 'count'?",
    ]


@pytest.mark.parametrize(
    ("content", "cause"), [(b"a = ", "not valid TOML"), (b"\n#\xe9", "line 2")]
)
def test_an_unreadable_file_says_where(tmp_path, content, cause):
    (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(ConfigError, match=cause):
        load_config(tmp_path / "a.toml", Example)


def test_durations():
    assert [parse_duration(each) for each in ("0s", "1h30m", 45, "250ms")] == [0, 5400, 45, 0.25]
    for bad in ("-1s", "soon", "", "nan", "5 weeks"):
        with pytest.raises(ValueError, match="expected a duration"):
            parse_duration(bad)
