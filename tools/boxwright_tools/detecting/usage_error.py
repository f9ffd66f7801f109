"""The error for inputs and outputs that cannot go together."""

from boxwright_client.errors import BoxwrightError


class UsageError(BoxwrightError):
    """The command line is wrong, rather than a file or the server."""

    def __init__(self, message: str, flag: str | None = None) -> None:
        super().__init__(message)
        self.flag = flag
