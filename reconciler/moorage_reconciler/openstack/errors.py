"""How talking to a cloud fails."""

from moorage_common.errors import MoorageError


class CloudError(MoorageError):
    """A service gave no usable answer. A write that gets this may still have been made."""


class CloudRefused(CloudError):
    """A service answered 4xx, so the request changed nothing."""

    def __init__(self, message: str, status: int, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
