"""Compares a new engine with what ONNX Runtime makes of the same graph, at each batch size.

Each of a network's graphs is compared alone, on the inputs that the CPU gives it for the trial photos.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from msgspec.structs import replace
from numpy.typing import NDArray

from boxwright.cpu.letterbox import letterbox
from boxwright.cpu.network import Arrays, CpuNetwork, open_session, run_session
from boxwright.cuda.driver import OutOfMemoryError
from boxwright.cuda.engines.differences import detector_differences, tensor_differences
from boxwright.cuda.engines.execution import Engine, TensorContext
from boxwright.cuda.engines.network import CudaNetwork
from boxwright.cuda.engines.plan_cache import CachedEngine
from boxwright.cuda.engines.plans import batch_limit, step_batch_sizes
from boxwright.cuda.engines.shapes import made_up_inputs
from boxwright.cuda.stream import CudaStream
from boxwright.geometry import place
from boxwright.graph_files import GraphFiles
from boxwright.manifest import CANDIDATES, Detector, Graph, Manifest, Plan, Select
from boxwright.photos import PHOTO_FILES
from boxwright.photos.lettering import text_pictures
from boxwright.pictures import decode_picture
from boxwright.refusal import RefusalError
from boxwright_client.contract import Parameters
from boxwright_client.errors import BoxwrightError

# Each is the difference that is allowed, and a factor. A sensitive graph may instead differ by that factor
# times the effect of faint noise in its inputs and weights. FP32 is allowed as much as FP16, because TensorRT
# multiplies it in TF32. docs/validation.md has the measurements.
_TOLERANCE, _QUANTISED_TOLERANCE = (0.08, 1), (0.3, 2)
_NOISE_SHARE, _NOISE_DRAWS = 1 / 256, 3
_RANKING_OPERATORS = {"TopK", "NonMaxSuppression", "NonZero", "Compress", "Unique"}
_RANDOM_OPERATORS = ("Random", "Bernoulli", "Multinomial")  # by how their names start
_TENSOR_BATCH = 3
# With no threshold, a two-stage network's later graphs get boxes to work on.
_EVERYTHING = Parameters(score_threshold=0.0)

_Measure = Callable[[Arrays, Arrays], dict[str, float]]


class NoReferenceError(BoxwrightError):
    """Nothing can be said of the engine, as when its graph has a plugin's operator."""


class EngineComparison(NamedTuple):
    """The output that came nearest to its tolerance, or went furthest past it, at one batch size."""

    batch: int
    output: str
    difference: float
    tolerance: float

    @property
    def agrees(self) -> bool:
        return self.difference <= self.tolerance

    def share_of_tolerance(self) -> float:
        return self.difference / self.tolerance

    def __str__(self) -> str:
        return (
            f"at batch {self.batch}, {self.output!r} differs from ONNX Runtime's by {self.difference:.2g}, "
            f"and {self.tolerance:.2g} is allowed"
        )


def compare_engine(
    manifest: Manifest, folder: Path, step: Graph, built: CachedEngine, gpu_index: int
) -> Iterator[EngineComparison]:
    stream = CudaStream(gpu_index)
    engine, graph = Engine(built, manifest.builder), GraphFiles.of(folder, step).load()
    if not isinstance(detector := manifest.model, Detector):
        return _compare_tensors(manifest, folder, step, graph, TensorContext(stream, engine))
    stages = [stage.model for stage in detector.stages]
    detector = next(each for each in (*detector.in_each_shape(), *stages) if step in each.network)
    rows = {CANDIDATES, *(each.candidates for each in detector.network if isinstance(each, Select))}
    reference = _Reference(
        graph,
        partial(_photo_inputs, manifest, detector, folder, step, graph),
        lambda expected, found: detector_differences(_first_slot(expected), _first_slot(found), rows),
    )
    alone = replace(detector, network=(step,))
    return _compare_batches(stream, alone, engine, step_batch_sizes(manifest, step), reference)


class _Reference:
    """A graph's inputs, ONNX Runtime's outputs for each, and how far from those an engine's may be."""

    def __init__(
        self, graph: onnx.ModelProto, make_inputs: Callable[[], list[Arrays]], measure: _Measure
    ) -> None:
        self._graph, self._measure = graph, measure
        operators = _operators(graph)
        if any(name.startswith(_RANDOM_OPERATORS) for name in operators):
            raise NoReferenceError("it draws random numbers")
        is_quantised = "DequantizeLinear" in operators
        self._tolerance, self._noise_factor = _QUANTISED_TOLERANCE if is_quantised else _TOLERANCE
        try:
            session = open_session(graph.SerializeToString())
            wanted = [port.name for port in session.get_inputs()]
            self.inputs = [{name: each[name] for name in wanted} for each in make_inputs()]
            self._outputs = [run_session(session, each) for each in self.inputs]
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise NoReferenceError(
                f"ONNX Runtime cannot run it ({' '.join(str(error).split()):.200})"
            ) from error

    def judge(self, batch: int, outputs: Iterable[tuple[int, Arrays]]) -> EngineComparison:
        """`outputs` are an engine's, each with the number of its input."""
        worst: dict[str, dict[int, float]] = defaultdict(dict)
        for number, found in outputs:
            for name, difference in self._measure(self._outputs[number], found).items():
                worst[name][number] = max(difference, worst[name].get(number, 0))
        comparisons = (each for name in worst for each in self._judge_output(batch, name, worst[name]))
        return max(comparisons, key=EngineComparison.share_of_tolerance)

    def _judge_output(
        self, batch: int, name: str, differences: Mapping[int, float]
    ) -> list[EngineComparison]:
        def compared(number: int, noise_from: Iterable[int]) -> EngineComparison:
            tolerance = self._tolerance
            if differences[number] > tolerance:
                noise = max(draw[other][name] for other in noise_from for draw in self._noise)
                tolerance = max(tolerance, self._noise_factor * noise)
            return EngineComparison(batch, name, differences[number], tolerance)

        comparisons = {number: compared(number, [number]) for number in differences}
        # Rounding may tip a close choice that the noise did not. So the worst input gets every input's noise.
        unluckiest = max(comparisons, key=lambda number: comparisons[number].share_of_tolerance())
        if not comparisons[unluckiest].agrees:
            comparisons[unluckiest] = compared(unluckiest, range(len(self.inputs)))
        return list(comparisons.values())

    @cached_property
    def _noise(self) -> list[list[dict[str, float]]]:
        """How far faint noise moves ONNX Runtime's own outputs: for each draw, and each input."""
        random, draws = np.random.default_rng(0), []
        for _ in range(_NOISE_DRAWS):
            session = open_session(_with_noisy_weights(self._graph, random))
            noisy = ({name: _noisy(values, random) for name, values in each.items()} for each in self.inputs)
            draws.append(list(map(self._measure, self._outputs, map(partial(run_session, session), noisy))))
        return draws


def _compare_batches(
    stream: CudaStream, detector: Detector, engine: Engine, sizes: Sequence[int], reference: _Reference
) -> Iterator[EngineComparison]:
    for size in sizes:
        try:
            yield reference.judge(size, _run_batches(stream, detector, engine, size, reference.inputs))
        except OutOfMemoryError:
            if size == 1:
                raise
            return  # a runner takes smaller batches on such a GPU


def _run_batches(
    stream: CudaStream, detector: Detector, engine: Engine, size: int, inputs: Sequence[Arrays]
) -> Iterator[tuple[int, Arrays]]:
    """Runs the engine as a lane does, until every slot and every input has been used."""
    tensors = {name: stream.zeros((size, *each.shape[1:]), each.dtype) for name, each in inputs[0].items()}
    (step,) = detector.network
    assert isinstance(step, Graph)
    network = CudaNetwork(stream, detector, {step: engine}, [size], tensors)
    for start in range(0, len(inputs), size):
        numbers = [(start + slot) % len(inputs) for slot in range(size)]
        for slot, number in enumerate(numbers):
            for name, values in inputs[number].items():
                stream.upload(tensors[name].slot(slot), values)
        network.replay(size)
        for slot, number in enumerate(numbers):
            yield number, {name: stream.download(tensors[name], 1, slot) for name in engine.outputs}


def _compare_tensors(
    manifest: Manifest, folder: Path, step: Graph, graph: onnx.ModelProto, context: TensorContext
) -> Iterator[EngineComparison]:
    limit = batch_limit(manifest, step)
    batches = sorted({1, min(_TENSOR_BATCH, limit or 1)})
    reference = _Reference(
        graph,
        lambda: [made_up_inputs(graph, limit, manifest.builder, batch) for batch in batches],
        partial(tensor_differences, ranks=not _RANKING_OPERATORS.isdisjoint(_operators(graph))),
    )
    for number, inputs in enumerate(reference.inputs):
        try:
            outputs = context.run([{name: np.atleast_1d(each) for name, each in inputs.items()}])
        except RefusalError as error:
            raise NoReferenceError(f"it does not take a made-up input ({error})") from error
        yield reference.judge(batches[number], [(number, outputs)])


def _photo_inputs(
    manifest: Manifest, detector: Detector, folder: Path, step: Graph, graph: onnx.ModelProto
) -> list[Arrays]:
    earlier = detector.network[: detector.network.index(step)]
    if any(isinstance(each, Plan) for each in earlier):  # which the CPU cannot run
        return [made_up_inputs(graph, 1, manifest.builder)]
    network, recipe = CpuNetwork(replace(detector, network=earlier), folder), detector.recipe
    is_reader = detector.task == "text"
    photos = text_pictures() if is_reader else [decode_picture(file.read_bytes()) for file in PHOTO_FILES]
    return [
        network.run_one(letterbox(photo, recipe), place(recipe, *photo.shape[:2]).window, _EVERYTHING)
        for photo in photos
    ]


def _operators(graph: onnx.ModelProto) -> set[str]:
    nodes = [*graph.graph.node, *(node for function in graph.functions for node in function.node)]
    for node in nodes:  # it grows by the branches' and the loops' own
        nodes += [inner for attribute in node.attribute for inner in attribute.g.node]
    return {node.op_type for node in nodes}


def _first_slot(tensors: Arrays) -> Arrays:
    return {name: values[0] for name, values in tensors.items()}


def _with_noisy_weights(graph: onnx.ModelProto, random: np.random.Generator) -> bytes:
    """A copy of the graph with faint noise in its weights, which stands for rounding in every layer."""
    noisy = onnx.ModelProto()
    noisy.CopyFrom(graph)
    constants = (attribute.t for node in noisy.graph.node for attribute in node.attribute)
    for weight in (*noisy.graph.initializer, *constants):
        if len(weight.dims) > 1 and weight.data_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16):
            values = _noisy(onnx.numpy_helper.to_array(weight), random)
            weight.CopyFrom(onnx.numpy_helper.from_array(values, weight.name))
    return bytes(noisy.SerializeToString())


def _noisy(values: NDArray[Any], random: np.random.Generator) -> NDArray[Any]:
    """Adds noise of about one grey level. Whole numbers may be classes, sizes or indices, so they stay."""
    if values.dtype == np.uint8:
        return np.asarray((values + random.integers(-1, 2, values.shape)).clip(0, 255), np.uint8)
    if values.dtype.kind != "f":
        return values
    factors = 1 + _NOISE_SHARE * (2 * random.random(values.shape, np.float32) - 1)
    return np.where(values == values.round(), values, values * factors).astype(values.dtype)
