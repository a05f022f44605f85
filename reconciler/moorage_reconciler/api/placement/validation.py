"""Checking documents against JSON schemas, quickly.

A schema is compiled to plain predicates, which alone decide what is valid. Clients and test suites
know Placement's errors in the words of `jsonschema`, so that is imported to word a failure.
"""

import re
import uuid
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

Document = dict[str, Any]
Predicate = Callable[[Any], object]

_CANONICAL_UUID = re.compile("[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# jsonschema gathers and prints every error, which for a large document stalls the server.
_MOST_VALUES_TO_WORD = 300
_MOST_BYTES_TO_WORD = 32 << 10


def canonical_uuid(text: str) -> str | None:
    """Lower case with dashes, from any spelling that OpenStack takes, or None."""
    if _CANONICAL_UUID.fullmatch(text):
        return text
    try:
        parsed = uuid.UUID(text)
    except ValueError:
        return None
    digits = text.replace("urn:", "").replace("uuid:", "").strip("{}").replace("-", "")
    return str(parsed) if parsed.hex == digits.lower() else None


def is_dashed_uuid(text: str) -> bool:
    """Query strings are held to this stricter spelling."""
    return canonical_uuid(text) is not None and all(text[at] == "-" for at in (8, 13, 18, 23))


def _is_integer(value: Any) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())


_TYPES: dict[str, Predicate] = {
    "object": lambda value: type(value) is dict,
    "array": lambda value: type(value) is list,
    "string": lambda value: type(value) is str,
    "integer": _is_integer,
    "number": lambda value: type(value) in (int, float),
    "null": lambda value: value is None,
}

# Each keyword with the type that it speaks of. It says nothing about a value of another.
_BOUNDS: dict[str, tuple[str, Callable[[Any], Predicate]]] = {
    "minimum": ("number", lambda least: lambda value: value >= least),
    "maximum": ("number", lambda most: lambda value: value <= most),
    "minLength": ("string", lambda least: lambda value: len(value) >= least),
    "maxLength": ("string", lambda most: lambda value: len(value) <= most),
    "pattern": ("string", lambda pattern: re.compile(pattern).search),
    "enum": ("string", lambda names: frozenset(names).__contains__),
    "minItems": ("array", lambda least: lambda value: len(value) >= least),
    "minProperties": ("object", lambda least: lambda value: len(value) >= least),
    "required": ("object", lambda names: frozenset(names).issubset),
}
_STRUCTURE = {"type", "anyOf", "format", "items", "uniqueItems"}
_STRUCTURE |= {"properties", "patternProperties", "additionalProperties"}


def _bound(keyword: str, source: Document) -> Predicate:
    kind, build = _BOUNDS[keyword]
    holds, applies = build(source[keyword]), _TYPES[kind]
    if isinstance(source["type"], str):  # Only a value that has passed `type` gets here.
        return holds
    return lambda value: not applies(value) or holds(value)


class Schema:
    """The part of JSON Schema that Placement uses. Any other keyword is a KeyError."""

    def __init__(self, source: Document, is_uuid: Callable[[str], object] = canonical_uuid) -> None:
        self.source = source
        self._is_uuid = is_uuid
        self._named = {k: Schema(v, is_uuid) for k, v in source.get("properties", {}).items()}
        self._patterned = [
            (re.compile(pattern).search, Schema(each, is_uuid))
            for pattern, each in source.get("patternProperties", {}).items()
        ]
        self._items = Schema(source["items"], is_uuid) if "items" in source else None
        self._closed = source.get("additionalProperties") is False
        self._checks = dict(self._compile())
        self._predicates = tuple(self._checks.values())

    def accepts(self, value: Any) -> bool:
        for holds in self._predicates:  # noqa: SIM110  (a generator would double the cost)
            if not holds(value):
                return False
        return True

    def complaint(self, value: Any) -> str:
        """Why the value is not accepted."""
        if _is_large(value):
            return self._locate(value, "instance")
        import jsonschema

        formats = jsonschema.FormatChecker(())
        formats.checks("uuid")(lambda each: isinstance(each, str) and bool(self._is_uuid(each)))
        validator = jsonschema.Draft202012Validator(self.source, format_checker=formats)
        return str(jsonschema.exceptions.best_match(validator.iter_errors(value)))

    def _compile(self) -> Iterable[tuple[str, Predicate]]:
        source = self.source
        if "anyOf" in source:
            options = [Schema(each, self._is_uuid) for each in source["anyOf"]]
            yield "anyOf", lambda value: any(each.accepts(value) for each in options)
        elif isinstance(source["type"], list):
            kinds = [_TYPES[name] for name in source["type"]]
            yield "type", lambda value: any(is_kind(value) for is_kind in kinds)
        else:
            yield "type", _TYPES[source["type"]]
        yield from ((each, _bound(each, source)) for each in source if each not in _STRUCTURE)
        if "format" in source:
            yield "format", {"uuid": self._is_uuid}[source["format"]]
        if source.get("type") == "object":
            yield "additionalProperties", self._accepts_members
        if (items := self._items) is not None:
            yield "items", lambda value: all(map(items.accepts, value))
        if source.get("uniqueItems"):
            yield "uniqueItems", lambda value: len(set(value)) == len(value)

    def _accepts_members(self, value: Document) -> bool:
        named = self._named
        for key, member in value.items():
            schema = named.get(key) or self._matching(key)
            if self._closed if schema is None else not schema.accepts(member):
                return False
        return True

    def _matching(self, key: str) -> "Schema | None":
        for matches, schema in self._patterned:
            if matches(key):
                return schema
        return None

    def _locate(self, value: Any, path: str) -> str:
        keyword = next(keyword for keyword, holds in self._checks.items() if not holds(value))
        if keyword == "items" and self._items is not None:
            index = next(at for at, each in enumerate(value) if not self._items.accepts(each))
            return self._items._locate(value[index], f"{path}[{index}]")
        if keyword == "additionalProperties":
            for key, member in value.items():
                schema = self._named.get(key) or self._matching(key)
                if schema is None and self._closed:
                    return f"Additional properties are not allowed ({key!r} in {path})"
                if schema is not None and not schema.accepts(member):
                    return schema._locate(member, f"{path}[{key!r}]")
        return f"Failed validating {keyword!r}: {self.source[keyword]!r} on {path}"


def _is_large(value: Any) -> bool:
    text = msgspec.json.encode(value)
    return len(text) > _MOST_BYTES_TO_WORD or text.count(b",") >= _MOST_VALUES_TO_WORD
