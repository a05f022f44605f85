"""Seeded Placement requests over a few names, so that they keep running into each other."""

import random
from typing import NamedTuple
from urllib.parse import urlencode

from tests.support.ledgers import uuid_of

PROVIDERS = [uuid_of(f"provider{n}") for n in range(5)]
CONSUMERS = [uuid_of(f"consumer{n}") for n in range(5)]
AGGREGATES = [uuid_of(f"aggregate{n}") for n in range(3)]
CLASSES = ["VCPU", "DISK_GB", "CUSTOM_A", "CUSTOM_B"]
TRAITS = ["HW_CPU_X86_AVX", "HW_CPU_X86_AVX2", "CUSTOM_X", "CUSTOM_Y"]
GENERATION = "resource_provider_generation"


class Call(NamedTuple):
    method: str
    url: str
    version: int
    body: object = None

    @property
    def headers(self):
        return {
            "OpenStack-API-Version": f"placement 1.{self.version}",
            "Content-Type": "application/json",
            "X-Roles": "admin,service",
        }


class Requests:
    """`read(path)` gives a server's JSON at 1.39, so that most writes are well aimed."""

    def __init__(self, seed, read):
        self.random = random.Random(seed)
        self.read = read
        self.version = 39

    def next(self):
        self.version = self.random.choice([39, self.random.randrange(40)])
        weights = {
            self._create_provider: 2,
            self._update_provider: 2,
            self._put_inventories: 3,
            self._one_inventory: 2,
            self._put_traits: 1,
            self._put_aggregates: 1,
            self._name: 2,
            self._put_claim: 5,
            self._post_claims: 2,
            self._reshape: 2,
            self._delete: 1.5,
            self._get: 4,
            self._list: 3,
        }
        method, url, *body = self.random.choices(list(weights), list(weights.values()))[0]()
        return Call(method, url, self.version, *body)

    def _often(self):
        return self.random.random() < 0.92

    def _some(self, values, least=0, most=2):
        return self.random.sample(values, self.random.randint(least, min(most, len(values))))

    def _provider_url(self):
        return f"/resource_providers/{self.random.choice(PROVIDERS)}"

    def _guard(self, url):
        return {GENERATION: self.read(url).get("generation", 0) + (not self._often())}

    def _provider(self):
        body = {"name": f"name{self.random.randrange(12)}"}
        if self.random.random() < (0.6 if self.version >= 14 else 0.05):
            body["parent_provider_uuid"] = self.random.choice([None, *PROVIDERS])
        return body

    def _create_provider(self):
        uuid = self.random.choice(PROVIDERS)
        return "POST", "/resource_providers", self._provider() | {"uuid": uuid}

    def _update_provider(self):
        return "PUT", self._provider_url(), self._provider()

    def _inventory(self):
        options = {
            "reserved": [1, 4],
            "min_unit": [1, 2],
            "max_unit": [2, 8],
            "step_size": [1, 2],
            "allocation_ratio": [0, 0.5, 1.5, 2],
        }
        chosen = {key: self.random.choice(options[key]) for key in self._some(list(options), 0, 1)}
        return {"total": self.random.choice([2, 4, 8, 16]), **chosen}

    def _inventories(self, url):
        names = self._some(CLASSES[:2], 1) + self._some(CLASSES[2:], 0, 1) if self._often() else []
        return self._guard(url) | {"inventories": {name: self._inventory() for name in names}}

    def _put_inventories(self):
        url = self._provider_url()
        return "PUT", f"{url}/inventories", self._inventories(url)

    def _one_inventory(self):
        url, name = self._provider_url(), self.random.choice(CLASSES)
        if self.random.random() < 0.5:
            return "POST", f"{url}/inventories", self._inventory() | {"resource_class": name}
        return "PUT", f"{url}/inventories/{name}", self._inventory() | self._guard(url)

    def _put_traits(self):
        url = self._provider_url()
        return "PUT", f"{url}/traits", {"traits": self._some(TRAITS)} | self._guard(url)

    def _put_aggregates(self):
        url, chosen = self._provider_url(), self._some(AGGREGATES)
        body = {"aggregates": chosen} | self._guard(url) if self.version >= 19 else chosen
        return "PUT", f"{url}/aggregates", body

    def _name(self):
        name, other = self.random.choice(CLASSES[1:]), self.random.choice(CLASSES[2:])
        return self.random.choice(
            [
                ("PUT", f"/traits/{self.random.choice(TRAITS[1:])}"),
                ("PUT", f"/resource_classes/{name}", {"name": other}),
                ("POST", "/resource_classes", {"name": name}),
            ]
        )

    def _claim(self, consumer):
        held = {}
        for uuid in self._some(PROVIDERS, 1) if self._often() else []:
            offered = self.read(f"/resource_providers/{uuid}/inventories").get("inventories")
            names = self._some(sorted(offered) if offered and self._often() else CLASSES, 1)
            held[uuid] = {"resources": {name: self.random.choice([1, 2, 2, 4]) for name in names}}
        if self.version < 12:
            held = [{"resource_provider": {"uuid": uuid}, **each} for uuid, each in held.items()]
        generation = self.read(f"/allocations/{consumer}").get("consumer_generation")
        fields = {
            "allocations": (0, held),
            "project_id": (8, self.random.choice("pq")),
            "user_id": (8, self.random.choice("uv")),
            "consumer_generation": (28, generation if self._often() else 7),
            "consumer_type": (38, self.random.choice(["INSTANCE", "MIGRATION"])),
        }
        return {name: value for name, (since, value) in fields.items() if self.version >= since}

    def _claims(self, least):
        return {each: self._claim(each) for each in self._some(CONSUMERS, least)}

    def _put_claim(self):
        consumer = self.random.choice(CONSUMERS)
        return "PUT", f"/allocations/{consumer}", self._claim(consumer)

    def _post_claims(self):
        return "POST", "/allocations", self._claims(1)

    def _reshape(self):
        inventories = {
            uuid: self._inventories(f"/resource_providers/{uuid}")
            for uuid in self._some(PROVIDERS, 1)
        }
        return "POST", "/reshaper", {"inventories": inventories, "allocations": self._claims(0)}

    def _single_urls(self):
        url, name = self._provider_url(), self.random.choice(CLASSES)
        return [
            url,
            f"{url}/inventories",
            f"{url}/inventories/{name}",
            f"{url}/traits",
            f"/allocations/{self.random.choice(CONSUMERS)}",
            f"/resource_classes/{name}",
            f"/traits/{self.random.choice(TRAITS)}",
        ]

    def _delete(self):
        return "DELETE", self.random.choice(self._single_urls())

    def _get(self):
        below = [f"{self._provider_url()}/{it}" for it in ("usages", "aggregates", "allocations")]
        return "GET", self.random.choice([*self._single_urls(), *below, "/resource_classes", "/"])

    def _list(self):
        pick = self.random.choice
        filters = {
            "/resource_providers": {
                "name": f"name{self.random.randrange(12)}",
                "uuid": pick(PROVIDERS),
                "in_tree": pick(PROVIDERS),
                "member_of": pick(["", "!", "in:", "!in:"]) + ",".join(self._some(AGGREGATES, 1)),
                "required": pick(["", "!", "in:"]) + ",".join(self._some(TRAITS, 1)),
                "resources": f"{pick(CLASSES)}:{pick([0, 1, 2, 3, 8])}",
            },
            "/traits": {
                "name": pick(["startswith:CUSTOM_", "startswith:hw_cpu_x86_avx_", "in:CUSTOM_X,A"]),
                "associated": pick(["true", "False", "maybe"]),
            },
            "/usages": {
                "user_id": pick("uv"),
                "consumer_type": pick(["all", "unknown", "INSTANCE", "lower"]),
            },
        }
        path = pick(["/resource_providers", *filters])
        query = {key: filters[path][key] for key in self._some(list(filters[path]))}
        if path == "/usages":
            query["project_id"] = pick("pq")
        return "GET", f"{path}?{urlencode(query)}"
