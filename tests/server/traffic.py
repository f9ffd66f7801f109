"""Requests whose right answers are known, and clients that send them without pause."""

import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import cycle, islice
from typing import NamedTuple

import cv2
import grpc
import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import deserialize_bytes_tensor, serialize_byte_tensor

from boxwright_client import contract, rle
from tests.support.graphs import blob_picture
from tests.support.waiting import wait_until

# Red, green and blue blobs score these, and each threshold lies well between two of them.
LEVELS = (0.9, 0.7, 0.5)
THRESHOLDS = (0.1, 0.6, 0.8)
BOX_TOLERANCE = 4
DEADLINE_S = 30


class Case(NamedTuple):
    request: bytes
    size: tuple[int, int] | None  # None: it must be refused
    boxes: np.ndarray | None = None
    masks: bool = False


def jpeg(picture):
    settings = [
        cv2.IMWRITE_JPEG_QUALITY,
        95,
        cv2.IMWRITE_JPEG_SAMPLING_FACTOR,
        cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444,
    ]
    return cv2.imencode(".jpg", picture[..., ::-1], settings)[1].tobytes()


def make_case(model, number, bad_share=0.0, mask_share=0.0):
    """The picture's size and its three boxes are drawn from `number`, and so identify it."""
    random = np.random.default_rng(number)
    height, width = (int(side) for side in random.integers(96, 225, 2))
    band = height // 3
    blobs = []
    for channel, level in enumerate(LEVELS):
        x, y = random.integers(0, width - 40), channel * band + random.integers(0, band - 26)
        colour = np.eye(3)[channel] * level * 255
        blobs.append(((x, y, x + random.integers(20, 40), y + 20), colour))
    file, threshold = jpeg(blob_picture(height, width, *blobs)), float(random.choice(THRESHOLDS))
    if random.random() < bad_share:
        spoilt = [(b"", 0.5), (file[: len(file) // 2], 0.5), (b"not a picture", 0.5), (file, 1.5)]
        return Case(_request(model, *spoilt[random.integers(len(spoilt))], masks=False), None)
    masks = bool(random.random() < mask_share)
    boxes = np.array([box for (box, _), level in zip(blobs, LEVELS, strict=True) if level > threshold])
    return Case(_request(model, file, threshold, masks), (height, width), boxes, masks)


def _request(model, file, threshold, masks):
    request = service_pb2.ModelInferRequest(model_name=model)
    request.inputs.add(name=contract.IMAGE, datatype="BYTES", shape=[1, 1])
    request.raw_input_contents.append(serialize_byte_tensor(np.array([file], object)).item())
    request.parameters["score_threshold"].double_param = threshold
    for name in (*contract.BOX_OUTPUTS, *([contract.DET_MASKS] if masks else [])):
        request.outputs.add(name=name)
    return request.SerializeToString()


def judge(case, call):
    """The verdict: right, wrong, or the name of an unexpected status."""
    if error := call.exception():
        refused_rightly = case.size is None and error.code() == grpc.StatusCode.INVALID_ARGUMENT
        return "right" if refused_rightly else error.code().name
    reply = call.result()
    raw = {output.name: data for output, data in zip(reply.outputs, reply.raw_output_contents, strict=True)}
    boxes = np.frombuffer(raw[contract.DET_BOXES], np.float32).reshape(-1, 4)
    right = (
        tuple(np.frombuffer(raw[contract.IMAGE_SIZE], np.int32)) == case.size
        and np.frombuffer(raw[contract.NUM_DETS], np.int32).tolist() == [len(case.boxes)]
        and np.frombuffer(raw[contract.DET_CLASSES], np.int32).tolist() == list(range(len(case.boxes)))
        and np.abs(boxes - case.boxes).max() <= BOX_TOLERANCE
        and (not case.masks or _masks_fit(raw[contract.DET_MASKS], case))
    )
    return "right" if right else "wrong"


def _masks_fit(raw, case):
    masks = [rle.decode(counts, *case.size) for counts in deserialize_bytes_tensor(raw)]
    boxes = [cv2.boundingRect(mask.astype(np.uint8)) for mask in masks]
    corners = np.array([(x, y, x + width, y + height) for x, y, width, height in boxes])
    return corners.shape == case.boxes.shape and np.abs(corners - case.boxes).max() <= BOX_TOLERANCE


@contextmanager
def connection(url):
    """A function that sends a case over a connection of its own, and returns a future."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_reconnect_backoff_ms", 500)]
    with grpc.insecure_channel(url, options) as channel:
        method = channel.unary_unary(
            "/inference.GRPCInferenceService/ModelInfer",
            response_deserializer=service_pb2.ModelInferResponse.FromString,
        )
        yield lambda case: method.future(case.request, timeout=DEADLINE_S)


def send_all(url, cases, count, in_flight):
    """One client. Counts the verdicts on `count` requests, going round `cases`."""
    verdicts, pending = Counter(), deque()
    with connection(url) as send:
        for case in islice(cycle(cases), count):
            pending.append((case, send(case)))
            if len(pending) >= in_flight:
                verdicts[judge(*pending.popleft())] += 1
        verdicts.update(judge(*item) for item in pending)
    return verdicts


def run_clients(url, model, clients, count, in_flight, masks):
    """Some of a soak's clients, in one process. Each has up to 320 pictures that no other sends."""

    def client(index):
        cases = [_soak_case(model, 320 * index + number, masks) for number in range(min(count, 320))]
        return send_all(url, cases, count, in_flight)

    with ThreadPoolExecutor(len(clients)) as pool:
        return sum(pool.map(client, clients), Counter())


@cache
def _soak_case(model, number, masks):
    return make_case(model, number, bad_share=0.05, mask_share=0.05 if masks else 0)


class Answer(NamedTuple):
    verdict: str
    version: str
    sent_at: float


class Load:
    """Clients that keep a model busy for as long as a `with` block lasts."""

    def __init__(self, url, model, clients=4, judge=judge):
        self.answers = []
        self._url, self._model, self._clients, self._judge = url, model, clients, judge
        self._done = threading.Event()

    def __enter__(self):
        self._pool = ThreadPoolExecutor(self._clients)
        self._running = [self._pool.submit(self._client, index) for index in range(self._clients)]
        return self

    def __exit__(self, *_):
        self._done.set()
        self._pool.shutdown()
        for client in self._running:
            client.result()

    @property
    def verdicts(self):
        return Counter(answer.verdict for answer in list(self.answers))

    def wait_for_right_answers(self, count=20, version=None, timeout_s=60):
        """Until that many requests in a row, all sent from now on, have been answered rightly."""
        since = time.monotonic()

        def all_right():
            latest = [answer for answer in self.answers[-count:] if answer.sent_at > since]
            return sum(a.verdict == "right" and version in (None, a.version) for a in latest) == count

        wait_until(all_right, timeout_s)

    def _client(self, index):
        cases = [make_case(self._model, 8 * index + number) for number in range(8)]
        with connection(self._url) as send:
            for case in cycle(cases):
                sent_at, call = time.monotonic(), send(case)
                verdict = self._judge(case, call)
                version = "" if call.exception() else call.result().model_version
                self.answers.append(Answer(verdict, version, sent_at))
                if self._done.wait(0.002 if verdict == "right" else 0.02):
                    return
