"""What a guest finds at its first boot: its firmware, a TPM, and cloud-init's seed."""

from typing import Annotated, Literal

from msgspec import Meta

from moorage_common.wire.base import UNQUOTED, Wire

MOST_KEYS = 100
LONGEST_KEY = 16 * 1024
LONGEST_USER_DATA = 256 * 1024
"""In bytes of UTF-8."""

Firmware = Literal["bios", "uefi", "secure-boot"]
"""Each is also the ability of a host that offers it, like those below."""
TPM = "tpm"
SEED = "seed"
VLAN_AND_MTU = "vlan-and-mtu"

PublicKey = Annotated[str, Meta(min_length=1, max_length=LONGEST_KEY), UNQUOTED]
"""People send the private one by mistake."""
Vlan = Annotated[int, Meta(ge=1, le=4094)]
Mtu = Annotated[int, Meta(ge=68, le=65535)]
IpText = Annotated[str, Meta(pattern=r"^[0-9a-f:.]+(/[0-9]{1,3})?$(?!\n)", max_length=49)]


class FixedRoute(Wire, frozen=True):
    to: IpText
    via: IpText


class FixedAddress(Wire, frozen=True, omit_defaults=True):
    address: IpText
    """With the length of its prefix."""
    gateway: IpText | None = None
    routes: tuple[FixedRoute, ...] = ()
    name_servers: tuple[IpText, ...] = ()


class Seed(Wire, frozen=True, omit_defaults=True):
    ssh_keys: tuple[PublicKey, ...] = ()
    user_data: str = ""

    def __repr__(self) -> str:
        """User data often holds passwords, so no log or traceback may show it."""
        return "Seed(...)"
