"""Decoding a body or a query string, and naming every bad field when it fails."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, get_args, get_origin

import msgspec

from moorage_common.typed import name_meant
from moorage_common.validation import problems
from moorage_common.wire.base import FieldProblem
from moorage_reconciler.model.errors import Invalid, TooLarge
from moorage_reconciler.model.fleet import Steps

LARGEST_BODY = 1 << 20

BodyCheck = Callable[[Mapping[str, object]], None]
"""Raises Invalid for what types cannot say. It sees the fields even if their types are off."""

_MOST_FIELDS_LISTED = 100
_LONGEST_CAUSE = 300
_BYTES_PER_PIECE = 32
_SHORTEST_ITEM = 8
_SMALL = 32 << 10
_UNREADABLE = msgspec.DecodeError, UnicodeError, RecursionError

_decoder: Callable[[Any], msgspec.json.Decoder[Any]] = functools.cache(msgspec.json.Decoder)


def decode_body(
    content: bytes, kind: Any, check: BodyCheck | None = None, max_body: int = LARGEST_BODY
) -> Any:
    content = content or b"{}"
    try:
        body = _decode(content, kind, max_body, check=check)
        if check:
            check(msgspec.json.decode(content))
    except _UNREADABLE as error:
        raise _not_json(error) from None
    return body


def decode_in_steps(content: bytes, kind: Any) -> Steps[Any]:
    """For a struct of lists. Each item is held to the limits of an ordinary body."""
    # Millions of tiny items are slow even to tell apart, and are refused sooner as a whole.
    if len(content) <= _SMALL or content.count(b",") * _SHORTEST_ITEM > len(content):
        return decode_body(content, kind)
    try:
        try:
            lists = msgspec.structs.asdict(msgspec.json.decode(content, type=_outline(kind)))
        except msgspec.ValidationError as error:
            raise _first_problem(error) from None
        fields: dict[str, tuple[Any, ...]] = {}
        for field in msgspec.structs.fields(kind):
            item, items, name = get_args(field.type)[0], [], field.encode_name
            for position, raw in enumerate(lists.get(name, ())):
                if len(raw) > LARGEST_BODY:
                    raise TooLarge(f"{name}[{position}] is over the limit of {LARGEST_BODY} bytes")
                items.append(_decode(bytes(raw), item, LARGEST_BODY, f"{name}[{position}]"))
                yield
            fields[field.name] = tuple(items)
    except _UNREADABLE as error:
        raise _not_json(error) from None
    return kind(**fields)


def _first_problem(error: msgspec.ValidationError) -> Invalid:
    cause, found, place = str(error).rpartition(" - at `$")
    path = place.strip(".`")[:_LONGEST_CAUSE] if found else ""
    return _invalid("body", error, [FieldProblem(path, (cause or place)[:_LONGEST_CAUSE])])


@functools.cache
def _outline(kind: Any) -> Any:
    names = [each.encode_name for each in msgspec.structs.fields(kind)]
    fields: list[Any] = [(name, list[msgspec.Raw], []) for name in names]
    return msgspec.defstruct(kind.__name__, fields, forbid_unknown_fields=True)


def _not_json(error: Exception) -> Invalid:
    return Invalid(f"the body is not valid JSON: {error}")


def _decode(
    content: bytes, kind: Any, max_body: int, path: str = "", check: BodyCheck | None = None
) -> Any:
    # Numbers cost next to nothing. The rest are each checked, before the length of their list is.
    if len(content) > (most := max_body // _BYTES_PER_PIECE):
        pieces = content.count(b'"') // 2 + content.count(b"[") + content.count(b"{")
        if pieces > most:
            problem = f"has {pieces} strings, lists and objects, and the limit is {most}"
            raise Invalid(f"{path or 'the body'} {problem}", fields=[FieldProblem(path, problem)])
    try:
        return _decoder(kind).decode(content)
    except msgspec.ValidationError as error:
        if len(content) > LARGEST_BODY:  # Looking for the other problems would take too long.
            raise _first_problem(error) from None
        document = msgspec.json.decode(content)
        fields = _listed(problems(document, kind, path, strict=True))
        raise _invalid("body", error, [*fields, *_also(check, document)]) from None


def _also(check: BodyCheck | None, document: object) -> Sequence[FieldProblem]:
    try:
        if check and isinstance(document, dict):
            check(document)
    except Invalid as refusal:
        return refusal.body.fields
    return ()


def decode_query(values: Mapping[str, str], kind: Any) -> Any:
    typed = dict(values)
    for key, choices in _choices(kind).items():
        if key in typed:
            typed[key] = name_meant(typed[key], choices) or typed[key]
    try:
        return msgspec.convert(typed, kind, strict=False)
    except msgspec.ValidationError as error:
        raise _invalid("query", error, _listed(problems(typed, kind, "", strict=False))) from None


@functools.cache
def _choices(kind: Any) -> dict[str, tuple[str, ...]]:
    """The parameters that take one of a few words."""
    return {
        field.encode_name: get_args(each)
        for field in msgspec.structs.fields(kind)
        for each in (field.type, *get_args(field.type))
        if get_origin(each) is Literal
    }


def _listed(found: Iterable[FieldProblem]) -> list[FieldProblem]:
    return list(itertools.islice(found, _MOST_FIELDS_LISTED))


def _invalid(part: str, error: Exception, fields: Sequence[FieldProblem]) -> Invalid:
    if not fields:
        return Invalid(f"the {part} is not valid: {str(error)[:_LONGEST_CAUSE]}")
    first = ": ".join(filter(None, (fields[0].field, fields[0].message)))
    rest = f" (and {len(fields) - 1} more)" if len(fields) > 1 else ""
    return Invalid(f"the {part} is not valid: {first}{rest}", fields=fields)
