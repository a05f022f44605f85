"""Content negotiation."""

import functools

JSON = "application/json"
HTML = "text/html"


@functools.lru_cache(maxsize=64)
def preferred(accept: bytes, *offers: str) -> str | None:
    """The offer that an Accept header likes best, the first among equals, or None."""
    qualities = _qualities(accept.decode("latin-1").lower())
    if not qualities or accept == b"*/*":
        return JSON

    def quality(offer: str) -> float:
        ranges = (offer, f"{offer.partition('/')[0]}/*", "*/*")
        return next((qualities[each] for each in ranges if each in qualities), 0.0)

    best = max(offers, key=quality)
    return best if quality(best) > 0 else None


def _qualities(accept: str) -> dict[str, float]:
    """A malformed header counts as none."""
    qualities: dict[str, float] = {}
    for entry in filter(str.strip, accept.split(",")):
        media_range, *parameters = (part.strip() for part in entry.split(";"))
        weight = next((each[2:] for each in parameters if each.startswith("q=")), "1")
        if "/" not in media_range:
            return {}
        try:
            qualities.setdefault(media_range, float(weight))
        except ValueError:
            return {}
    return qualities
