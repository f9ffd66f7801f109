"""A request that the backend turns down, with a cause that metrics can count."""

from typing import Literal

from boxwright_client.errors import InvalidInputError

Cause = Literal[
    "empty", "format", "truncated", "corrupt", "too_large", "tensor", "parameter", "streams", "overload"
]


class RefusalError(InvalidInputError):
    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause

    def detached(self) -> "RefusalError":
        """A copy that is safe to keep. The traceback of a caught error would keep its whole batch alive."""
        return RefusalError(self.cause, str(self))
