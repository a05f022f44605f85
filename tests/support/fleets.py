"""A reconciler in this process with simulated agents, read and changed by provider name."""

import contextlib

from msgspec.structs import replace

from moorage_reconciler.ledger.claims import release, write_claims
from moorage_reconciler.ledger.plans import save_provider
from moorage_reconciler.model.consumer import CONSUMERS, Consumer, rows_of
from moorage_reconciler.model.host import HOSTS_BY_NAME
from moorage_reconciler.model.journal import JOURNAL
from moorage_reconciler.model.provider import PROVIDERS, PROVIDERS_BY_NAME
from tests.support.agents import SimAgent
from tests.support.ledgers import reconciler, uuid_of


class Site:
    def __init__(self, parts, http):
        self.parts, self.http, self.ledger = parts, http, parts.ledger
        self.fleet = parts.ledger.fleet

    async def join(self, name, tree=None, **options):
        agent = SimAgent(name, tree, **options)
        assert (await agent.sync(self.http)).applied
        return agent

    async def report(self, agent, tree=None, **incomplete):
        agent.tree = tree or agent.tree
        agent.incomplete = {source: (why,) for source, why in incomplete.items()}
        answer = await agent.sync(self.http)
        assert answer.applied
        return answer

    def host(self, name):
        return self.fleet.find_one(HOSTS_BY_NAME, name)

    def provider(self, name):
        return self.fleet.find_one(PROVIDERS_BY_NAME, name)

    def providers(self):
        return {each.name: each for each in self.fleet.all(PROVIDERS)}

    def held(self, name):
        consumer = self.fleet.get(CONSUMERS, uuid_of(name))
        amounts = consumer.by_provider() if consumer else {}
        return {self.fleet.get(PROVIDERS, uuid).name: each for uuid, each in amounts.items()}

    async def claim(self, name, held, observed=False):
        rows = rows_of({self.provider(each).uuid: amounts for each, amounts in held.items()})
        claim = Consumer(uuid_of(name), "project", "user", rows, "INSTANCE")
        await self.ledger.write(lambda draft: write_claims(draft, [claim], observed=observed))

    async def release(self, name):
        await self.ledger.write(lambda draft: release(draft, uuid_of(name)))

    async def save(self, provider):
        await self.ledger.write(lambda draft: save_provider(draft, provider))

    async def edit(self, name, resource_class, **fields):
        provider = self.provider(name)
        edited = {resource_class: replace(provider.inventories[resource_class], **fields)}
        await self.save(replace(provider, inventories=provider.inventories | edited))

    async def journal(self):
        return [entry for _, entry in reversed(await self.ledger.read_log(JOURNAL))]


@contextlib.asynccontextmanager
async def open_site(**options):
    async with reconciler(**options) as (parts, http):
        yield Site(parts, http)
