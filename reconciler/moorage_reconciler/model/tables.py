"""Every table of the ledger."""

from typing import Any

from moorage_reconciler.model.applied_plan import APPLIED_PLAN_TABLES
from moorage_reconciler.model.consumer import CONSUMERS
from moorage_reconciler.model.exclusion import EXCLUSIONS
from moorage_reconciler.model.first_boot import SEEDS, SSH_KEYS
from moorage_reconciler.model.group import GROUPS
from moorage_reconciler.model.healing import HEAL_TABLES
from moorage_reconciler.model.host import HOST_TABLES
from moorage_reconciler.model.import_part import ACCEPTED_IMPORTS
from moorage_reconciler.model.instance import LAUNCH_TABLES
from moorage_reconciler.model.link import LINKS, SITE_MARKS
from moorage_reconciler.model.names import CLASSES, TRAITS
from moorage_reconciler.model.provider import PROVIDERS
from moorage_reconciler.model.table import Table
from moorage_reconciler.model.token import TOKENS

TABLES: tuple[Table[Any], ...] = (
    PROVIDERS,
    CONSUMERS,
    TRAITS.custom,
    CLASSES.custom,
    TOKENS,
    GROUPS,
    EXCLUSIONS,
    SEEDS,
    SSH_KEYS,
    LINKS,
    SITE_MARKS,
    ACCEPTED_IMPORTS,
    *HOST_TABLES,
    *HEAL_TABLES,
    *LAUNCH_TABLES,
    *APPLIED_PLAN_TABLES,
)
