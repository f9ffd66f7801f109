"""The text of the `classes` parameter: `person,car=0.6,"tench, Tinca tinca"=0.1`."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

from boxwright_client.errors import InvalidInputError

# That text, or labels, or labels with their own score thresholds.
Classes = str | Iterable[str] | Mapping[str, float | None]
# None takes the request's score threshold.
ClassScores = dict[str, float | None]

MOST_CHARACTERS = 100_000
# Far more than a model's tokens hold. It keeps long texts away from the tokenizer and its cache.
MOST_PROMPT_CHARACTERS = 300
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_ENTRY = re.compile(r'(?:\s*"((?:[^"]|"")*)"\s*|([^,=]*))(?:=([^,]*))?(,|\Z)')
_QUOTING = 'put a label that holds a comma or = in double quotes, as in "a, b"=0.5'


def parse_classes(text: str) -> ClassScores:
    if len(text) > MOST_CHARACTERS:
        raise InvalidInputError(f"classes has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}")
    scores: ClassScores = {}
    for label, score in _entries(text):
        if scores.setdefault(label, score) != score:
            raise InvalidInputError(f"classes gives {label!r:.80} two different thresholds")
    if not scores:
        raise InvalidInputError("classes names no label; leave it out to get every class")
    return scores


def format_classes(classes: Classes) -> str:
    if isinstance(classes, str):
        return classes
    scores = classes if isinstance(classes, Mapping) else dict.fromkeys(classes)
    if not all(isinstance(label, str) for label in scores):
        raise InvalidInputError("classes are named by their labels, as text")
    return ",".join(
        _quoted(label) + ("" if score is None else f"={score}") for label, score in scores.items()
    )


def class_ids(names: Iterable[str], labels: Sequence[str]) -> dict[str, list[int]]:
    """The classes that have each name. Several may share one, as ImageNet's two cranes do."""
    known: dict[str, list[int]] = {}
    for class_id, label in enumerate(labels):
        known.setdefault(label, []).append(class_id)
    for name in names:
        if name not in known:
            raise InvalidInputError(
                f"the model has no label {name!r:.80}; {_nearest(name[:80], list(known))}"
            )
    return {name: known[name] for name in names}


@lru_cache(maxsize=64)  # a client needs them for each reply
def prompts_in(classes: str | None, defaults: tuple[str, ...], most: int) -> tuple[str, ...]:
    """A request's prompts, for a model that reads text. A class id is a place among them."""
    if not classes:
        if not defaults:
            raise InvalidInputError(
                f"this model finds what you name: give 1 to {most} prompts as classes, such as "
                "'forklift,hard hat=0.15', or build it with --labels"
            )
        return defaults
    prompts = tuple(label for label, _ in _entries(classes))
    check_prompts(prompts, most)
    return prompts


def check_prompts(prompts: Sequence[str], most: int) -> None:
    if len(prompts) > most:
        raise InvalidInputError(
            f"there are {len(prompts):,} prompts, and this model's limit is {most:,} (--max-prompts)"
        )
    for prompt, count in Counter(prompts).items():
        if not prompt.strip() or _SURROGATE.search(prompt):
            raise InvalidInputError(f"a prompt must be some words of valid Unicode, not {prompt!r:.80}")
        if len(prompt) > MOST_PROMPT_CHARACTERS:
            raise InvalidInputError(
                f"the prompt {prompt!r:.80} has {len(prompt):,} characters, "
                f"and the limit is {MOST_PROMPT_CHARACTERS}"
            )
        if count > 1:
            raise InvalidInputError(f"the prompt {prompt!r:.80} is given {count} times; give each once")


def _entries(text: str) -> Iterator[tuple[str, float | None]]:
    for entry in _ENTRY.finditer(text):
        quoted, bare, written, comma = entry.groups()
        label = bare.strip() if quoted is None else quoted.replace('""', '"')
        if label or quoted is not None or written is not None:
            yield label, None if written is None else _score(label, written)
        if not comma:
            break


def _nearest(name: str, labels: Sequence[str]) -> str:
    by_folded = {label.casefold(): label for label in labels}
    holding = [label for label in by_folded if name and name.casefold() in label]
    alike = difflib.get_close_matches(name.casefold(), by_folded, cutoff=0)
    nearest = [*dict.fromkeys([*sorted(holding, key=len)[:2], *alike])][:3]
    return f"the nearest are {', '.join(_quoted(by_folded[label]) for label in nearest)}"


def _quoted(label: str) -> str:
    is_plain = label and label == label.strip() and not set(label) & set(',="')
    return label if is_plain else '"' + label.replace('"', '""') + '"'


def _score(label: str, written: str) -> float:
    try:
        if 0 <= (score := float(written)) <= 1:
            return score
    except ValueError:
        pass
    raise InvalidInputError(
        f"in classes, the threshold of {label!r:.80} must be from 0 to 1, not {written!r:.80}; {_QUOTING}"
    )
