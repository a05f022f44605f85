"""Records to JSON for the store, and back."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec

from moorage_reconciler.model.errors import Invalid
from moorage_reconciler.model.provider import Provider
from moorage_reconciler.model.table import Record

R = TypeVar("R")

STAMP = "provider_stamp"

_encode = msgspec.json.Encoder().encode
_decoder: Callable[[Any], msgspec.json.Decoder[Any]] = functools.cache(msgspec.json.Decoder)


class Stamp(Record, frozen=True, array_like=True):
    """All that a claim changes in a provider. It is stored apart, and overrides the provider."""

    provider: str
    generation: int
    updated_at: float


def encode_stamp(provider: Provider) -> str:
    return _encode(Stamp(provider.uuid, provider.generation, provider.updated_at)).decode()


def encode(record: object, most_bytes: int = sys.maxsize) -> str:
    """Its JSON, proven readable: one NaN or lone surrogate must not keep a ledger from opening."""
    try:
        body = _encode(record)
        _decoder(type(record)).decode(body)
    except (msgspec.MsgspecError, UnicodeError, OverflowError) as error:
        raise Invalid(f"this {type(record).__name__.lower()} cannot be stored: {error}") from error
    if len(body) > most_bytes:
        raise Invalid(
            f"this {type(record).__name__.lower()} has {len(body)} bytes, and the database's "
            f"max_allowed_packet leaves room for {most_bytes}"
        )
    return body.decode()


def decode(kind: type[R], bodies: Iterable[str]) -> Iterable[R]:
    return map(_decoder(kind).decode, bodies)
