"""What a typed text can be a part of, spelt as Moorage keeps each of those."""

import contextlib
import ipaddress
import re
from typing import NamedTuple

from moorage_common.pci import parse_address, undecorated
from moorage_common.typed import as_uuid, loose

_FEWEST_UUID_DIGITS = 4
_FEWEST_BARE_MAC_DIGITS = 6
_WHOLE_IP = re.compile(
    r"(?:(?P<v4>\d{1,3}(?:\.\d{1,3}){3})(?::\d+)?|\[?(?P<v6>[0-9a-f:.]+)(?:%\w+)?(?:\](?::\d+)?)?)"
    r"(?:/\d+)?",
    re.ASCII,
)


class Needles(NamedTuple):
    """Each is empty if the text cannot be a part of such a thing."""

    words: tuple[str, ...]
    """A name has to hold them all."""
    uuid: str
    ip: str
    mac: str
    pci: str


def needles_of(typed: str) -> Needles:
    """A `*` stands for any text, as it does between any two words."""
    words = tuple(loose(typed).replace("*", " ").split() or ["*"])
    text = " ".join(words)
    return Needles(words, _uuid(text), _ip(text), _mac(text), _pci(text))


def _uuid(text: str) -> str:
    if text.startswith("mdev_"):  # As libvirt names it: the UUID, then perhaps its parent.
        text = text[5:41].replace("_", "-")
    part = as_uuid(text) or text.removeprefix("urn:uuid:").strip("{}")
    enough = len(part.replace("-", "")) >= _FEWEST_UUID_DIGITS
    return part if enough and re.fullmatch("[0-9a-f-]+", part) else ""


def _ip(text: str) -> str:
    """A whole address may come with a port, a prefix length, a zone or leading zeros."""
    if whole := _WHOLE_IP.fullmatch(text):
        if whole["v4"]:
            return ".".join(str(int(each)) for each in whole["v4"].split("."))
        with contextlib.suppress(ValueError):
            address = ipaddress.IPv6Address(whole["v6"])
            return str(address.ipv4_mapped or address)
    return text if re.fullmatch("[0-9a-f:.]+", text) and re.search("[:.]", text) else ""


def _mac(text: str) -> str:
    if re.fullmatch("[0-9a-f]{1,2}([-:. ][0-9a-f]{1,2}){5}", text):  # BSD's arp drops zeros.
        return ":".join(each.zfill(2) for each in re.split("[-:. ]", text))
    in_pairs = re.fullmatch("[-:]?[0-9a-f]{2}([-:. ][0-9a-f]{2})+([-:. ][0-9a-f]?)?", text)
    as_a_switch = re.fullmatch("([0-9a-f]{4}[-.]){1,2}[0-9a-f]{0,4}|[0-9a-f]{6}-[0-9a-f]*", text)
    bare = re.fullmatch(f"[0-9a-f]{{{_FEWEST_BARE_MAC_DIGITS},12}}", text)
    is_ip = re.fullmatch(r"[0-9]{1,3}(\.[0-9]{0,3}){1,3}", text)
    if is_ip or not (in_pairs or as_a_switch or bare):
        return ""
    return ":".join(re.findall("..?", re.sub("[-:. ]", "", text)))


def _pci(text: str) -> str:
    with contextlib.suppress(ValueError):
        return parse_address(text)
    part = undecorated(text).replace("_", ":")
    return part if re.fullmatch(r"[0-9a-f]*(:[0-9a-f]*){1,2}\.?", part) and part != ":" else ""
