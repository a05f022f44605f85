"""The `[launch]` table of the reconciler's configuration."""

from moorage_common.config import Section


class LaunchConfig(Section, frozen=True):
    pass
