"""Chooses the channel order and the normalisation of an export that does not state them.

A wrong recipe makes a network less sure of real objects, or sure of what is not there. So each recipe gets a
merit: it gains for detections that are found again in a shrunk and moved picture, and loses for the rest.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from boxwright.cpu.select import select
from boxwright.manifest import CANDIDATES, Recipe
from boxwright.photos import PHOTO_FILES
from boxwright_client.contract import Parameters
from boxwright_client.errors import BoxwrightError
from boxwright_client.overlap import pairwise_iou
from boxwright_client.pixel_values import Pixels
from boxwright_tools.building.families.checks.photo_runs import GraphRunner, PaddedPicture, Rows, canvas_of
from boxwright_tools.building.families.checks.plausibility import CONFIDENT, SCORE_RANGE
from boxwright_tools.building.families.export import Export
from boxwright_tools.building.families.family import IMAGENET, UNIT_RANGE, UNSCALED, ExportReading, Values
from boxwright_tools.building.families.wrapper import with_head
from boxwright_tools.building.graphs import surgery
from boxwright_tools.building.source_options import change_recipe, channel_text
from boxwright_tools.console import MultilineError

_GREY, _GRAIN = 128, 24
_FEWEST_FILTERS = 4
# Coherence is how alike a filter's responses to red, green and blue are: 1 if random, up to 3 if trained.
_LEAST_COHERENCE = 1.4
_CENTRED: Values = {"mean": (127.5,) * 3, "std": (127.5,) * 3}
_COMMON_VALUES = (UNIT_RANGE, UNSCALED, IMAGENET)
# Classifiers are never tried on unscaled values, which make them sure of nonsense.
_CLASSIFIERS_VALUES = (UNIT_RANGE, IMAGENET, _CENTRED)
# A classifier with fewer classes is confident under any recipe, so its recipe cannot be chosen by trial.
_FEWEST_CLASSES = 100
_WEIGHED = Parameters(0.05, 0.5, 100)
_SHRUNK = 0.6
_SAME_OBJECT_IOU = 0.5
# docs/validation.md has the measurements behind the numbers below.
# Scores are raised to this power, so that a few sure detections outweigh many doubtful ones.
_SURENESS = 4
# None of our own photos holds this many objects.
_CROWD = 50
# A recipe with less merit has found too little to go by. One object with a score of 0.9 gives about 0.6.
_LEAST_MERIT = 0.7
# A recipe is clearly worse under the first share of the best one's merit, and as good over the second.
_BEATEN, _AS_GOOD = 0.7, 0.85
# The user is asked about another recipe only if the family's has less than this share of its merit.
_FAILED = 0.3
# Faded pictures keep this share of their contrast.
_FADED = 0.25
# Other recipes are tried if one merit, on plain or on faded pictures, is under this share of the other.
_UNEVEN = 0.65
# Another recipe is suspected if its two merits reach the first in all, and the family's have under the
# second share of them in all, and under the third on one kind of picture.
_LEAST_TOTAL, _BEHIND, _FAR_BEHIND = 1.0, 0.85, 0.6
# A std is too small if its merit on plain pictures is under this share of both its merit on faded ones, and a
# larger std's on plain ones.
_OVERDRIVEN = 0.8
# Limits on `_red_over_blue`. It takes more evidence to overturn the family's order than to confirm it.
_CONFIRMS, _OVERTURNS = 1.0, -2.0


class RecipeChoice(NamedTuple):
    recipe: Recipe
    settled: bool  # whether the pictures showed the mean and std to be right


class _RecipeResult(NamedTuple):
    merit: float
    scores: tuple[float, ...]  # of its confident detections


def family_recipes(reading: ExportReading) -> list[Recipe]:
    """The reading's recipe, then any others that its family's models are trained with."""
    return _with_values(reading.recipe, reading.family.trained_with)


def choose_recipe(reading: ExportReading, pictures: Sequence[Pixels], values_stated: bool) -> RecipeChoice:
    """The best recipe. Raises if the user must choose. `pictures` start with our own photos."""
    contest, usual, options = _RecipeContest(reading, pictures), reading.recipe, reading.options
    order_stated = "channel_order" in options.recipe or reading.export.picture.grey
    lead = _CONFIRMS if order_stated else _red_over_blue(reading.export, usual)
    overturned = lead <= _OVERTURNS

    def swapped(recipe: Recipe) -> Recipe:
        # The user's values are in the network's order, whichever that is.
        turned = {"mean": recipe.mean[::-1], "std": recipe.std[::-1], **options.recipe}
        return _changed(recipe, turned | {"channel_order": "bgr" if recipe.channel_order == "rgb" else "rgb"})

    choice = RecipeChoice(swapped(usual) if overturned else usual, values_stated)
    if not values_stated:
        choice = _choose_values(contest, choice.recipe, reading, overturned)
    recipe = choice.recipe
    if overturned:
        # The first layer is the main evidence, so the pictures only must not contradict it.
        if contest.merit(recipe) < _BEATEN * max(_LEAST_MERIT, contest.merit(swapped(recipe))):
            doubt = f"its first layer looks trained on {recipe.channel_order}, unlike {reading.family.name}'s"
            others = () if values_stated else reading.family.trained_with
            raise contest.question([*_with_values(recipe, others), usual], doubt)
    elif lead < _CONFIRMS and not contest.classifies:
        recipe = contest.choose([recipe, swapped(recipe)], must_win=False).recipe
    return choice._replace(recipe=recipe)


def _choose_values(
    contest: "_RecipeContest", usual: Recipe, reading: ExportReading, overturned: bool
) -> RecipeChoice:
    # Sigmoids do not compete, so a recipe that only swells their logits would seem to find the most.
    if contest.classifies and (reading.export.shapes[0][1] < _FEWEST_CLASSES or reading.options.multi_label):
        return RecipeChoice(usual, False)
    common = _CLASSIFIERS_VALUES if contest.classifies else _COMMON_VALUES
    # A model with another channel order than its family's may have another mean and std too.
    own = _with_values(usual, reading.family.trained_with or (common if overturned else ()))
    must_win = reading.family.leaves_values_open(reading.export)
    choice = contest.choose(own, must_win) if len(own) > 1 else RecipeChoice(usual, False)
    if (merit := contest.merit(choice.recipe)) < _LEAST_MERIT:
        best = max(_with_values(usual, common), key=contest.merit)
        if contest.merit(best) >= max(2 * _LEAST_MERIT, merit / _FAILED):
            doubt = f"it finds far more with another recipe than with {reading.family.name}'s"
            raise contest.question([best, choice.recipe], doubt)
    # Only a trained network bears a range of contrast. A graph of fixed thresholds proves nothing so.
    if _red_over_blue(reading.export, usual):
        _check_contrast(contest, choice.recipe, _with_values(usual, (*common, _CENTRED)))
    return choice


def _check_contrast(contest: "_RecipeContest", chosen: Recipe, rivals: Sequence[Recipe]) -> None:
    """Raises if another recipe is clearly better over plain and faded pictures together.

    A wrong std only changes the contrast, of which a network bears a lot. But it then has none to spare:
    it loses faded pictures if the std is too large, and does better on them if it is too small.
    """

    def merits(recipe: Recipe) -> NDArray[np.float64]:
        return np.array([contest.merit(recipe), contest.merit(recipe, faded=True)])

    own = merits(chosen)
    # A model that knows none of these objects may still imagine some under a wrong recipe.
    if own.max() < _FAILED * _LEAST_TOTAL:
        return
    doubt = "it does better with another mean and std than the usual"
    if own.min() < _UNEVEN * own.max():
        ranked = sorted(rivals, key=lambda recipe: merits(recipe).sum(), reverse=True)
        better = [recipe for recipe in ranked if own.sum() < _BEHIND * merits(recipe).sum()]
        if better and (best := merits(better[0])).sum() >= _LEAST_TOTAL and (own < _FAR_BEHIND * best).any():
            raise contest.question([*better, chosen], doubt)
    if own[0] < _OVERDRIVEN * own[1]:
        gentler = (recipe for recipe in rivals if min(recipe.std) > max(chosen.std))
        least = max(_LEAST_MERIT, own[0] / _OVERDRIVEN)
        if better := [recipe for recipe in gentler if contest.merit(recipe) > least]:
            raise contest.question([*sorted(better, key=contest.merit, reverse=True), chosen], doubt)


def _red_over_blue(export: Export, recipe: Recipe) -> float:
    """By how many standard errors the first layer's filters respond more to red than to blue.

    Trained filters favour red, so this is negative if `recipe` has the channels the wrong way round. It is 0
    if the layer gives no evidence.
    """
    shapes = export.trace.shapes
    seen = surgery.descendants(export.model, [export.picture.name], stop_at=("Shape",))
    layers = (node for node in export.nodes("Conv") if node.input[0] in seen)
    layer = next((node for node in layers if math.prod(shapes[node.input[1]][2:]) > 1), None)
    if layer is None or shapes[layer.output[0]][1] < _FEWEST_FILTERS:
        return 0.0
    model = export.with_front(recipe)
    surgery.keep_outputs(model, layer.output)
    runner = GraphRunner(model, export.fixed_batch)
    noise = np.random.default_rng(0).uniform(-_GRAIN, _GRAIN, (*export.size, 1))
    grain = noise - cv2.blur(noise, (3, 3))[..., None]

    def maps(colour: ArrayLike) -> NDArray[np.float64]:
        pixels = np.rint(_GREY + grain * colour).astype(np.uint8)
        (values,) = runner.run(PaddedPicture(pixels, (0, 0, recipe.width, recipe.height))).values()
        return np.asarray(values[0], np.float64).reshape(len(values[0]), -1)

    flat = maps((0, 0, 0))
    responses = np.stack([maps(colour) - flat for colour in np.eye(3)])  # channel, filter, cell
    energies = (responses**2).sum(axis=(0, 2))
    alive = energies > 0
    shares = (responses * responses.sum(axis=0)).sum(axis=2)[:, alive] / energies[alive]
    if alive.sum() < _FEWEST_FILTERS or shares.sum(axis=0).mean() < _LEAST_COHERENCE:
        return 0.0
    leads = shares[0] - shares[2]
    return float(leads.mean() / (leads.std() + 1e-3) * math.sqrt(len(leads)))


def _with_values(recipe: Recipe, values: Sequence[Values]) -> list[Recipe]:
    step = 1 if recipe.channel_order == "rgb" else -1
    others = (_changed(recipe, {name: rgb[::step] for name, rgb in each.items()}) for each in values)
    return list(dict.fromkeys([recipe, *others]))


def _changed(recipe: Recipe, changes: Mapping[str, object]) -> Recipe:
    return change_recipe(recipe, changes, may_crop=True)


def flags_of(recipe: Recipe) -> str:
    mean, std = channel_text(recipe.mean), channel_text(recipe.std)
    return f"--channel-order {recipe.channel_order} --mean {mean} --std {std}"


class _RecipeContest:
    """Measures and remembers the merit of recipes that differ only in channel order, mean and std."""

    def __init__(self, reading: ExportReading, pictures: Sequence[Pixels]) -> None:
        self.classifies = reading.export.task.name == "classify"
        self._reading = reading
        self._canvases = [_cropped(canvas_of(picture, reading.recipe)) for picture in pictures]
        self._results: dict[tuple[Recipe, bool], _RecipeResult] = {}

    def merit(self, recipe: Recipe, faded: bool = False) -> float:
        return self._result(recipe, faded).merit

    def choose(self, recipes: Sequence[Recipe], must_win: bool) -> RecipeChoice:
        """The clear winner. With none, raises unless the first recipe is about as good and need not win."""
        usual, ranked = recipes[0], sorted(recipes, key=self.merit, reverse=True)
        best, second = map(self.merit, ranked[:2])
        if best >= _LEAST_MERIT and second <= _BEATEN * best:
            return RecipeChoice(ranked[0], True)
        answers = {self._result(recipe).scores for recipe in recipes}
        makes_no_difference = len(answers) == 1 and all(answers)
        unchallenged = best < _LEAST_MERIT or self.merit(usual) >= _AS_GOOD * best
        if makes_no_difference or (unchallenged and not must_win):
            return RecipeChoice(usual, False)
        raise self.question(ranked, "several could be right")

    def question(self, recipes: Sequence[Recipe], doubt: str) -> BoxwrightError:
        caution = self._reading.family.caution
        return MultilineError(
            f"the file does not state its recipe, and {doubt}. The {len(self._canvases)} trial pictures do "
            "not settle it. Give --check-images DIR, with pictures of the model's objects, or the flags that "
            "match its training:",
            *map(flags_of, recipes),
            *filter(None, [caution]),
        )

    def _result(self, recipe: Recipe, faded: bool = False) -> _RecipeResult:
        if (recipe, faded) not in self._results:
            canvases = list(map(_faded, self._canvases)) if faded else self._canvases
            self._results[recipe, faded] = self._try(recipe, canvases)
        return self._results[recipe, faded]

    def _try(self, recipe: Recipe, canvases: Sequence[PaddedPicture]) -> _RecipeResult:
        model, _ = with_head(replace(self._reading, recipe=recipe))
        surgery.keep_outputs(model, [CANDIDATES])
        runner = GraphRunner(model, self._reading.export.fixed_batch)

        def detections(canvas: PaddedPicture) -> Rows:
            rows = runner.candidates(canvas)
            return _in_window(rows[select(rows, _WEIGHED)], canvas)

        merit, scores = 0.0, []
        for number, canvas in enumerate(canvases):
            found = detections(canvas)
            sure = found[found[:, 4] > CONFIDENT, 4].tolist()
            scores += sure
            is_crowd = number < len(PHOTO_FILES) and len(sure) > _CROWD
            if is_crowd or max(sure, default=0) > SCORE_RANGE[1]:
                return _RecipeResult(0.0, tuple(scores))
            if sure:
                merit += _steadiness(found, detections(_moved(canvas, recipe)))
        return _RecipeResult(max(merit, 0.0), tuple(scores))


def _cropped(canvas: PaddedPicture) -> PaddedPicture:
    """Clips the window to the input, because a classifier's crop leaves part of the picture outside."""
    (left, top, right, bottom), (height, width) = canvas.window, canvas.pixels.shape[:2]
    return canvas._replace(window=(max(left, 0), max(top, 0), min(right, width), min(bottom, height)))


def _faded(canvas: PaddedPicture) -> PaddedPicture:
    left, top, right, bottom = canvas.window
    pixels = canvas.pixels.copy()
    pixels[top:bottom, left:right] = _GREY + (pixels[top:bottom, left:right] - np.float32(_GREY)) * _FADED
    return canvas._replace(pixels=pixels)


def _moved(canvas: PaddedPicture, recipe: Recipe) -> PaddedPicture:
    """The picture, smaller and in the bottom right corner."""
    left, top, right, bottom = canvas.window
    sides = max(1, round((right - left) * _SHRUNK)), max(1, round((bottom - top) * _SHRUNK))
    pixels = np.full_like(canvas.pixels, recipe.pad)
    picture = canvas.pixels[top:bottom, left:right]
    left, top = recipe.width - sides[0], recipe.height - sides[1]
    pixels[top:, left:] = cv2.resize(picture, sides, interpolation=cv2.INTER_AREA)
    return PaddedPicture(pixels, (left, top, recipe.width, recipe.height))


def _in_window(rows: Rows, canvas: PaddedPicture) -> Rows:
    """The rows as corners in fractions of the picture, then score and class."""
    near, far = np.array(canvas.window, np.float32).reshape(2, 2)
    first, last = (np.clip((rows[:, at : at + 2] - near) / (far - near), 0, 1) for at in (0, 2))
    return np.hstack([first, last, rows[:, 4:6]])


def _steadiness(found: Rows, again: Rows) -> float:
    """One picture's merit. A confident detection adds to it if it is in `again`, and subtracts if not."""
    found = found[found[:, 4] > CONFIDENT]
    overlaps = pairwise_iou(found[:, :4], again[:, :4])
    same = (overlaps > _SAME_OBJECT_IOU) & (found[:, 5, None] == again[:, 5])
    repeated = (same * overlaps * (found[:, 4, None] * again[:, 4]) ** (_SURENESS / 2)).max(axis=1, initial=0)
    return float(np.where(repeated > 0, repeated, -(found[:, 4] ** _SURENESS)).sum())
