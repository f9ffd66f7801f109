"""One FP32 model, and the mixes of precision that can be made from it."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from boxwright.manifest import RoiAlign
from boxwright_client.pixel_values import Pixels
from boxwright_tools.building.graphs.onnx_file import normalised
from boxwright_tools.building.precision import cpu_inference, half_policy, layers, quantisation
from boxwright_tools.building.precision.calibration import calibrate
from boxwright_tools.building.precision.half import constants_for, emulated, soften_attention_masks, to_half
from boxwright_tools.building.precision.options import PrecisionOptions
from boxwright_tools.repository.prepared_model import Prepared


class Conversion:
    """Converts chosen layers of a model. `reducible` names those that may be chosen, in running order."""

    def __init__(self, prepared: Prepared, options: PrecisionOptions, pictures: Iterable[Pixels]) -> None:
        self._options = options
        self._fp32 = _tidied(prepared, options.quantises)
        graphs = self._fp32.graphs
        self._pinned = layers.matching(options.keep_fp32, graphs.values(), "--keep-fp32")
        unquantised = layers.matching(options.keep_fp16, graphs.values(), "--keep-fp16")
        self._surveys = cpu_inference.survey(self._fp32, pictures)
        self._out_of_range = [
            name for file in graphs for name in half_policy.out_of_range(graphs[file], self._surveys[file])
        ]
        self._work = {
            layer.name: layers.multiplications(layer, self._surveys[file])
            for file, graph in graphs.items()
            for layer in layers.layers_of(graph)
            if layer.output[0] in self._surveys[file]
        }
        able = quantisation.quantisable if options.quantises else layers.layers_of
        reducible = self._work.keys() - {*self._pinned, *unquantised, *self._out_of_range}
        self.reducible = [
            node.name for graph in graphs.values() for node in able(graph) if node.name in reducible
        ]
        self._limits: dict[str, dict[str, float]] = {}

    @property
    def layer_count(self) -> int:
        return len(self._work)

    def share_of_work(self, names: Iterable[str]) -> float:
        return sum(self._work[name] for name in names) / max(1, sum(self._work.values()))

    def held_back_by_range(self) -> list[str]:
        """The nodes that stay in FP32 only because their values are out of FP16's range."""
        otherwise_half: set[str] = set()
        for file, graph in self._fp32.graphs.items() if self._out_of_range else ():
            types, survey = layers.element_types(graph), self._surveys[file]
            otherwise_half |= half_policy.choose_half(graph, types, survey, self._pinned, self._half_ports())
        return [name for name in self._out_of_range if name in otherwise_half]

    def calibrate(self, images: Sequence[Path]) -> None:
        inputs = {
            file: list(dict.fromkeys(layer.input[0] for layer in quantisation.quantisable(graph)))
            for file, graph in self._fp32.graphs.items()
        }
        self._limits = calibrate(self._fp32, inputs, images, self._options.method)

    def mix(self, reduced: Collection[str]) -> Prepared:
        """The model with these layers reduced. The other `reducible` ones are one precision higher."""
        keep_fp32 = {*self._pinned, *self._out_of_range}
        if not self._options.quantises:
            keep_fp32 |= set(self.reducible).difference(reduced)
        ports = self._half_ports()
        graphs = {}
        for file, graph in self._quantised(reduced).graphs.items():
            types = layers.element_types(graph)
            chosen = half_policy.choose_half(graph, types, self._surveys[file], keep_fp32, ports)
            graphs[file] = to_half(graph, types, chosen, ports)
        first = next(iter(graphs.values()))  # a network with further shapes has no other
        constants = {file: constants_for(first, shape) for file, shape in self._fp32.constants.items()}
        return replace(self._fp32, graphs=graphs, constants=constants)

    def trial(self, reduced: Collection[str]) -> Prepared:
        """A model for the CPU in which only these layers are reduced, to measure the harm that they do."""
        return self._quantised(reduced) if self._options.quantises else for_cpu(self.mix(reduced))

    def _quantised(self, names: Collection[str]) -> Prepared:
        if not self._options.quantises:
            return self._fp32
        fp8 = self._options.precision == "fp8"
        graphs = self._fp32.graphs.items()
        return replace(
            self._fp32,
            graphs={file: quantisation.quantised(g, names, self._limits[file], fp8) for file, g in graphs},
        )

    def _half_ports(self) -> set[str]:
        """The tensors to pass between graphs in FP16: RoIAlign's large inputs and outputs, all or none."""
        steps = [step for step in self._fp32.manifest.steps if isinstance(step, RoiAlign)]
        ports = {name for step in steps for name in (*step.features, step.output)}
        peaks = (survey[name].peak for survey in self._surveys.values() for name in ports & survey.keys())
        nodes = (node for graph in self._fp32.graphs.values() for node in graph.graph.node)
        pinned = any(node.name in self._pinned and not ports.isdisjoint(node.output) for node in nodes)
        return set() if pinned or max(peaks, default=0) > half_policy.LARGEST_SAFE else ports


def for_cpu(prepared: Prepared) -> Prepared:
    """A copy for ONNX Runtime that rounds its FP16 tensors as a GPU would."""
    graphs = {file: emulated(graph, layers.element_types(graph)) for file, graph in prepared.graphs.items()}
    constants = {file: emulated(shape, {}) for file, shape in prepared.constants.items()}
    return replace(prepared, graphs=graphs, constants=constants)


def _tidied(prepared: Prepared, for_quantising: bool) -> Prepared:
    graphs = {}
    taken: set[str] = set()
    for file, graph in prepared.graphs.items():
        graphs[file] = normalised(quantisation.with_recent_opset(graph) if for_quantising else graph)
        layers.name_nodes(graphs[file], Path(file).stem, taken)
        soften_attention_masks(graphs[file])
    return replace(prepared, graphs=graphs)
