"""How long requests take. This is on every request's path, so it only counts."""

from bisect import bisect_left
from dataclasses import dataclass, field

BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)


@dataclass(slots=True)
class Latency:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS) + 1))
    seconds: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.seconds += seconds


def route_group(path: str) -> str:
    """One of a few fixed words, so that no caller can invent a label."""
    if "/allocations" in path:
        return "allocations"
    if path.startswith("/v1/"):
        return "sync" if path.startswith("/v1/sync") else "v1"
    return "candidates" if path.endswith("/allocation_candidates") else "placement"
