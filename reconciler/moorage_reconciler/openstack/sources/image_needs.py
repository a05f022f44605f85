"""What an image's properties ask of a host. A bootable volume has a copy of them."""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from moorage_common.validation import did_you_mean
from moorage_common.wire.first_boot import Firmware
from moorage_reconciler.model.catalogue import Image
from moorage_reconciler.model.names import TRAITS

_MOST_TRAITS = 128
_CUSTOM_TRAIT = re.compile("CUSTOM_[A-Z0-9_]{1,248}")
_ARCHITECTURES = {"amd64": "x86_64", "x86-64": "x86_64", "arm64": "aarch64", "i386": "i686"}


class Unusable(Exception):
    """The text completes "image 'x' …"."""


def with_needs(image: Image, properties: Mapping[str, object]) -> Image:
    given = {k.strip().lower(): str(v).strip().lower() for k, v in properties.items() if v}
    if given.get("hw_mem_encryption", "false") not in ("false", "no", "0", "off"):
        raise Unusable("asks for encrypted memory, which Moorage cannot give")
    required, forbidden = _traits(given)
    return replace(
        image,
        firmware=_firmware(given),
        tpm=bool(_one_of(given, "hw_tpm_version", "2.0")),
        min_ram_mb=_amount(given, "min_ram"),
        min_disk_gb=_amount(given, "min_disk"),
        traits=tuple(sorted(required | _architecture(given))),
        forbidden_traits=tuple(sorted(forbidden)),
    )


def _one_of(given: Mapping[str, str], key: str, *allowed: str) -> str | None:
    if (value := given.get(key)) and value not in allowed:
        raise Unusable(f"has {key}={value[:80]!r}, where Moorage takes {' or '.join(allowed)}")
    return value


def _amount(given: Mapping[str, str], key: str) -> int:
    if not re.fullmatch("[0-9]{1,10}", value := given.get(key, "0")):
        raise Unusable(f"has {key}={value[:80]!r}, which is not a number")
    return int(value)


def _firmware(given: Mapping[str, str]) -> Firmware | None:
    kind = _one_of(given, "hw_firmware_type", "bios", "uefi")
    if _one_of(given, "os_secure_boot", "required", "optional", "disabled") == "required":
        if kind == "bios":
            raise Unusable("requires Secure Boot, but has hw_firmware_type=bios")
        return "secure-boot"
    return None if kind is None else "bios" if kind == "bios" else "uefi"


def _traits(given: Mapping[str, str]) -> tuple[set[str], set[str]]:
    keys = [key for key in given if key.startswith("trait:")]
    if len(keys) > _MOST_TRAITS:
        raise Unusable(f"names more than {_MOST_TRAITS} traits")
    required, forbidden = set[str](), set[str]()
    for key in keys:
        name = key.removeprefix("trait:").strip().upper()
        if not (name in TRAITS.standard or _CUSTOM_TRAIT.fullmatch(name)):
            raise Unusable(f"names the unknown trait {name!r}{did_you_mean(name, TRAITS.standard)}")
        is_required = _one_of(given, key, "required", "forbidden") == "required"
        (required if is_required else forbidden).add(name)
    return required, forbidden


def _architecture(given: Mapping[str, str]) -> set[str]:
    name = given.get("hw_architecture") or given.get("architecture") or ""
    name = _ARCHITECTURES.get(name, name)
    trait = f"HW_ARCH_{'x86_64' if name == 'i686' else name}".upper()  # A 64-bit host runs it.
    if name and trait not in TRAITS.standard:
        raise Unusable(f"is for the unknown architecture {name[:80]!r}")
    return {trait} if name else set()
