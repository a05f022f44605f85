"""The reconciler's configuration file."""

from moorage_common.config import Section
from moorage_reconciler.services.heal_config import HealConfig


class ServerConfig(Section, frozen=True):
    heal: HealConfig = HealConfig()
