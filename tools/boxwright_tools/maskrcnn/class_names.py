"""Labels for a model whose class 0 is the background."""

from collections.abc import Sequence

from boxwright_tools.prepared.labels import choose_labels


def labels_with_background(option: str | None, embedded: Sequence[str] | None, count: int) -> tuple[str, ...]:
    """`count` includes the background, which the user's list may name or leave out."""
    names = choose_labels(option, embedded, None)
    return ("background", *names) if len(names) == count - 1 else choose_labels(option, embedded, count)
