"""A request that the backend turns down, with a cause that metrics can count."""

from typing import Literal

from boxwright_client.errors import InvalidInputError

Cause = Literal["empty", "format", "truncated", "corrupt", "too_large", "tensor", "parameter"]


class RefusalError(InvalidInputError):
    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause
