"""What is wrong at present. Each fault is logged once, and stays on the page until it is over."""

from contextlib import suppress

from boxwright_tools.console import log


class Problems:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._by_subject: dict[str, str] = {}

    def note(self, subject: str, problem: str) -> None:
        if self._by_subject.get(subject) != problem:
            self._by_subject[subject] = problem
            say(f"warning: {problem}")

    def clear(self, subject: str, notice: str | None = None) -> None:
        if self._by_subject.pop(subject, None) and notice:
            say(notice)

    def __contains__(self, subject: str) -> bool:
        return subject in self._by_subject

    def all(self) -> list[str]:
        return list(self._by_subject.values())


def say(line: str) -> None:
    with suppress(OSError):  # the log may be on the disk that is full
        log.print(line)
