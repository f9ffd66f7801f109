"""Mixed precision: gives up the most sensitive layers until the budget holds."""

import math
from typing import NamedTuple

from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.precision import samples
from boxwright_tools.building.precision.accuracy_gate import Gate
from boxwright_tools.building.precision.conversion import Conversion, for_cpu
from boxwright_tools.console import log
from boxwright_tools.repository.prepared_model import Prepared

# Neighbouring layers are tried together, so that the cost does not grow with a network's depth.
_MOST_GROUPS = 32
# With less of the reducible work than this, the model would not be what its precision says.
_LEAST_SHARE = 0.5


class Mix(NamedTuple):
    prepared: Prepared
    reduced: list[str]
    loss: float


def within_budget(conversion: Conversion, gate: Gate, precision: str) -> Mix:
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


def _judged(conversion: Conversion, gate: Gate, reduced: list[str], doing: str) -> Mix:
    prepared = conversion.mix(reduced)
    return Mix(prepared, reduced, gate.loss(for_cpu(prepared), doing))


def _most_harmful_first(conversion: Conversion, gate: Gate) -> list[list[str]]:
    names = conversion.reducible
    size = max(1, math.ceil(len(names) / _MOST_GROUPS))
    groups = [names[start : start + size] for start in range(0, len(names), size)]
    harm = {}
    for group in samples.progress(groups, "measuring the sensitivity of groups of layers"):
        # Harm for the speed that it buys. Even a layer with no work costs a launch and two conversions.
        worth = conversion.share_of_work(group) + 1 / len(groups)
        harm[group[0]] = gate.quick_loss(conversion.trial(group)) / worth
    return sorted(groups, key=lambda group: -harm[group[0]])


def _counts_to_spare(conversion: Conversion, groups: list[list[str]]) -> list[int]:
    shares = [conversion.share_of_work(group) for group in groups]
    allowed = [count for count in range(1, len(groups)) if sum(shares[count:]) >= _LEAST_SHARE * sum(shares)]
    return [count for count in allowed if count.bit_count() == 1 or count == allowed[-1]]
