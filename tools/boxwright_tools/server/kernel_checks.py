"""The CUDA kernels against their references, for `doctor --self-test`. Each says what agreed, or raises."""

from collections.abc import Callable
from typing import Any, get_args

import cv2
import numpy as np
from numpy.typing import NDArray

from boxwright.cpu.letterbox import cut_upright, letterbox
from boxwright.cpu.masks import encode_masks
from boxwright.cpu.roi_align import roi_align
from boxwright.cpu.select import select
from boxwright.cuda.kernels.letterbox import Letterbox
from boxwright.cuda.kernels.masks import MaskEncoder
from boxwright.cuda.kernels.roi_align import RoiAlignStep
from boxwright.cuda.kernels.select import ColumnCopier, FinalSelect
from boxwright.cuda.kernels.upright import UprightCutter
from boxwright.cuda.memory import Address, DeviceArray, DevicePicture
from boxwright.cuda.stream import CudaStream
from boxwright.geometry import Turn, place
from boxwright.manifest import (
    CANDIDATE_COLUMNS,
    COEFFICIENTS,
    MASK_PLANES,
    PROTOTYPES,
    MaskKind,
    Recipe,
    RoiAlign,
)
from boxwright.photos import PHOTO_FILES
from boxwright.pictures import DeviceFrame, decode_picture
from boxwright.workspace import DecodedPicture, Region, whole
from boxwright_client.contract import Parameters
from boxwright_client.errors import BoxwrightError
from boxwright_client.pixel_values import Pixels
from boxwright_client.video.display import Display
from boxwright_client.video.protocol import HLG
from boxwright_client.video.tone_mapping import tone_map

_RECIPE = Recipe(height=64, width=96)
_RECIPES = (
    _RECIPE,
    Recipe(height=64, width=96, interpolation="bicubic", placement="top_left"),
    Recipe(height=64, width=96, interpolation="antialiased", resize="stretch"),
    Recipe(height=64, width=64, interpolation="antialiased_bicubic", resize="cover", short_side=70),
)
_BT601, _BT2020 = 6, 9  # in ITU-T H.273


def _letterbox(stream: CudaStream) -> str:
    random = np.random.default_rng(0)
    pictures = [random.integers(0, 256, (*size, 3), np.uint8) for size in [(64, 96), (333, 517), (41, 30)]]
    arrays = [_on_gpu(stream, picture) for picture in pictures]
    sources = [DevicePicture(array.pointer, *array.shape[:2]) for array in arrays]
    return _compare_resizing(stream, list(zip(sources, pictures, strict=True)), most_levels=1)


def _video_letterbox(stream: CudaStream) -> str:
    height, width = 180, 320
    photo = np.ascontiguousarray(decode_picture(PHOTO_FILES[0].read_bytes())[:height, :width])
    planar = cv2.cvtColor(photo, cv2.COLOR_RGB2YUV_I420)
    nv12 = np.vstack([planar[:height], planar[height:].reshape(2, -1).T.reshape(-1, width)])
    samples = _on_gpu(stream, nv12)
    frame = DeviceFrame(samples.pointer, height, width, 1, _BT601, False)
    shown = np.asarray(cv2.cvtColor(nv12, cv2.COLOR_YUV2RGB_NV12), np.uint8)
    return _compare_resizing(stream, [(frame, shown)], most_levels=3)


def _hdr_letterbox(stream: CudaStream) -> str:
    """An HDR frame with wide pixels. It is grey, so that the rounding of colours plays no part."""
    height, width = 90, 160
    luma = decode_picture(PHOTO_FILES[0].read_bytes())[:height, :width, 1]
    samples = _on_gpu(stream, np.vstack([luma, np.full((height // 2, width), 128, np.uint8)]))
    frame = DeviceFrame(
        samples.pointer, height, width, 1, _BT2020, True, HLG, _BT2020, Display(pixel_aspect=2)
    )
    mapped = tone_map(np.dstack([luma.astype(np.uint16) * 257] * 3), HLG, _BT2020)
    shown = np.asarray(cv2.resize(mapped, (2 * width, height)), np.uint8)
    return _compare_resizing(stream, [(frame, shown)], most_levels=4)


def _compare_resizing(
    stream: CudaStream, pairs: list[tuple[DecodedPicture, Pixels]], most_levels: int
) -> str:
    worst = 0
    for recipe in _RECIPES:
        canvases = stream.zeros((len(pairs), recipe.height, recipe.width, 3), np.uint8)
        Letterbox(stream, recipe, canvases).run([whole(source) for source, _ in pairs])
        expected = np.stack([letterbox(pixels, recipe) for _, pixels in pairs])
        worst = max(worst, int(np.abs(stream.download(canvases).astype(int) - expected).max()))
        if worst > most_levels:
            raise BoxwrightError(f"{recipe.interpolation} resizing is {worst} grey levels from the CPU's")
    return f"{len(_RECIPES)} kinds of resizing, within {worst} of the CPU's grey levels"


def _select(stream: CudaStream) -> str:
    random, count = np.random.default_rng(0), 0
    selections = [Parameters(0.25, 0.7, 100), Parameters(0, 0.4, 300), Parameters(0.9, 0, 5)]
    rows = np.stack([_candidates(random, 1500, side=200) for _ in selections])
    turned = random.uniform((0, 0, 1, 1, -3), (200, 200, 60, 30, 3), (*rows.shape[:2], 5))
    candidates = np.dstack([rows, turned]).astype(np.float32)
    for kind, nms, column in [
        ("NMS", True, 0),
        ("no NMS", False, 0),
        ("oriented NMS", True, CANDIDATE_COLUMNS),
    ]:
        selector = FinalSelect(stream, _on_gpu(stream, candidates), nms, column)
        selector.run(selections)
        stream.synchronize()
        for kept, own, wanted in zip(selector.results(len(selections)), candidates, selections, strict=True):
            chosen = select(own, wanted, nms, column)
            if not np.array_equal(kept, np.insert(own[chosen], CANDIDATE_COLUMNS, chosen, axis=1)):
                raise BoxwrightError(f"with {kind}, it keeps other boxes than the CPU does")
            count += len(chosen)
    return f"the same {count:,} boxes as the CPU keeps"


def _masks(stream: CudaStream) -> str:
    random, count, placement = np.random.default_rng(0), 8, place(_RECIPE, 203, 301)
    kept = np.column_stack([_candidates(random, count, side=60), np.arange(count)]).astype(np.float32)
    for kind in get_args(MaskKind):
        # Small whole numbers add up exactly in any order.
        made: dict[str, NDArray[Any]] = (
            {
                PROTOTYPES: random.integers(-3, 5, (4, 16, 24)),
                COEFFICIENTS: random.integers(-1, 3, (count, 4)),
            }
            if kind == "prototypes"
            else {MASK_PLANES: random.uniform(0.2, 1, (count, *((64, 96) if kind == "canvas" else (14, 14))))}
        )
        tensors = {name: values.astype(np.float32) for name, values in made.items()}
        on_gpu = {name: _on_gpu(stream, values[None]) for name, values in tensors.items()}
        (found,) = MaskEncoder(stream, kind, _RECIPE, on_gpu).encode([kept], [placement])
        if found != encode_masks(kind, _RECIPE, tensors, kept, placement):
            raise BoxwrightError(f"its {kind} masks are not the CPU's")
    return f"the same {count * len(get_args(MaskKind))} masks as the CPU paints"


def _roi_align(stream: CudaStream) -> str:
    random = np.random.default_rng(0)
    step = RoiAlign(
        features=("a", "b"), strides=(8, 16), boxes="boxes", output="out", size=3, canonical_side=64
    )
    boxes = _candidates(random, 12, side=120)
    for dtype, tolerance in [("float32", 1e-4), ("float16", 4e-3)]:
        levels = [random.normal(size=(*size, 70)).astype(dtype) for size in [(16, 18), (8, 9)]]
        arrays = zip((*step.features, step.boxes), (*levels, boxes), strict=True)
        tensors = {name: _on_gpu(stream, values[None]) for name, values in arrays}
        pooling = RoiAlignStep(stream, step, tensors)
        pooling.enqueue(1)
        error = np.abs(stream.download(tensors[step.output])[0] - roi_align(step, levels, boxes)).max()
        if not error <= tolerance:
            raise BoxwrightError(f"in {dtype} it is {error:.2g} from the CPU's values")
    return "the CPU's values, in FP32 and FP16"


def _upright(stream: CudaStream) -> str:
    photo = np.ascontiguousarray(decode_picture(PHOTO_FILES[0].read_bytes())[:150, :200])
    pixels, cutter, turn = _on_gpu(stream, photo), UprightCutter(stream), Turn(90.5, 70.5, 0.8, 0.6, 161, 50)
    cut = cutter.cut(Region(DevicePicture(pixels.pointer, 150, 200), 0, 0, 200, 150, turn)).picture
    assert isinstance(cut, DevicePicture)
    found = stream.read(cut.pointer, (turn.height, turn.width, 3), np.uint8)
    if (worst := int(np.abs(found.astype(int) - cut_upright(photo, turn)).max())) > 3:
        raise BoxwrightError(f"an oriented box is {worst} grey levels from the CPU's")
    return f"an oriented box, within {worst} of the CPU's grey levels"


def _stage_answers(stream: CudaStream) -> str:
    candidates = np.random.default_rng(0).random((3, 100, 9), np.float32)
    source, target = _on_gpu(stream, candidates), stream.zeros((3, 100, 3), np.float32)
    ColumnCopier(stream).copy(source, len(candidates), range(6, 9), Address(target.pointer))
    if not np.array_equal(stream.download(target), candidates[..., 6:]):
        raise BoxwrightError("it copies other values than a stage gave")
    return "the values that a stage gave"


def _candidates(random: np.random.Generator, count: int, side: int) -> NDArray[np.float32]:
    """Random candidates. They are crowded, on whole pixels, and have few scores, so that ties are common."""
    corners, sizes = random.integers(0, side, (count, 2)), random.integers(2, side // 2, (count, 2))
    scores, classes = random.integers(0, 51, count) / 50, random.integers(0, 3, count)
    return np.column_stack([corners, corners + sizes, scores, classes]).astype(np.float32)


def _on_gpu(stream: CudaStream, values: NDArray[Any]) -> DeviceArray:
    array = DeviceArray(values.shape, values.dtype)
    stream.upload(array.pointer, values)
    return array


KERNEL_CHECKS: dict[str, Callable[[CudaStream], str]] = {
    "letterbox": _letterbox,
    "video letterbox": _video_letterbox,
    "HDR letterbox": _hdr_letterbox,
    "select": _select,
    "masks": _masks,
    "RoIAlign": _roi_align,
    "upright": _upright,
    "stage answers": _stage_answers,
}
