"""Tells from a network's first layer which of its channels was red in training. That needs no known object.

A photo's fine detail is in its luma, which holds more red than blue, so trained edge filters weigh red above
blue. docs/validation.md has the measurements.
"""

import math

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from boxwright.manifest import Recipe
from boxwright_tools.families.checks.running import Canvas, GraphRunner
from boxwright_tools.families.export import Export
from boxwright_tools.graphs import editing

_GREY, _GRAIN = 128, 24
_FEWEST_FILTERS = 4
# A filter's three channels act together in a trained layer, which gives up to 3. Random weights give 1.
_LEAST_COHERENCE = 1.4


def red_over_blue(export: Export, recipe: Recipe) -> float:
    """By how many standard errors the filters answer more to a picture's red than to its blue.

    Negative if `recipe` has the channels the wrong way round, and 0 if the layer does not tell.
    """
    shapes = export.trace.shapes
    seen = editing.descendants(export.model, [export.picture.name], stop_at=("Shape",))
    layers = (node for node in export.nodes("Conv") if node.input[0] in seen)
    layer = next((node for node in layers if math.prod(shapes[node.input[1]][2:]) > 1), None)
    if layer is None or shapes[layer.output[0]][1] < _FEWEST_FILTERS:
        return 0.0
    model = export.with_front(recipe)
    editing.keep_outputs(model, layer.output)
    runner = GraphRunner(model, export.fixed_batch)
    noise = np.random.default_rng(0).uniform(-_GRAIN, _GRAIN, (*export.size, 1))
    grain = noise - cv2.blur(noise, (3, 3))[..., None]

    def maps(colour: ArrayLike) -> NDArray[np.float64]:
        pixels = np.rint(_GREY + grain * colour).astype(np.uint8)
        (values,) = runner.run(Canvas(pixels, (0, 0, recipe.width, recipe.height))).values()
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
