"""Reading one claim as clients usually spell it, at a third of the cost of a schema.

It accepts only what `schemas.claim` does. All else is left to that, which words the errors.
"""

from typing import Annotated

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from moorage_reconciler.api.placement import versions
from moorage_reconciler.model.consumer import UUID_PATTERN, Allocation

_LONGEST_BYTES = 4096

_Uuid = Annotated[str, Meta(pattern=rf"^{UUID_PATTERN}\Z")]
_Name = Annotated[str, Meta(pattern=r"^[A-Z0-9_]{1,255}\Z")]
_Owner = Annotated[str, Meta(min_length=1, max_length=255)]
_SOME = Meta(min_length=1)
_Mappings = Annotated[dict[str, Annotated[list[_Uuid], _SOME]], _SOME]


class _Held(Struct, forbid_unknown_fields=True, gc=False):
    resources: Annotated[dict[_Name, Annotated[int, Meta(ge=1)]], _SOME]
    generation: int = 0


class UsualClaim(Struct, forbid_unknown_fields=True, gc=False):
    allocations: dict[_Uuid, _Held]
    project_id: _Owner
    user_id: _Owner
    consumer_generation: int | None
    consumer_type: _Name | UnsetType = UNSET
    mappings: _Mappings | UnsetType = UNSET

    def rows(self) -> tuple[Allocation, ...]:
        return tuple(
            [
                Allocation(provider, name, amount)
                for provider, held in self.allocations.items()
                for name, amount in held.resources.items()
            ]
        )


_decode = msgspec.json.Decoder(UsualClaim).decode


def read(body: bytes, version: int) -> UsualClaim | None:
    if version < versions.CONSUMER_GENERATIONS or len(body) > _LONGEST_BYTES:
        return None
    try:
        claim = _decode(body)
    except (msgspec.DecodeError, ValueError):
        return None
    if (claim.consumer_type is UNSET) == (version >= versions.CONSUMER_TYPES):
        return None
    return claim if claim.mappings is UNSET or version >= versions.MAPPINGS else None
