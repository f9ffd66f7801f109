"""What a check reports."""

from boxwright_tools.families.identified import Correction


class ReadingError(Exception):
    """The message says what was seen and its likely cause. `correction` may put it right."""

    def __init__(self, message: str, correction: Correction | None = None) -> None:
        super().__init__(message)
        self.correction = correction
