"""The rivals' Triton Python models. Each takes requests of one picture, which is what the clients send."""

import gc
import json
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import triton_python_backend_utils as triton

from benchmarks import rival_steps
from benchmarks.rival_steps import NETWORK_PARAMETER, SIDE_PARAMETER, SOURCE_SIZE
from boxwright.devices import open_workspace
from boxwright.geometry import place
from boxwright.manifest import CANDIDATES, PIXELS, read_manifest
from boxwright_client import contract

# A COCO image has about this many detections.
_USUAL_DETECTIONS = 6


class _Step:
    def initialize(self, args: dict[str, str]) -> None:
        cv2.setNumThreads(1)  # the instances use every core between them
        self._side = int(_parameter(args, SIDE_PARAMETER))
        gc.freeze()  # as our backend does


class TunedPreprocess(_Step):
    def execute(self, requests: list[Any]) -> list[Any]:
        results = (
            rival_steps.preprocess_to_bytes(_input(r, contract.IMAGE)[0, 0], self._side) for r in requests
        )
        return [_response({PIXELS: pixels, SOURCE_SIZE: size}) for pixels, size in results]


class TunedEngine:
    """Replays the graph that `build` prepares, with the engine that Boxwright would."""

    def initialize(self, args: dict[str, str]) -> None:
        folder = Path(_parameter(args, NETWORK_PARAMETER))
        self._workspace = open_workspace(read_manifest(folder), folder)
        self._workspace.close()  # frees the decoder, which this has no use for
        self._whole = place(self._workspace.detector.recipe, 1, 1)
        gc.freeze()

    def execute(self, requests: list[Any]) -> list[Any]:
        images = len(requests)
        self._workspace.write(PIXELS, [_input(request, PIXELS)[0] for request in requests])
        self._workspace.infer([self._whole] * images, [contract.Parameters()] * images)
        return [_response({CANDIDATES: rows[None]}) for rows in self._workspace.read(CANDIDATES, images)]


class TunedPostprocess(_Step):
    def execute(self, requests: list[Any]) -> list[Any]:
        inputs = ((_input(r, CANDIDATES), _input(r, SOURCE_SIZE)) for r in requests)
        return [_response(rival_steps.postprocess_candidates(*each, self._side)) for each in inputs]


class Nothing:
    """Returns five outputs of the usual size that mean nothing."""

    def initialize(self, args: dict[str, str]) -> None:
        self._outputs = {
            contract.NUM_DETS: np.full((1, 1), _USUAL_DETECTIONS, np.int32),
            contract.DET_BOXES: np.zeros((1, _USUAL_DETECTIONS, 4), np.float32),
            contract.DET_SCORES: np.zeros((1, _USUAL_DETECTIONS), np.float32),
            contract.DET_CLASSES: np.zeros((1, _USUAL_DETECTIONS), np.int32),
            contract.IMAGE_SIZE: np.zeros((1, 2), np.int32),
        }
        gc.freeze()

    def execute(self, requests: list[Any]) -> list[Any]:
        return [_response(self._outputs) for _ in requests]


def _parameter(args: dict[str, str], name: str) -> str:
    return str(json.loads(args["model_config"])["parameters"][name]["string_value"])


def _input(request: Any, name: str) -> Any:
    return triton.get_input_tensor_by_name(request, name).as_numpy()


def _response(arrays: dict[str, Any]) -> Any:
    return triton.InferenceResponse([triton.Tensor(name, array) for name, array in arrays.items()])
