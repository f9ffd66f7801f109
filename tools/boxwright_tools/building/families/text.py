"""Text readers, which give a score for each character at each step.

With *slots*, as in fast-plate-ocr, each step is one place in the text. With CTC, as in PaddleOCR, the steps
move across the picture, and a character that lasts for several counts once. The graph does that decoding.
"""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from boxwright.manifest import Answer
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.families.classifier import are_probabilities
from boxwright_tools.building.families.embedding import one_candidate
from boxwright_tools.building.families.export import Export
from boxwright_tools.building.families.family import Family, Match
from boxwright_tools.building.families.head import Head, HeadBuilder
from boxwright_tools.building.families.task import ALPHABET_KEY, TEXT_FAMILY
from boxwright_tools.building.source_options import SourceOptions
from boxwright_tools.datasets.label_files import read_text

# No number plate or code is longer. CTC needs more steps than characters.
_MOST_SLOTS = 16
_PADDLE_RECIPE = {
    "resize": "fit_height",
    "channel_order": "bgr",
    "mean": (127.5,) * 3,
    "std": (127.5,) * 3,
    "pad": (128,) * 3,
}


def _characters(export: Export, options: SourceOptions) -> list[str]:
    if not (given := options.alphabet):
        if not (stated := export.metadata.get(ALPHABET_KEY)):
            raise BoxwrightError("the reader does not state its characters: give --alphabet")
        characters = stated.replace("\r\n", "\n").strip("\n").split("\n")
    elif os.path.isfile(given):  # noqa: PTH113 (Path's raises for a long alphabet)
        characters = _listed(Path(given))
    elif given.endswith(".txt"):
        raise BoxwrightError(f"--alphabet: there is no file {given}")
    else:
        characters = [given]
    return characters if len(characters) > 1 else list(characters[0])


def _listed(file: Path) -> list[str]:
    """A lone space is a character, and so is much that `splitlines` and `strip` would take away."""
    lines = [line if line == " " else line.strip(" \t") for line in read_text(file).split("\n")]
    filled = [number for number, line in enumerate(lines) if line]
    if not filled:
        raise BoxwrightError(f"--alphabet: {file} is empty")
    # A reader may have a class or two more than its alphabet, so a miscount would shift every character.
    if gaps := set(range(filled[0], filled[-1])) - set(filled):
        raise BoxwrightError(
            f"--alphabet: line {min(gaps) + 1} of {file} is empty: delete it, or put one space on it"
        )
    return list(filter(None, lines))


def _steps(head: HeadBuilder, characters: int) -> tuple[str, int, int]:
    """The scores as [B,T,C] probabilities, T and C. C may count a blank and a space beside the characters."""
    export, exact = head.export, head.exact
    fitting = range(characters, characters + 3)
    for name, shape in sorted(
        zip(export.outputs, export.shapes, strict=True), key=lambda each: -len(each[1])
    ):
        sample, scores = export.trace.values[name], name
        if len(shape) == 2 and shape[1] > characters and not shape[1] % characters:
            sample = sample.reshape(shape[0], -1, characters)
            scores = exact.reshape(name, 0, *sample.shape[1:])
        elif len(shape) == 3 and shape[0] != (export.fixed_batch or 1):
            sample, scores = sample.swapaxes(0, 1), exact.transpose(name, 1, 0, 2)
        elif len(shape) == 3 and shape[2] not in fitting:
            sample, scores = sample.swapaxes(1, 2), exact.transpose(name, 0, 2, 1)
        if sample.ndim == 3 and sample.shape[2] in fitting:
            if not are_probabilities(export, name, sample):
                scores = exact.op("Softmax", scores, axis=2)
            return scores, sample.shape[1], sample.shape[2]
    found = ", ".join(
        f"{name} {list(shape)}" for name, shape in zip(export.outputs, export.shapes, strict=True)
    )
    raise BoxwrightError(
        f"an alphabet of {characters} characters means an output [B,steps,{characters}], but the graph gives "
        f"{found:.300}; see --alphabet"
    )


def _alphabet(characters: list[str], classes: int, blank: str | None) -> tuple[list[str], int]:
    """The character of each class, and the blank's class. An unlisted blank is first, and a space last."""
    if classes > len(characters):
        if blank is not None:
            raise BoxwrightError(
                f"the reader has {classes} classes and its alphabet {len(characters)}: "
                "with --blank, the alphabet must list them all"
            )
        return ["", *characters, " "][:classes], 0
    if blank not in characters:
        said = "is not stated" if blank is None else f"{blank!r:.20} is not in it"
        raise BoxwrightError(f"the alphabet lists every class, but its blank {said}: name that with --blank")
    return characters, characters.index(blank)


def _head(head: HeadBuilder) -> Head:
    export, exact, options = head.export, head.exact, head.options
    characters = _characters(export, options)
    scores, steps, classes = _steps(head, len(characters))
    alphabet, blank = _alphabet(characters, classes, options.blank)
    looks_like_ctc = classes > len(characters) or export.picture.width < 0 or steps > _MOST_SLOTS
    best = exact.reduce_max(scores, 2)
    codes = exact.op("Add", exact.cast(exact.op("ArgMax", scores, axis=2)), 1.0)

    def differs(other: str | float) -> str:
        return exact.op("Min", exact.op("Abs", exact.op("Sub", codes, other)), 1.0)

    is_kept = differs(blank + 1.0)
    if looks_like_ctc if options.ctc is None else options.ctc:
        # TensorRT-RTX 1.6 miscompiles a Slice here, so that each step is compared with itself.
        earlier = np.arange(steps) - 1
        before = exact.op("Gather", codes, exact.integers(*earlier.clip(min=0)), axis=1)
        before = exact.op("Mul", before, (earlier >= 0).astype(np.float32)[:, None])
        is_kept = exact.op("Mul", is_kept, differs(before))
        # The steps between two characters are unsure by nature, so they do not lower the score.
        best = exact.op("Max", best, exact.op("Sub", np.ones((), np.float32), is_kept))
    values = exact.concat([exact.reduce("ReduceMin", best, 1), exact.op("Mul", codes, is_kept)], axis=1)
    answer = Answer(name=TEXT_FAMILY, kind="text", size=steps, labels=tuple(alphabet))
    return one_candidate(head, exact.reshape(values, 0, 1, 1 + steps), answer, 1 + steps)


def _recipe_changes(export: Export) -> Mapping[str, object]:
    is_paddle = ALPHABET_KEY in export.metadata or export.picture.width < 0
    return _PADDLE_RECIPE if is_paddle else {}


TEXT = Family(
    TEXT_FAMILY,
    lambda _: Match("its alphabet", certain=True),
    _head,
    {"resize": "stretch"},
    _recipe_changes,
    size=(48, 320),
    caution="The file states no recipe. If the reader was trained with another than the one below, see "
    "--resize, --channel-order, --mean and --std.",
)
