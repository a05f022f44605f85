"""The `[heal]` table of the reconciler's configuration."""

from moorage_common.config import Section


class HealConfig(Section, frozen=True):
    pass
