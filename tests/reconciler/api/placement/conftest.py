import pytest

from tests.support.ledgers import reconciler


@pytest.fixture
async def http():
    async with reconciler() as (_, client):
        yield client
