"""What one host has for one shape, and what it lacks in traits and room."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from moorage_reconciler.model.provider import Provider
from moorage_reconciler.scheduling import reasons
from moorage_reconciler.scheduling.cells import Headroom
from moorage_reconciler.scheduling.fitting import CellChoice, Fitting
from moorage_reconciler.scheduling.reasons import Refusal, Stage
from moorage_reconciler.scheduling.shape import Amounts, Shape
from moorage_reconciler.scheduling.words import amounts_in_words, counted, either
from moorage_reconciler.search.rules import has_room, has_traits
from moorage_reconciler.usage.compute import DISK_GB

_NO_TRAITS = Refusal("missing_trait", "the providers with room do not have the right traits", 0.5)


def why_no_disk(store: Provider, shape: Shape) -> list[Refusal]:
    if not shape.disk_gb or has_room(store, DISK_GB, shape.disk_gb):
        return []
    told = reasons.not_free(DISK_GB, shape.disk_gb)
    return [replace(reasons.no_room(DISK_GB, shape.disk_gb, [store]), for_tenant=told)]


@dataclass(slots=True)
class Stock:
    """What one host has of the classes that a shape asks for."""

    shape: Shape
    fitting: Fitting
    headroom: Headroom
    providers: list[Provider]
    """Its own, the root first, and then those lent to it."""
    unusable: Collection[str]

    def choose(self) -> CellChoice | None:
        return None if self.short_of_disk() else self.fitting.best(self.headroom)

    def shortages(self) -> list[Refusal]:
        """Why there is no choice: at least one."""
        found = self._wrong_traits() + self._short_of_compute() + self.short_of_disk()
        return found + self._short_of(self.shape.extra_totals) or [self._misfit()]

    def short_of_disk(self) -> list[Refusal]:
        return [] if self.fitting.store else why_no_disk(self.providers[0], self.shape)

    def _holders(self, name: str) -> list[Provider]:
        cells, providers = self.fitting.cells, self.providers
        found = [providers[cells[n].place] for n in self.fitting.sources.get(name, ())]
        return [e for e in found if e.uuid not in self.unusable] if self.unusable else found

    def _nodes(self, amounts: Amounts) -> list[Provider]:
        return list({each.uuid: each for name in amounts for each in self._holders(name)}.values())

    def _wrong_traits(self) -> list[Refusal]:
        if not (wanted := self.shape.traits):
            return []
        usable = [each.traits for each in self.providers if each.uuid not in self.unusable]
        found = [
            reasons.missing_trait(e) for e in wanted.required if all(map(e.isdisjoint, usable))
        ]
        base = self.providers[0].traits | self.providers[self.fitting.store].traits
        return found + [reasons.forbidden_trait(name) for name in sorted(wanted.forbidden & base)]

    def _short_of(self, amounts: Mapping[str, int]) -> list[Refusal]:
        found, (left, largest) = [], self.headroom
        for name, amount in amounts.items():
            free = allowed = 0
            for cell in self.fitting.sources.get(name, ()):
                free += left[cell]
                allowed += min(left[cell], largest[cell])
            if allowed < amount:
                found.append(reasons.too_little(name, amount, free, allowed, self._holders(name)))
        return found

    def _short_of_compute(self) -> list[Refusal]:
        """In the page size that lacks the least."""
        choices = self.fitting.page_sizes or self.shape.compute[-1:]
        by_choice = list(map(self._short_of, choices))
        found, count = min(by_choice, key=len), self.shape.numa_nodes
        if not (found and count and self.fitting.page_sizes):
            return found
        # More in total would not be enough, so the nodes say how near a miss it is.
        gap = self._gap_on_nodes(choices[by_choice.index(found)], count)
        return [replace(each, gap=max(each.gap, gap)) for each in found]

    def _gap_on_nodes(self, amounts: Amounts, count: int) -> float:
        """How much of a share is missing on the last of the nodes that would be needed."""
        rooms, gaps = list(map(min, *self.headroom)), []
        for cells in self.fitting.held.values():
            if amounts.keys() <= cells.keys():
                gaps.append(1 - count * min([rooms[cells[k]] / n for k, n in amounts.items()]))
        return sorted(gaps)[count - 1] if count <= len(gaps) else 1.0

    def _misfit(self) -> Refusal:
        """Every total is there, and yet there is no way."""
        shape, amounts = self.shape, self.fitting.page_sizes[0]
        told = (
            f"has {', '.join(shape.extra_totals) or 'CPUs and memory'} free with the right traits"
        )
        if not (found := self._why_no_extras()) and (found := self._why_no_nodes(amounts)):
            told = f"gives {' and '.join(amounts)} in these amounts"
            told = f"has room for hw:numa_nodes={shape.numa_nodes}" if shape.numa_nodes else told
        if not found:
            found = _NO_TRAITS if shape.traits else reasons.COMPETING
            found = reasons.NOT_ISOLATED if shape.extras.isolate else found
        return replace(found, stage=Stage.LOCALITY, for_tenant=f"no suitable host {told}")

    def _why_no_extras(self) -> Refusal | None:
        for group in self.shape.extras.groups:
            for name, amount in group.resources.items():
                holders = self._holders(name)
                least = 1 if not group.suffix and name in self.shape.divisible else amount
                if not any(has_room(each, name, least) for each in holders):
                    return reasons.no_room(name, amount, holders)
            roomy = [each for each in holders if _holds(each, group.resources)]
            if group.suffix and not roomy:
                return reasons.no_room_together(group.resources, self._nodes(group.resources))
            if roomy and not any(has_traits(each, group.traits) for each in roomy):
                classes, traits = either(group.resources), roomy[0].traits
                if missing := group.traits.first_missing(traits):
                    text = f"no free {classes} with trait {either(missing)}"
                    return Refusal("missing_trait", text, 0.5)
                text = f"no free {classes} without trait {either(group.traits.forbidden & traits)}"
                return Refusal("forbidden_trait", text, 0.5)
        return None

    def _why_no_nodes(self, amounts: Amounts) -> Refusal | None:
        count, nodes = self.shape.numa_nodes or 1, self._nodes(amounts)
        share = {name: amount // count for name, amount in amounts.items()}
        roomy = sum(_holds(node, share) for node in nodes)
        if not share or roomy >= count:
            return None
        units = {name: [each.inventories[name] for each in self._holders(name)] for name in share}
        if not self.shape.numa_nodes and all(
            each.min_unit == each.step_size == 1 for held in units.values() for each in held
        ):
            return None  # It could be split.
        for name, amount in share.items():
            if not any(each.allows(amount) for each in units[name]):
                found = reasons.no_room(name, amount, nodes)
                if found.reason in ("min_unit", "max_unit", "step_size"):
                    return found
        if count == 1:
            return reasons.no_room_together(share, nodes)
        text = f"fewer than {count} NUMA nodes have {amounts_in_words(share)} free (hw:numa_nodes)"
        detail = f"{text}: {roomy} of its {counted(len(nodes), 'node')}"
        return Refusal("no_single_numa_node", text, 1 - roomy / count, detail)


def _holds(provider: Provider, amounts: Amounts) -> bool:
    return all(has_room(provider, name, amount) for name, amount in amounts.items())
