"""The only module that imports Triton's Python API."""

import gc
import json
import math
import os
import threading
import time
import traceback
from collections import Counter
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import triton_python_backend_utils as triton

from boxwright.manifest import Manifest, Stage, Tensors, read_manifest
from boxwright.pipeline import Found
from boxwright.refusal import RefusalError
from boxwright.serving.detector import DetectorHandler
from boxwright.serving.jobs import Handler, Job, Reply
from boxwright.serving.metrics import Metrics
from boxwright.serving.relayed import RelayedHandler
from boxwright.serving.replies import all_outputs
from boxwright.serving.tensors import TensorsHandler, open_runner
from boxwright.wiring import SERVED_NAME_PARAMETER, STAGE_PARAMETER
from boxwright.workspace import open_workspace
from boxwright_client.errors import BoxwrightError

_HOUSEKEEPING_INTERVAL_S = 0.25
# Asking whether a request is cancelled is a round trip to Triton, dearer than a quick model's answer.
# Such a model asks about a batch's oldest request, and about the rest only if that one is cancelled.
_WORTH_CANCELLING_S = 0.005


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        _check_numpy_round_trip()
        config = json.loads(args["model_config"])
        parameters = config["parameters"]
        folder = Path(args["model_repository"]) / args["model_version"]
        manifest = read_manifest(folder)
        gpu_index = int(args["model_instance_device_id"]) if args["model_instance_kind"] == "GPU" else 0
        first_group = config["instance_group"][0]["name"]
        favoured = args["model_instance_name"] in (first_group, f"{first_group}_0")
        stage = parameters[STAGE_PARAMETER]["string_value"]
        self._handler = _open_handler(manifest, folder, stage, gpu_index, favoured)
        self._handler.warm_up()
        self._metrics = _open_metrics(parameters[SERVED_NAME_PARAMETER]["string_value"])
        self._refusals: Counter[str] = Counter()
        self._seconds_a_request = math.inf
        self._busy = threading.Lock()
        self._stopping = threading.Event()
        self._max_batch_seconds = manifest.serving.limits.max_batch_seconds
        self._batch_started = self._published = time.monotonic()
        self._housekeeper = threading.Thread(target=self._keep_house, daemon=True)
        self._housekeeper.start()
        # Spares each full collection the walk over everything that start-up imported.
        gc.freeze()

    def execute(self, requests: list[Any]) -> list[Any]:
        self._batch_started = time.monotonic()
        with self._busy:
            try:
                responses = self._answer(requests)
            except Exception:
                responses = self._fail(requests)
            if self._batch_started - self._published > 2 * _HOUSEKEEPING_INTERVAL_S:
                self._publish()
        return responses

    def finalize(self) -> None:
        self._stopping.set()
        self._housekeeper.join()
        self._publish()
        self._handler.close()

    def _answer(self, requests: list[Any]) -> list[Any]:
        ask = self._seconds_a_request > _WORTH_CANCELLING_S or (
            len(requests) > 1 and requests[0].is_cancelled()
        )
        jobs = [None if ask and request.is_cancelled() else _to_job(request) for request in requests]
        live = [job for job in jobs if job]
        replies = iter(self._handler.handle(live) if live else ())
        if live:
            self._seconds_a_request = (time.monotonic() - self._batch_started) / len(live)
        return [
            self._respond(job, next(replies)) if job else _error("the request was cancelled", "CANCELLED")
            for job in jobs
        ]

    def _respond(self, job: Job, reply: Reply) -> Any:
        if isinstance(reply, RefusalError):
            self._refusals[reply.cause] += 1
            return _error(str(reply), "INVALID_ARG")
        return _response(reply, job.outputs)

    def _fail(self, requests: list[Any]) -> list[Any]:
        """An exception that escaped would show clients its traceback, paths included."""
        triton.Logger.log_error(traceback.format_exc())
        if not self._handler.is_usable():
            _end_worker("its CUDA context is lost")
        return [_error("the model failed on this batch; see the server's log", "INTERNAL") for _ in requests]

    def _keep_house(self) -> None:
        """Publishes metrics while the worker is idle, and ends it if it is stuck or its hub is gone."""
        while not self._stopping.wait(_HOUSEKEEPING_INTERVAL_S):
            if isinstance(self._handler, RelayedHandler) and self._handler.has_lost_its_hub():
                _end_worker("its hub has ended")
            if self._busy.acquire(blocking=False):
                try:
                    self._publish()
                finally:
                    self._busy.release()
            elif time.monotonic() - self._batch_started > self._max_batch_seconds:
                _end_worker(f"a batch has taken over {self._max_batch_seconds} s")

    def _publish(self) -> None:
        tally = self._handler.take_tally()
        if self._metrics:
            self._metrics.publish(tally, self._refusals)
        self._refusals.clear()
        self._published = time.monotonic()


def _open_handler(manifest: Manifest, folder: Path, stage: Stage, gpu_index: int, favoured: bool) -> Handler:
    if isinstance(manifest.model, Tensors):
        return TensorsHandler(manifest.model, open_runner(manifest, folder, gpu_index))
    rehearse = _rehearse if manifest.serving.device == "gpu" else None
    if manifest.serving.has_hub:
        return RelayedHandler(manifest, folder, gpu_index, favoured, rehearse)
    return DetectorHandler(open_workspace(manifest, folder, stage, gpu_index), stage, rehearse)


def _open_metrics(model: str) -> Metrics | None:
    try:
        return Metrics(triton, model)
    except (triton.TritonModelException, AttributeError) as error:  # Triton before 24.08 has no histograms.
        triton.Logger.log_warn(f"{model} serves without Boxwright's metrics: {error}")
        return None


def _check_numpy_round_trip() -> None:
    """A stub built for NumPy 1 mangles tensors under NumPy 2, and reports nothing."""
    sent = np.arange(6, dtype=np.float32).reshape(2, 3)
    # Going through DLPack makes the stub build the array anew, as it does for a request's inputs.
    received = triton.Tensor.from_dlpack("probe", triton.Tensor("probe", sent).to_dlpack()).as_numpy()
    if not np.array_equal(received, sent):
        raise BoxwrightError(
            f"this Triton corrupts tensors under NumPy {np.__version__}: install 'numpy<2' beside it"
        )


def _to_job(request: Any) -> Job:
    inputs = {tensor.name(): tensor for tensor in request.inputs()}
    return Job(inputs, request.parameters(), request.requested_output_names())


def _response(arrays: Mapping[str, Any], wanted: Container[str]) -> Any:
    return triton.InferenceResponse(
        [triton.Tensor(name, value) for name, value in arrays.items() if name in wanted]
    )


def _rehearse(found: Found) -> None:
    arrays = all_outputs([found])
    _response(arrays, arrays)


def _error(message: str, code: str) -> Any:
    return triton.InferenceResponse(error=triton.TritonError(message, getattr(triton.TritonError, code)))


def _end_worker(reason: str) -> NoReturn:
    """Triton fails a dead worker's requests, and `boxwright serve` replaces it."""
    os.write(2, f"boxwright: worker {os.getpid()} is ending itself because {reason}\n".encode())
    os._exit(1)
