"""Every way in which a parsed document misses its type, in words, each with its path.

msgspec stops at the first problem and speaks of Python types. This runs only after it has failed.
"""

import difflib
import re
from collections.abc import Iterable, Iterator
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Struct, structs

from moorage_common.wire.base import FieldProblem

_WORDS = {
    "int": "a whole number",
    "float": "a number",
    "str": "a string",
    "bool": "true or false",
    "array": "a list",
    "object": "a table of keys and values",
}
_PATTERN_WORDS = {
    r"^[^\x00-\x1f\x7f]+": "printable text",
    r"^[^\x00-\x1f\x7f/]+": "printable text with no slash",
    r"^[^\x00]*": "text with no NUL",
    "^[0-9a-f]{8}(": "a UUID in lower case",
    "^[0-9a-f]{64}": "64 hex digits in lower case",
    "^[0-9a-fA-F]{64}": "64 hex digits",
    "^[A-Z0-9_]+": "upper-case letters, digits and _",
    "^([A-Z0-9_]+": "upper-case letters, digits and _",
    "^(https?://": "an http://, https:// or file:/// URL",
    "^https?://": "an http:// or https:// URL",
    "^[0-9]{1,20}_": "the `next` of an earlier page",
}
"""By how the pattern begins."""


def closest(word: str, known: Iterable[str]) -> str | None:
    spellings = {each.lower(): each for each in known}
    close = difflib.get_close_matches(word.lower(), spellings, n=1)
    return spellings[close[0]] if close else None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A suffix for an error message, empty when nothing is close."""
    meant = closest(word, known)
    return f"; did you mean {meant!r}?" if meant else ""


def problems(value: Any, kind: Any, path: str = "", strict: bool = True) -> Iterator[FieldProblem]:
    try:
        msgspec.convert(value, kind, strict=strict, str_keys=True)
    except msgspec.ValidationError as error:
        inner = list(_problems_inside(value, _bare(kind), path, strict))
        yield from inner or [FieldProblem(path, _in_words(str(error), value, _bare(kind)))]


def _bare(kind: Any) -> Any:
    """The type without its constraints and without `| None`."""
    if hasattr(kind, "__metadata__"):
        return _bare(kind.__origin__)
    real = [each for each in get_args(kind) if each not in (type(None), msgspec.UnsetType)]
    if get_origin(kind) in (Union, UnionType) and len(real) == 1:
        return _bare(real[0])
    return kind


def _problems_inside(value: Any, kind: Any, path: str, strict: bool) -> Iterator[FieldProblem]:
    origin, arguments = get_origin(kind), get_args(kind)
    if isinstance(value, dict) and isinstance(kind, type) and issubclass(kind, Struct):
        yield from _struct_problems(value, kind, path, strict)
    elif isinstance(value, dict) and origin is dict:
        for key, item in value.items():
            for problem in problems(key, arguments[0], _join(path, key), strict=False):
                yield FieldProblem(problem.field, f"not a valid key: {problem.message}")
            yield from problems(item, arguments[1], _join(path, key), strict)
    elif isinstance(value, list) and (origin in (list, frozenset) or arguments[1:] == (...,)):
        for position, item in enumerate(value):
            yield from problems(item, arguments[0], f"{path}[{position}]", strict)


def _struct_problems(
    value: dict[str, Any], kind: type[Struct], path: str, strict: bool
) -> Iterator[FieldProblem]:
    fields = {field.encode_name: field for field in structs.fields(kind)}
    hints = get_type_hints(kind, include_extras=True)
    for key, item in value.items():
        if key in fields:
            yield from problems(item, hints[fields[key].name], _join(path, key), strict)
        elif kind.__struct_config__.forbid_unknown_fields:
            hint = did_you_mean(key, fields) or f"; expected one of {', '.join(fields)}"
            yield FieldProblem(_join(path, key), f"unknown key{hint}")
    for key, field in fields.items():
        if field.required and key not in value:
            yield FieldProblem(_join(path, key), "required, but missing")


def _join(path: str, key: str) -> str:
    shown = key if key.isprintable() else ascii(key)
    return f"{path}.{shown}" if path else shown


def _in_words(message: str, value: object, kind: Any) -> str:
    shown = ascii(value)[:80]
    if message.startswith("Invalid enum value") and get_args(kind):
        return f"expected one of {', '.join(map(repr, get_args(kind)))}, got {shown}"
    if not message.startswith("Expected"):
        return message
    for beginning, words in _PATTERN_WORDS.items():
        if f"matching regex {repr(beginning)[:-1]}" in message:
            return f"expected {words}, got {shown}"
    expected = re.sub(
        r"`([\w |]+)`",
        lambda match: " or ".join(_WORDS.get(n, n) for n in match[1].split(" | ") if n != "null"),
        message.removeprefix("Expected ").partition(", got `")[0],
    )
    return f"expected {expected}, got {shown}"
