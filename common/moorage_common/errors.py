"""The errors that a command shows as one message, without a traceback."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `--help` imports this module and must stay quick.
    from moorage_common.wire.base import ErrorBody


class MoorageError(Exception):
    """Something that the user can act on. The text names the cause."""


class ConfigError(MoorageError):
    """A configuration file or option is wrong."""


class Unreachable(MoorageError):
    """The reconciler gave no answer. A write may or may not have been made."""


class ApiError(MoorageError):
    """The reconciler answered with an error."""

    def __init__(self, status: int, body: "ErrorBody", retry_after: float | None = None) -> None:
        unsaid = [each for each in body.fields if each.message not in body.message]
        super().__init__("\n".join([body.message, *(f"  {f.field}: {f.message}" for f in unsaid)]))
        self.status = status
        self.body = body
        self.retry_after = retry_after
