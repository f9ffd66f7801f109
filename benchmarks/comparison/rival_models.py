"""The rivals' Triton Python models. Each takes requests of one picture, which is what the clients send."""

import gc
import json
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import triton_python_backend_utils as triton

from boxwright_client import contract
from comparison import usual_steps
from comparison.bare_work import open_bare_work
from comparison.names import NETWORK_FOLDER, SIDE_PARAMETER, SOURCE_SIZE, STOCK_INPUT, STOCK_OUTPUT

# A COCO image has about this many detections.
_USUAL_DETECTIONS = 6


class _BaselineStep:
    def initialize(self, args: dict[str, str]) -> None:
        cv2.setNumThreads(1)  # the instances use every core between them
        self._side = int(json.loads(args["model_config"])["parameters"][SIDE_PARAMETER]["string_value"])


class Preprocess(_BaselineStep):
    def execute(self, requests: list[Any]) -> list[Any]:
        results = (usual_steps.preprocess(_input(r, contract.IMAGE)[0, 0], self._side) for r in requests)
        return [_response({STOCK_INPUT: tensor, SOURCE_SIZE: size}) for tensor, size in results]


class Postprocess(_BaselineStep):
    def execute(self, requests: list[Any]) -> list[Any]:
        return [
            _response(usual_steps.postprocess(_input(r, STOCK_OUTPUT), _input(r, SOURCE_SIZE), self._side))
            for r in requests
        ]


class Bound:
    """Decodes, runs the engine, and returns five outputs of the usual size that mean nothing."""

    def initialize(self, args: dict[str, str]) -> None:
        folder = Path(args["model_repository"], args["model_version"], NETWORK_FOLDER)
        self._work = open_bare_work(folder, starts_hub=args["model_instance_name"].endswith("_0_0"))
        self._outputs = {
            contract.NUM_DETS: np.full((1, 1), _USUAL_DETECTIONS, np.int32),
            contract.DET_BOXES: np.zeros((1, _USUAL_DETECTIONS, 4), np.float32),
            contract.DET_SCORES: np.zeros((1, _USUAL_DETECTIONS), np.float32),
            contract.DET_CLASSES: np.zeros((1, _USUAL_DETECTIONS), np.int32),
            contract.IMAGE_SIZE: np.zeros((1, 2), np.int32),
        }
        gc.freeze()  # as our backend does

    def execute(self, requests: list[Any]) -> list[Any]:
        self._work([_input(request, contract.IMAGE)[0, 0] for request in requests])
        return [_response(self._outputs) for _ in requests]


def _input(request: Any, name: str) -> Any:
    return triton.get_input_tensor_by_name(request, name).as_numpy()


def _response(arrays: dict[str, Any]) -> Any:
    return triton.InferenceResponse([triton.Tensor(name, array) for name, array in arrays.items()])
