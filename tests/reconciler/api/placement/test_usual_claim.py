"""The quick reading of a claim, held to the schema's."""

import random
from collections import Counter

import pytest

from moorage_reconciler.api.placement import usual_claim
from moorage_reconciler.model.consumer import CONSUMERS
from moorage_reconciler.model.provider import PROVIDERS
from tests.support.ledgers import provider, reconciler, uuid_of

pytestmark = pytest.mark.anyio

HOSTS = [provider(name, VCPU=30, DISK_GB=30) for name in ("h1", "h2")]
H1, H2 = (each.uuid for each in HOSTS)
ODD_KEYS = [H1.upper(), f"{H1}\n", H1.replace("-", ""), uuid_of("nowhere"), "", "vcpu", "VCPU\n"]
ODD_KEYS += ["CUSTOM_X", "PGPU", "X" * 256, "generation", "mappings", "consumer_type"]
ODD_VALUES = [None, True, 0, -1, 1, 1.0, 1.5, 2**70, "", "1", "x" * 256, "X\n", [], [H1], ["x"], {}]


def spoilt(rng, value):
    if not (isinstance(value, dict) and value) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    key = rng.choice([*value, *(key for key, each in value.items() if isinstance(each, dict))])
    rest, odd = {k: v for k, v in value.items() if k != key}, rng.choice(ODD_KEYS)
    deeper = value | {key: spoilt(rng, value[key])}
    return rng.choice([rest, rest | {odd: value[key]}, value | {odd: 1}, *[deeper] * 6])


def random_request(rng):
    version = rng.choice([27, 28, 33, 34, 37, 38, 39])
    held = {"resources": {"VCPU": rng.randint(1, 9), "DISK_GB": 1}, "generation": 3}
    body = {"allocations": dict.fromkeys(rng.sample([H1, H2], rng.randint(0, 2)), held)}
    body |= {"project_id": "p", "user_id": "é", "consumer_generation": rng.choice([None, None, 1])}
    if (version >= 38) != (rng.random() < 0.1):
        body["consumer_type"] = rng.choice(["INSTANCE", "MIGRATION"])
    if rng.random() < 0.3:
        body["mappings"] = {"": [H1], "_net": [H2]}
    return {
        "url": f"/allocations/{uuid_of(f'vm{rng.randrange(30)}')}",
        "headers": {"OpenStack-API-Version": f"placement 1.{version}"},
        "json": spoilt(rng, body) if rng.random() < 0.6 else body,
    }


async def history(seed):
    rng, seen = random.Random(seed), []
    async with reconciler() as (parts, http):
        await parts.ledger.write(lambda draft: [draft.put(PROVIDERS, each) for each in HOSTS])
        for _ in range(400):
            answer = await http.put(**random_request(rng))
            said = answer.text.replace(answer.headers["x-openstack-request-id"], "")
            seen.append((answer.status_code, said, dict(parts.ledger.fleet.records(CONSUMERS))))
    return seen


async def test_answers_and_books_are_the_same_without_it(monkeypatch):
    read, taken = usual_claim.read, Counter()

    def counted(*arguments):
        taken[(claim := read(*arguments)) is not None] += 1
        return claim

    monkeypatch.setattr(usual_claim, "read", counted)
    quick = await history(seed=1)
    monkeypatch.setattr(usual_claim, "read", lambda *_: None)
    assert quick == await history(seed=1)
    assert min(taken[True], taken[False]) > 100
    assert {status for status, _, _ in quick} >= {204, 400, 409}
