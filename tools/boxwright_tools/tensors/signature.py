"""The tensors that a graph or an engine takes and gives."""

from typing import NamedTuple

from msgspec.structs import replace

from boxwright.manifest import TensorSpec
from boxwright_client.errors import BoxwrightError

# What both Triton's Python backend and NumPy can carry.
_DTYPES = frozenset(
    {"bool", "bytes", "float16", "float32", "float64"}
    | {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
)


class Signature(NamedTuple):
    """Whole shapes, any batch axis included."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    def may_batch(self) -> bool:
        """Whether every tensor leads with a side that varies."""
        return all(spec.shape[:1] == (-1,) for spec in self.inputs + self.outputs)

    def as_served(self, batched: bool) -> "Signature":
        """Shapes as a manifest holds them, with no batch axis."""
        first = int(batched)
        return Signature(
            *(tuple(replace(spec, shape=spec.shape[first:]) for spec in specs) for specs in self)
        )

    def check_servable(self, source: str) -> None:
        if not (self.inputs and self.outputs):
            raise BoxwrightError(f"{source} needs at least one input and one output to be served")
        for spec in self.inputs + self.outputs:
            if spec.dtype not in _DTYPES:
                raise BoxwrightError(
                    f"tensor {spec.name!r} of {source} is {spec.dtype}, which Triton's Python backend "
                    "cannot carry: export it as float32 or float16"
                )


def describe(spec: TensorSpec) -> str:
    return f"{spec.name} {spec.dtype} {list(spec.shape)}"
