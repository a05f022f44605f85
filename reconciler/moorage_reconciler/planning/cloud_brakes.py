"""What holds back a repair in a cloud: a domain that a witness sees, and time."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from moorage_common.durations import format_duration
from moorage_common.wire.cloud import Witness
from moorage_reconciler.model.cloud import NovaView, Sighting, short_name
from moorage_reconciler.planning.cloud_case import Case
from moorage_reconciler.planning.cloud_map import CloudMap
from moorage_reconciler.planning.findings import Finding, usage_shifts


class Testimony:
    """What the agents on Nova's hypervisors see. Host names match without their domain."""

    def __init__(self, witnesses: Sequence[Witness]) -> None:
        self._by_host = {short_name(witness.name): witness for witness in witnesses}
        self._by_domain: dict[str, list[Witness]] = {}
        for witness in witnesses:
            for uuid in witness.domains:
                self._by_domain.setdefault(uuid, []).append(witness)

    def restrain(self, finding: Finding, case: Case) -> Finding:
        if not takes_away(finding):
            return finding
        if strays := self._strays(case):
            return finding.kept(f"libvirt on {strays[0].name} has the server's domain")
        if finding.action == "release":
            for host in finding.hosts.values():
                witness = self._by_host.get(short_name(host))
                if witness and witness.trouble:
                    kept = finding.kept(f"the agent on {witness.name} {witness.trouble}")
                    return replace(kept, standing="incomplete")
        return finding

    def findings(self, nova: NovaView, cloud: CloudMap) -> Iterator[Finding]:
        nodes = {short_name(node): node for node in nova.nodes}
        for uuid in self._by_domain:
            case = Case(uuid, nova.servers.get(uuid), nova.migrations.get(uuid, ()), {})
            server = case.server
            busy = not case.is_gone and server and (server.task or server.status == "BUILD")
            if busy or any(not each.is_over for each in case.migrations):
                continue
            for witness in self._strays(case):
                if (node := nodes.get(short_name(witness.name))) is None:
                    continue  # A hypervisor of another cloud.
                hosts = {cloud.root_of_node(node) or node: node}
                seen = f"libvirt on {witness.name} has this domain"
                if case.is_gone or server is None:
                    why = f"{seen}, but Nova has no such server"
                    yield Finding("forgotten_domain", why, uuid, hosts=hosts)
                else:
                    why = f"{seen}, but Nova has the server on {server.node or 'no host'}"
                    yield Finding("stray_domain", why, uuid, hosts=hosts, guest=server.name)

    def _strays(self, case: Case) -> list[Witness]:
        """The witnesses that have the domain where Nova does not."""
        seen_by = self._by_domain.get(case.uuid, [])
        node = None if case.is_gone or case.server is None else case.server.node
        if node is None:
            return seen_by
        # An evacuation leaves a domain behind: shut off, or last seen before its host died.
        return [
            witness
            for witness in seen_by
            if short_name(witness.name) != short_name(node)
            and witness.domains[case.uuid]
            and not witness.trouble
        ]


def takes_away(finding: Finding) -> bool:
    """Whether any consumer would hold less of anything, anywhere."""
    return any(
        amount > edit.after.by_provider().get(provider, {}).get(name, 0) if edit.after else True
        for edit in finding.plan.consumers
        if edit.before
        for provider, held in edit.before.by_provider().items()
        for name, amount in held.items()
    )


def sighted(finding: Finding, earlier: Mapping[str, Sighting], now: float) -> Sighting:
    """The earlier sighting of this very repair, or else a first one."""
    claims = [
        (edit.uuid, side and (side.generation, side.project, sorted(side.allocations)))
        for edit in finding.plan.consumers
        for side in (edit.before, edit.after)
    ]
    digest = hashlib.blake2b(repr(claims).encode(), digest_size=12).hexdigest()
    consumer = finding.plan.consumers[0].uuid
    before = earlier.get(consumer)
    return before if before and before.repair == digest else Sighting(consumer, digest, now)


def why_wait(
    finding: Finding, case: Case, earlier: Mapping[str, Sighting], now: float, grace: float
) -> str | None:
    if not takes_away(finding):
        return None
    sighting = sighted(finding, earlier, now)
    if finding.action != "release":
        # Nova vouches for the server here, so its having been left alone is as good as a sighting.
        waited = now - min(sighting.first_seen, case.changed_at)
        left = grace - max(waited, 0.0)
        return (
            f"Nova worked on it lately; {format_duration(left)} of grace left" if left > 0 else None
        )
    if sighting is not earlier.get(sighting.consumer):
        later = f" in {format_duration(grace)} or more" if grace else ""
        return f"this is its first sighting; a run{later} will release it"
    left = grace - max(now - sighting.first_seen, 0.0)
    return f"it has {format_duration(left)} of its grace period left" if left > 0 else None


def host_findings(cloud: CloudMap, findings: Sequence[Finding]) -> Iterator[Finding]:
    """What is wrong with the providers themselves, once these repairs have been made."""
    for node, (novas, placements) in cloud.clashes.items():
        why = (
            f"Nova's hypervisor {node} has the ID {novas}, but the provider of that name is "
            f"{placements}; nothing on it is repaired"
        )
        yield Finding("name_clash", why, hosts={placements: node})
    shifts: Counter[tuple[str, str]] = Counter()
    for finding in findings:
        for key, amount in usage_shifts(finding.plan) if finding.outcome == "done" else ():
            shifts[key] += amount
    for provider in cloud.providers.values():
        if provider.root not in cloud.hypervisors and not cloud.shares(provider.uuid):
            continue
        for name, inventory in provider.inventories.items():
            if (excess := shifts[provider.uuid, name] - provider.free(name)) > 0:
                used = inventory.capacity + excess
                why = f"{provider.name} has {used} {name} in use, of {inventory.capacity}"
                yield Finding(
                    "over_capacity", why, hosts={provider.root: cloud.name(provider.root)}
                )
