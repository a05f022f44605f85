"""Lengths of time, as people write and read them."""

import functools
import re

_UNITS = {"d": 86400.0, "h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_NUMBER = r"\d{1,9}(?:\.\d+)?"
_PART = rf"({_NUMBER}) ?(ms|[dhms]) ?"

Duration = str | float
"""In a configuration file: `"10m"`, or a number of seconds."""


@functools.lru_cache(maxsize=256, typed=True)
def parse_duration(value: Duration) -> float:
    """Seconds in `90`, `"90s"` or `"1h30m"`."""
    text = str(value).strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if not re.fullmatch(f"(?:{_PART})+", text):
        raise ValueError(f"expected a duration such as 30s, 10m or 2h, got {value!r}")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))


def format_duration(seconds: float) -> str:
    """Rounded down to the largest unit that it fills twice: `90s`, `5m`, `3d`."""
    for unit in "dhm":
        if seconds >= 2 * _UNITS[unit]:
            return f"{int(seconds // _UNITS[unit])}{unit}"
    return f"{max(0, int(seconds))}s"
