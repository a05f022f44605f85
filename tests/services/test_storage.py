"""The cases for any Glance and Cinder, on the real ones. Hosts are simulated."""

import pytest

from tests.support.storage_cases import (  # noqa: F401
    CinderCases,
    GlanceCases,
    account,
    asker,
    clouds,
    site,
)

pytestmark = [pytest.mark.slow, pytest.mark.anyio, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def storage(cloud):
    cloud.need_user("web")
    return cloud


class TestTheRealGlance(GlanceCases):
    pass


class TestTheRealCinder(CinderCases):
    pass
