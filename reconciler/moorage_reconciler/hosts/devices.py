"""Which device of a host an operator means, and whether it can be given back."""

from msgspec.structs import replace

from moorage_common.exclusive import offer_by_function
from moorage_common.pci import parse_address
from moorage_common.typed import as_id, as_uuid
from moorage_common.validation import did_you_mean
from moorage_common.wire.tree import WantedProvider, provider_name
from moorage_reconciler.ledger.withholding import guest_named, wipe
from moorage_reconciler.model.errors import Conflict, NotFound
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.host import Host
from moorage_reconciler.usage.withholding import cards_of, parts_of


def given_back(fleet: FleetView, host: Host, device: str, wiped: bool) -> Host:
    if device in host.unwiped:
        if not wiped:
            guest = guest_named(fleet, host.unwiped[device])
            raise Conflict(
                f"{device} is for one use, and {guest} has held it; wipe it, then "
                "say so with --wiped",
                code="NOT_WIPED",
            )
        host = wipe(fleet, host, device)
    elif device not in host.withheld:
        for card in cards_of(host).values():
            if device in parts_of(card) and (why := _why_it_stays(host, card, device)):
                raise Conflict(why, code="STILL_WITHHELD")
    left = {each: reason for each, reason in host.withheld.items() if each != device}
    return replace(host, withheld=left)


def find_device(host: Host, typed: str) -> str:
    """The PCI address or mdev UUID that is meant. A provider stands for its whole card."""
    cards, device = cards_of(host), _spelt_as_stored(typed)
    if device in host.withheld or device in host.unwiped:  # Its hardware may have gone.
        return device
    for provider, card in cards.items():
        if device in (provider, card.key.lower(), provider_name(host.name, card.key).lower()):
            return card.address or ""
    for card in sorted(cards.values(), key=lambda each: each.address != device):
        if device in parts_of(card):
            # A function that only goes with another, as a GPU's audio does, stands for that one.
            return offer_by_function(card).get(device, device)
    known = [*(part for card in cards.values() for part in parts_of(card)), *host.withheld]
    known += [provider_name(host.name, card.key) for card in cards.values()]
    raise NotFound(
        f"{host.name} offers no device {typed.strip()!r}{did_you_mean(device, known)}",
        code="NO_SUCH_DEVICE",
    )


def _spelt_as_stored(typed: str) -> str:
    text = typed.strip().lower()
    if text.startswith("mdev_"):  # As libvirt names it: the UUID, then perhaps its parent.
        return as_uuid(text[5:41].replace("_", "-")) or text
    try:
        return parse_address(text)
    except ValueError:
        return as_id(text)


def _why_it_stays(host: Host, card: WantedProvider, device: str) -> str | None:
    if card.address in host.withheld or card.address in host.unwiped:
        return f"{device} is withheld with its whole card; give back {card.address}"
    if device == card.address and (parts := sorted(parts_of(card).intersection(host.withheld))):
        return f"only parts of {device} are withheld; give back each of {', '.join(parts)}"
    return None
