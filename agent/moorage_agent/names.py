"""Names of traits and resource classes."""

import re

import os_resource_classes
import os_traits

from moorage_common.validation import did_you_mean

STANDARD_TRAITS: frozenset[str] = frozenset(os_traits.get_traits())
STANDARD_CLASSES: frozenset[str] = frozenset(os_resource_classes.STANDARDS)


def custom(*words: str) -> str:
    """`custom("physnet", "data-1")` is CUSTOM_PHYSNET_DATA_1, as Neutron spells it too."""
    return re.sub(r"[^0-9A-Za-z]+", "_", "_".join(("CUSTOM", *words))).upper()[:255]


def check_traits(key: str, traits: tuple[str, ...]) -> None:
    for trait in traits:
        _check(key, trait, "trait", STANDARD_TRAITS)


def check_class(key: str, name: str) -> None:
    _check(key, name, "resource class", STANDARD_CLASSES)


def _check(key: str, name: str, kind: str, standard: frozenset[str]) -> None:
    if name not in standard and not re.fullmatch(r"CUSTOM_[A-Z0-9_]{1,248}", name):
        raise ValueError(
            f"{key}: expected a standard {kind} or CUSTOM_ followed by A-Z, 0-9 and _, "
            f"got {name!r}{did_you_mean(name, standard)}"
        )
