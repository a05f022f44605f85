"""What the sources share: the service account, projects, and the meaning of a service's errors."""

import contextlib
from collections.abc import Iterator
from http import HTTPStatus
from urllib.parse import quote, urlencode

import structlog
from msgspec import Struct

from moorage_common.errors import ConfigError
from moorage_reconciler.instances.sources import Asker, StepFailed
from moorage_reconciler.model.errors import Invalid, Unauthenticated, Unavailable
from moorage_reconciler.openstack.clients.session import (
    CloudError,
    CloudRefused,
    Session,
    TokenForbidden,
    TokenRefused,
    unless,
)

_PASSING = (HTTPStatus.UNAUTHORIZED, HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_CLASHES = (HTTPStatus.CONFLICT, HTTPStatus.PRECONDITION_FAILED)

log = structlog.get_logger()


class _Project(Struct):
    id: str
    enabled: bool = True


class _OneProject(Struct):
    project: _Project


class _Projects(Struct):
    projects: list[_Project]


class Cloud:
    def __init__(self, session: Session) -> None:
        self.session = session

    async def aclose(self) -> None:
        self.session.close()

    async def project_id(self, asker: Asker) -> str:
        """A project is named by Keystone's ID, or with Moorage's own tokens, also by its name."""
        if asker.token:
            return asker.project
        name, url = asker.project, f"{self.session.url}/projects"
        with at_request("Keystone"):
            by_id = self.session.call(
                "Keystone", "GET", f"{url}/{quote(name, '')}", _OneProject, {}
            )
            if one := await unless(HTTPStatus.NOT_FOUND, by_id):
                found = [one.project]
            else:
                url += f"?{urlencode({'name': name})}"
                found = (await self.session.call("Keystone", "GET", url, _Projects, {})).projects
        if len(found) > 1:
            raise Invalid(f"Keystone has a project {name!r} in several domains; use its ID")
        if not (found and found[0].enabled):
            raise Invalid(f"Keystone has no enabled project {name!r}")
        return found[0].id


@contextlib.contextmanager
def at_request(service: str, sought: str = "it") -> Iterator[None]:
    """Only the log says more, since the cause names the cloud's addresses."""
    try:
        yield
    except TokenRefused:
        raise Unauthenticated(f"{service} refuses the token") from None
    except TokenForbidden:
        raise Invalid(f"{service} does not let this token look for {sought}") from None
    except (CloudError, ConfigError) as error:
        log.warning("cannot check a request", service=service, cause=str(error))
        why = f"{service} cannot be asked just now, and nothing was done"
        raise Unavailable(why, code="SOURCE_UNAVAILABLE", retry_after=5) from None


@contextlib.contextmanager
def in_step(service: str) -> Iterator[None]:
    """A clash is with another writer, unless the caller knows better."""
    try:
        yield
    except CloudRefused as error:
        if error.status in (*_PASSING, *_CLASHES):
            raise StepFailed(f"{service} is busy", str(error)) from None
        raise StepFailed(f"{service} refuses it", str(error), refused=True) from None
    except (CloudError, ConfigError) as error:
        raise StepFailed(f"{service} gives no answer", str(error)) from None
