"""Reading the `[keystone_authtoken]` section of a placement.conf."""

from dataclasses import dataclass
from typing import Any

from openstack.config.cloud_region import CloudRegion
from oslo_config import cfg

from moorage_common.errors import ConfigError
from moorage_reconciler.openstack.clients.clouds import address_of, cloud_from
from moorage_reconciler.openstack.conf_options import ConfOptions

SECTION = "keystone_authtoken"

_CHECKS = (
    cfg.IntOpt("token_cache_time", default=300),
    cfg.IntOpt("http_request_max_retries", default=1, min=0, max=100),
    cfg.ListOpt("service_token_roles", default=["service"]),
    cfg.BoolOpt("service_token_roles_required", default=True),
    cfg.StrOpt("service_type"),
    cfg.StrOpt("enforce_token_bind", default="permissive"),
    cfg.BoolOpt("delay_auth_decision", default=False),
    cfg.StrOpt("www_authenticate_uri"),
)
_RENAMED = {
    "cafile": "cacert",
    "certfile": "cert",
    "keyfile": "key",
    "http_connect_timeout": "api_timeout",
    "auth_plugin": "auth_type",
}
_USED_BESIDE_SIGN_IN = (
    *_RENAMED,
    *_RENAMED.values(),
    *("auth_section", "auth_uri", "insecure", "verify", "user_name", "tenant_id", "tenant_name"),
    *("domain_id", "domain_name", "default_domain_id", "default_domain_name"),
)


@dataclass(frozen=True)
class AuthToken:
    """The fields after `cloud` are keystonemiddleware's options."""

    cloud: CloudRegion
    token_cache_time: int
    http_request_max_retries: int
    service_token_roles: list[str]
    service_token_roles_required: bool
    service_type: str | None
    enforce_token_bind: str
    delay_auth_decision: bool
    www_authenticate_uri: str


def by_default(cloud: CloudRegion) -> AuthToken:
    checks: dict[str, Any] = {each.dest: each.default for each in _CHECKS}
    checks["www_authenticate_uri"] = address_of(cloud)
    return AuthToken(cloud, **checks)


def read_authtoken(conf: ConfOptions) -> AuthToken:
    checks = {option.dest: conf.get(SECTION, option) for option in _CHECKS}
    options = _options(conf, SECTION)
    if (section := options.get("auth_section", SECTION)) != SECTION:
        options |= _options(conf, section)
    source = f"{conf.source}: [{SECTION}]"
    # A caller is waiting on each validation, so a Keystone that hangs must soon count as down.
    cloud = cloud_from("keystone", {"api_timeout": "10"} | options, source)
    sign_in = cloud.get_auth_args()
    if "auth_url" not in sign_in:
        raise ConfigError(f"{source}: validating tokens needs a password or application credential")
    for each in (SECTION, section):
        conf.obey(each, [*sign_in, *_USED_BESIDE_SIGN_IN])
    uri = checks.pop("www_authenticate_uri") or options.get("auth_uri") or sign_in["auth_url"]
    if not (uri.isascii() and uri.isprintable()) or '"' in uri:
        raise ConfigError(f"{source}: www_authenticate_uri must be a URL, not {uri!r}")
    return AuthToken(cloud, www_authenticate_uri=uri, **checks)


def _options(conf: ConfOptions, section: str) -> dict[str, str]:
    if not conf.has(section):
        raise ConfigError(f"{conf.source} has no [{section}] section")
    return {
        _RENAMED.get(key, key): value
        for key, value in conf.texts(section).items()
        if "cache" not in key  # The SDK would take memcached's timeouts for ours.
    }
