"""A batch on the GPU. Work is queued on one stream, and the host waits only for results."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from boxwright.cuda.decoding.decoder import Decoder, DevicePicture
from boxwright.cuda.engines.network import CudaNetwork
from boxwright.cuda.handoff import Handoff
from boxwright.cuda.kernels.letterbox import NO_PICTURE, Letterbox
from boxwright.cuda.kernels.masks import MaskEncoder
from boxwright.cuda.kernels.select import FinalSelect
from boxwright.cuda.memory import DeviceArray
from boxwright.cuda.stage_clock import StageClock
from boxwright.cuda.stream import Stream
from boxwright.cuda.turns import Turns
from boxwright.geometry import Placement, place
from boxwright.manifest import CANDIDATES, PIXELS, Manifest, Stage
from boxwright.pictures import Picture, within_budget
from boxwright.refusal import RefusalError
from boxwright.wiring import ports
from boxwright.workspace import ForeignTensor, Kept, Workspace
from boxwright_client.contract import Thresholds
from boxwright_client.errors import BoxwrightError

# A smaller batch means a light load, where waiting for the decoder before the network only adds latency.
_IMAGES_WORTH_A_TURN = 8


class CudaWorkspace(Workspace):
    _decodes_alone = True
    _enough_for_a_run = math.inf

    def __init__(self, manifest: Manifest, folder: Path, stage: Stage, gpu_index: int) -> None:
        super().__init__(manifest)
        self.stream = stream = Stream(gpu_index)
        self._clock = StageClock(stream, self._stage_seconds)
        detector, slots = self.detector, self.serving.max_batch
        given = {"postprocess": detector.outputs[:1], "masks": detector.outputs[1:]}.get(
            stage, [detector.pixels]
        )
        self.tensors = {spec.name: stream.zeros((slots, *spec.shape), spec.dtype) for spec in given}
        self._decoder: Decoder | None = None
        if stage in ("fused", "preprocess"):
            self._decoder = Decoder(
                stream, self.serving.limits.decode_budget_bytes, slots, self._decodes_alone
            )
            self._letterbox = Letterbox(stream, detector.recipe, self.tensors[PIXELS])
        if stage in ("fused", "engine"):
            self._open_network(manifest, folder)
        if stage in ("fused", "postprocess"):
            self._select = FinalSelect(stream, self.tensors[CANDIDATES], detector.nms)
        if stage in ("fused", "masks") and detector.masks:
            self._masks = MaskEncoder(stream, detector.masks, detector.recipe, self.tensors)
        has_rivals = self.serving.layout == "fused" and self.serving.instances.get("fused", 1) > 1
        self._turns = Turns(folder, gpu_index) if has_rivals and not self.serving.has_hub else None
        self._handoff: Handoff | None = None
        if stage != "fused":
            outputs = self.tensors.keys() & {spec.name for spec in ports(manifest, stage).outputs}
            self._handoff = Handoff(stream, self.serving, self.tensors, outputs)

    @property
    def stage_seconds(self) -> dict[str, float]:
        self.stream.activate()
        self._clock.add_up()
        return self._stage_seconds

    def preprocess(self, pictures: Sequence[Picture]) -> list[Placement | RefusalError]:
        assert self._decoder is not None
        self.stream.activate()
        outcomes: list[Placement | RefusalError] = []
        budget = self.serving.limits.decode_budget_bytes
        for run in within_budget(pictures, budget, self._enough_for_a_run, self._decoder.engines):
            if run.start:
                self._finish()  # the last run's pictures are about to be overwritten
            self._clock.begin("decode")
            sources = []
            for decoded in self._decoder.decode(pictures[run]):
                if isinstance(decoded, DevicePicture):
                    placement = place(self.detector.recipe, decoded.height, decoded.width)
                    sources.append((decoded.pointer, placement))
                    outcomes.append(placement)
                else:
                    sources.append(NO_PICTURE)
                    outcomes.append(decoded)
            self._clock.begin("letterbox")
            self._letterbox.run(sources, run.start)
        self.decoder_fallbacks += self._decoder.fallbacks
        self._decoder.fallbacks = 0
        return outcomes

    def turn(self, images: int) -> AbstractContextManager[None]:
        if self._turns is None or images < _IMAGES_WORTH_A_TURN:
            return nullcontext()
        self._finish()  # decoding takes no turn, so that it overlaps another worker's network
        return self._turns.take()

    def infer(self, placements: Sequence[Placement], thresholds: Sequence[Thresholds]) -> None:
        self._clock.begin("network")
        self.network.run(placements, thresholds)

    def select(self, thresholds: Sequence[Thresholds]) -> list[Kept]:
        self._clock.begin("select")
        self._select.run(thresholds)
        self._finish()
        return self._select.results(len(thresholds))

    def masks(self, kept: Sequence[Kept], placements: Sequence[Placement]) -> list[list[bytes]]:
        self._clock.begin("masks")
        encoded = self._masks.encode(kept, placements)
        self._finish()
        return encoded

    def load(self, name: str, parts: Sequence[ForeignTensor]) -> None:
        assert self._handoff is not None
        self.stream.activate()
        self._handoff.receive(name, [part.as_numpy() for part in parts])

    def export(self, names: Sequence[str], spans: Sequence[slice]) -> list[dict[str, object]]:
        assert self._handoff is not None
        self._clock.begin("")
        sent = [self._handoff.send(name, spans) for name in names]
        self._finish()
        return [dict(zip(names, values, strict=True)) for values in zip(*sent, strict=True)]

    def is_usable(self) -> bool:
        return self.stream.is_usable()

    def close(self) -> None:
        if self._decoder:
            self._decoder.close()
        if self._turns:
            self._turns.close()

    def _finish(self) -> None:
        self._clock.wait(add_up=False)
        if self._handoff:
            self._handoff.release()

    def _open_network(self, manifest: Manifest, folder: Path) -> None:
        self.network = CudaNetwork(self.stream, manifest, folder, self.tensors)
        self._check_outputs(self.tensors)

    def _check_outputs(self, tensors: Mapping[str, DeviceArray]) -> None:
        """The kernels trust these shapes."""
        for spec in self.detector.outputs:
            array = tensors.get(spec.name)
            if array is None or (array.dtype.name, array.shape[1:]) != (spec.dtype, spec.shape):
                raise BoxwrightError(f"the network does not give the {spec} of its manifest: build it again")
