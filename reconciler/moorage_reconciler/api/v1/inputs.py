"""Decoding a body or a query string, and naming every bad field when it fails."""

import itertools
from collections.abc import Mapping
from typing import Any

import msgspec

from moorage_common.validation import problems
from moorage_reconciler.model.errors import Invalid

_MOST_FIELDS_LISTED = 100


def decode_body(content: bytes, kind: Any) -> Any:
    content = content or b"{}"
    try:
        try:
            return msgspec.json.decode(content, type=kind)
        except msgspec.ValidationError as error:
            raise _invalid("body", msgspec.json.decode(content), kind, error) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Invalid(f"the body is not valid JSON: {error}") from None


def decode_query(values: Mapping[str, str], kind: Any) -> Any:
    try:
        return msgspec.convert(dict(values), kind, strict=False)
    except msgspec.ValidationError as error:
        raise _invalid("query", dict(values), kind, error) from None


def _invalid(part: str, document: object, kind: Any, error: Exception) -> Invalid:
    found = problems(document, kind, strict=part == "body")
    fields = list(itertools.islice(found, _MOST_FIELDS_LISTED))
    if not fields:
        return Invalid(f"the {part} is not valid: {error}")
    first = ": ".join(filter(None, (fields[0].field, fields[0].message)))
    more = f" (and {len(fields) - 1} more)" if len(fields) > 1 else ""
    return Invalid(f"the {part} is not valid: {first}{more}", fields=fields)
