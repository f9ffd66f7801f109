"""The only module that imports Triton's Python API."""

import gc
import os
import threading
import time
import traceback
from collections.abc import Container
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import triton_python_backend_utils as triton

from boxwright.cancellations import TABLE_VARIABLE, Cancellations
from boxwright.heap import RELEASE_INTERVAL_S, Heap
from boxwright.manifest import Tensors
from boxwright.refusal import RefusalError
from boxwright.runner.shared_memory import Ledger
from boxwright.serving.admission import Admission
from boxwright.serving.fronts import FRONTS
from boxwright.serving.instance import Instance
from boxwright.serving.metrics import Metrics
from boxwright.serving.requests import Reply, Request
from boxwright.serving.runners import BATCH_FAILED, CancelledRequestError, Runners
from boxwright.serving.tensor_handler import TensorsHandler, open_tensor_model
from boxwright.serving.video_front import SequencePlace, VideoFront, VideoRequest
from boxwright.serving.workers import BatchWorker, Handler
from boxwright.usage import SharedUsage, Usage
from boxwright_client.errors import BoxwrightError, ServerError, ServerUnavailableError

_HOUSEKEEPING_INTERVAL_S = 0.25
_LONGEST_METRICS_DELAY_S = 2
_ERROR_CODES = {
    RefusalError: "INVALID_ARG",
    ServerUnavailableError: "UNAVAILABLE",
    CancelledRequestError: "CANCELLED",
}


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        _check_numpy_round_trip()
        instance = Instance(args)
        manifest = instance.manifest
        self._watchdog = None if isinstance(manifest.model, Tensors) else instance.watchdog()
        if self._watchdog:
            self._watchdog.wait_until_loaded()
        self._shared_usage, table = SharedUsage(), os.environ.get(TABLE_VARIABLE)
        self._cancellations = Cancellations(Path(table)) if table else None
        self._front: VideoFront | Admission
        if instance.stage == "video":
            self._front = VideoFront(
                manifest, instance.runner_address(instance.device), self._shared_usage.lock
            )
        else:
            ledger = Ledger(instance.number)
            self._front = Admission(
                manifest,
                instance.stage,
                lambda is_main: BatchWorker(
                    _open_handler(instance, ledger, is_main), self._shared_usage, _report_failure
                ),
                ledger,
                self._shared_usage,
            )
        # Sending a reply costs more than returning it, which pays only if batches take as long as a chain's.
        is_chain = not isinstance(manifest.model, Tensors) and bool(manifest.model.stages)
        self._sends_early = is_chain and instance.stage in ("fused", "postprocess")
        self._shows_streams = instance.stage == "video" and instance.is_first_of_its_device
        self._metrics = _open_metrics(instance.served_name)
        self._stopping = threading.Event()
        self._max_batch_seconds = manifest.serving.limits.max_batch_seconds
        self._batch_started = self._released = self._took_usage = time.monotonic()
        self._heap = Heap()
        self._housekeeper = threading.Thread(target=self._keep_house, daemon=True)
        self._housekeeper.start()
        # Spares each full collection the walk over everything that start-up imported.
        gc.freeze()

    def execute(self, received: list[Any]) -> list[Any] | None:
        self._batch_started, front = time.monotonic(), self._front
        if isinstance(front, VideoFront):
            front.submit(list(map(self._video_request, received)))
            return None
        requests: list[Request] = []
        try:
            requests = list(map(_read, received))
            quick = front.quick_ones(requests)
            if len(quick) == len(requests):
                if self._sends_early:
                    for original, request in zip(received, requests, strict=True):
                        request.send_early = partial(_send_early, original, request.outputs)
                return front.answer_now(requests, _respond)
        except Exception:  # one that escaped would show clients its traceback, paths included
            triton.Logger.log_error(traceback.format_exc())
            sent = [request.sent for request in requests] or [None] * len(received)
            return [None if each else _respond((), ServerError(BATCH_FAILED)) for each in sent]
        # Triton takes None for a request that its sender will answer.
        is_quick = set(map(id, quick))
        responses = {
            id(request): self._hold(front, original, request)
            for original, request in zip(received, requests, strict=True)
            if id(request) not in is_quick
        }
        front.start_held(may_linger=not quick)
        if quick:
            responses.update(zip(map(id, quick), front.answer_now(quick, _respond), strict=True))
        return [responses[id(request)] for request in requests]

    def finalize(self) -> None:
        try:
            self._front.close()
            self._stopping.set()
            self._housekeeper.join()
            self._publish()
            if self._metrics and self._shows_streams:
                self._metrics.show_streams(0)
        finally:
            if self._watchdog:
                self._watchdog.close()

    def _hold(self, admission: Admission, received: Any, request: Request) -> Any:
        sender, outputs = received.get_response_sender(), request.outputs
        is_cancelled = self._cancellations and self._cancellations.watch(received.correlation_id())
        refusal = admission.hold(
            request, partial(_send, sender, outputs), is_cancelled or sender.is_cancelled
        )
        return refusal and _respond(outputs, refusal)

    def _video_request(self, received: Any) -> VideoRequest:
        request, sender, flags = _read(received), received.get_response_sender(), received.flags()
        outputs = request.outputs  # so that the packets are not kept
        starts = bool(flags & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START)
        ends = bool(flags & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END)

        def answer(reply: Reply) -> None:
            if isinstance(reply, RefusalError):
                self._shared_usage.usage.refuse(reply.cause)  # the video front holds its lock
            _send(sender, outputs, reply)

        return VideoRequest(request, SequencePlace(received.correlation_id(), starts, ends), answer)

    def _keep_house(self) -> None:
        failed_before = False
        while not self._stopping.wait(_HOUSEKEEPING_INTERVAL_S):
            try:
                self._tend()
                self._publish()
            except Exception:
                if not failed_before:
                    os.write(
                        2, f"boxwright: housekeeping failed, and goes on:\n{traceback.format_exc()}".encode()
                    )
                failed_before = True

    def _tend(self) -> None:
        """Gives memory back, and watches this process if it runs the model itself."""
        if isinstance(self._front, Admission):
            busy_s = self._front.keep_house()
            if not self._watchdog and busy_s > self._max_batch_seconds:
                _end_worker(f"a batch has taken over {self._max_batch_seconds} s")
        if time.monotonic() - self._released > RELEASE_INTERVAL_S:
            self._released = time.monotonic()
            self._heap.release_if_grown()

    def _publish(self) -> None:
        """Watches the runner, and publishes its counts with this front's."""
        if isinstance(self._front, VideoFront):
            self._shared_usage.take_from(self._front.usage)
        usage = self._shared_usage.move_to(
            self._watchdog.check(self._takes_usage()) if self._watchdog else Usage()
        )
        if self._metrics:
            self._metrics.publish(usage)
            if self._shows_streams and self._watchdog:
                self._metrics.show_streams(self._watchdog.video_streams)

    def _takes_usage(self) -> bool:
        """Publishing the runner's work holds up a front's requests, so idle fronts do most of it."""
        now = time.monotonic()
        is_busy = now - self._batch_started < _HOUSEKEEPING_INTERVAL_S and not self._stopping.is_set()
        if is_busy and now - self._took_usage < _LONGEST_METRICS_DELAY_S:
            return False
        self._took_usage = now
        return True


def _open_handler(instance: Instance, ledger: Ledger, is_main: bool) -> Handler:
    """Those that are not the main one take only slow requests, which gain nothing from its shortcuts."""
    manifest = instance.manifest
    if isinstance(manifest.model, Tensors):
        gpu_index = instance.device if manifest.serving.device == "gpu" else 0
        return TensorsHandler(manifest.model, open_tensor_model(manifest, instance.folder, gpu_index))
    front = FRONTS[instance.stage]
    # A light load stays on the first front, and a CPU's network wants every core.
    polls = is_main and instance.is_first_of_its_device and manifest.serving.device == "gpu"
    runners = Runners(
        instance.runner_address,
        instance.device,
        front.sends_pictures,
        polls,
        ledger,
        pins=is_main,
    )
    if is_main:
        with suppress(ServerUnavailableError):  # pinning its memory should not fall on a request
            runners.own.connect()
    return front(manifest, runners, instance.has_flat_outputs)


def _report_failure(handler: Handler) -> None:
    triton.Logger.log_error(traceback.format_exc())
    if not handler.is_usable():
        _end_worker("its CUDA context is lost")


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


def _read(request: Any) -> Request:
    inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
    return Request(inputs, request.parameters(), request.requested_output_names())


def _respond(wanted: Container[str], reply: Reply) -> Any:
    if isinstance(reply, dict):
        return triton.InferenceResponse(
            [triton.Tensor(name, value) for name, value in reply.items() if name in wanted]
        )
    code = next((code for kind, code in _ERROR_CODES.items() if isinstance(reply, kind)), "INTERNAL")
    return triton.InferenceResponse(error=triton.TritonError(str(reply), getattr(triton.TritonError, code)))


def _send(sender: Any, wanted: Container[str], reply: Reply) -> None:
    """One that fails, as when /dev/shm is full, must not keep the others of its batch from theirs."""
    try:
        sender.send(_respond(wanted, reply), flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    except Exception:
        triton.Logger.log_error(traceback.format_exc())


def _send_early(received: Any, wanted: Container[str], reply: Reply) -> None:
    _send(received.get_response_sender(), wanted, reply)


def _end_worker(reason: str) -> NoReturn:
    """Triton fails a dead worker's requests, and `boxwright serve` replaces it."""
    os.write(2, f"boxwright: worker {os.getpid()} is ending itself because {reason}\n".encode())
    os._exit(1)
