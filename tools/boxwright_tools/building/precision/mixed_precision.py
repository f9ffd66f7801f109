"""Leaves the most sensitive layers in a higher precision, until the model is accurate enough."""

import math
from typing import NamedTuple

from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.precision.accuracy_gate import AccuracyGate
from boxwright_tools.building.precision.conversion import Conversion, for_cpu
from boxwright_tools.building.precision.cpu_inference import progress
from boxwright_tools.console import log
from boxwright_tools.repository.prepared_model import Prepared

# Neighbouring layers are tried together, so that the cost does not grow with a network's depth.
_MOST_GROUPS = 32
# At least this share of the work must be reduced, or the model's stated precision would mislead.
_LEAST_SHARE = 0.5


class PrecisionMix(NamedTuple):
    prepared: Prepared
    reduced: list[str]
    loss: float


def within_budget(conversion: Conversion, gate: AccuracyGate, precision: str) -> PrecisionMix:
    """Tries every layer reduced, then without the worst 1, 2, 4... groups."""
    best = _judged(conversion, gate, conversion.reducible, f"checking {precision}")
    if best.loss <= gate.budget:
        return best
    log.print(f"with every layer in {precision} the model {gate.describe(best.loss)}")
    groups = _most_harmful_first(conversion, gate)
    for count in _counts_to_spare(conversion, groups):
        reduced = [name for group in groups[count:] for name in group]
        spared = len(conversion.reducible) - len(reduced)
        mix = _judged(conversion, gate, reduced, f"checking without {spared} sensitive layers")
        if mix.loss <= gate.budget:
            return mix
        best = min(best, mix, key=lambda tried: tried.loss)
    raise BoxwrightError(
        f"{precision} is not accurate enough: the best mix of layers {gate.describe(best.loss)}. "
        "Calibrate on images like those to be served, try another --calibration-method or --precision, "
        "or raise --max-loss"
    )


def _judged(conversion: Conversion, gate: AccuracyGate, reduced: list[str], doing: str) -> PrecisionMix:
    prepared = conversion.mix(reduced)
    return PrecisionMix(prepared, reduced, gate.loss(for_cpu(prepared), doing))


def _most_harmful_first(conversion: Conversion, gate: AccuracyGate) -> list[list[str]]:
    names = conversion.reducible
    size = max(1, math.ceil(len(names) / _MOST_GROUPS))
    groups = [names[start : start + size] for start in range(0, len(names), size)]
    harm = {}
    for group in progress(groups, "measuring the sensitivity of groups of layers"):
        # Harm is divided by the time saved. Each layer has a fixed cost too: a launch and two conversions.
        worth = conversion.share_of_work(group) + 1 / len(groups)
        harm[group[0]] = gate.quick_loss(conversion.trial(group)) / worth
    return sorted(groups, key=lambda group: -harm[group[0]])


def _counts_to_spare(conversion: Conversion, groups: list[list[str]]) -> list[int]:
    shares = [conversion.share_of_work(group) for group in groups]
    allowed = [count for count in range(1, len(groups)) if sum(shares[count:]) >= _LEAST_SHARE * sum(shares)]
    return [count for count in allowed if count.bit_count() == 1 or count == allowed[-1]]
