"""A split of a YOLO dataset as COCO annotations, read so that no flaw in it changes a score unnoticed."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log
from boxwright_tools.datasets.annotated_images import DEFAULT_SPLIT, AnnotatedImages, choose_split
from boxwright_tools.datasets.coco import AnnotatedObject, Annotations, Category, Image
from boxwright_tools.datasets.yolo import locations
from boxwright_tools.datasets.yolo.data_yaml import DataYaml, read_data_yaml
from boxwright_tools.datasets.yolo.label_lines import Label, could_be_keypoints, read_label_file


def open_yolo(path: Path, split: str | None = None, for_pose: bool = False) -> AnnotatedImages:
    """A split's pictures and objects. Coordinates are fractions until `in_pixels` scales them."""
    data = read_data_yaml(path)
    split = choose_split(split or DEFAULT_SPLIT, data.splits, data.file)
    sources = locations.find_sources(data, split)
    pictures = locations.find_pictures(sources, data)
    if not pictures:
        raise BoxwrightError(f"{data.file}: {split} lists no images")
    files = [locations.find_label_file(picture) for picture in pictures]
    if not any(files):
        expected = locations.label_folder(pictures[0].parent) / f"{pictures[0].stem}.txt"
        raise BoxwrightError(
            f"none of the {len(pictures)} images of {split} has a label file, such as {expected}"
        )
    contents = [read_label_file(file, data) if file else ([], 0) for file in files]
    labels = [label for own, _ in contents for label in own]
    _refuse_undeclared_keypoints(labels, data, for_pose)
    _refuse_corners(labels)
    bare = f"; {files.count(None)} have no label file, so no objects" if None in files else ""
    others = f" and {len(sources) - 1} more" if len(sources) > 1 else ""
    log.print(f"{split}: {len(pictures)} images and {len(labels)} objects, from {sources[0]}{others}{bare}")
    for doubt in _doubts(labels, sum(repeats for _, repeats in contents), _unused_files(sources, files)):
        log.print(f"warning: {doubt}")
    annotations = Annotations(
        [Image(number, str(picture)) for number, picture in enumerate(pictures)],
        [Category(id_, name, keypoints=data.keypoint_names[id_]) for id_, name in enumerate(data.names)],
        [_instance(number, label) for number, (own, _) in enumerate(contents) for label in own],
        data.sigmas,
    )
    return AnnotatedImages(pictures, annotations, in_fractions=True)


def in_pixels(annotations: Annotations, sizes: Mapping[int | str, tuple[int, int]]) -> Annotations:
    """`sizes` has each image's height and width."""
    scaled = [object_in_pixels(each, *sizes[each.image_id]) for each in annotations.annotations]
    return replace(annotations, annotations=scaled)


def _instance(image: int, label: Label) -> AnnotatedObject:
    return AnnotatedObject(
        image,
        label.class_id,
        label.box,
        segmentation=None if label.polygon is None else [label.polygon.ravel().tolist()],
        keypoints=None if label.keypoints is None else label.keypoints.ravel().tolist(),
    )


def object_in_pixels(instance: AnnotatedObject, height: int, width: int) -> AnnotatedObject:
    """The size is its picture's after any EXIF rotation, as labelling tools show it."""

    def times(values: ArrayLike, *factors: int) -> list[float]:
        scaled: list[float] = (np.reshape(values, (-1, len(factors))) * factors).ravel().tolist()
        return scaled

    scaled = replace(instance, bbox=tuple(times(instance.bbox, width, height)))
    if isinstance(instance.segmentation, list):
        scaled.segmentation = [times(instance.segmentation[0], width, height)]
        x, y = np.reshape(scaled.segmentation, (-1, 2)).T
        scaled.area = float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2)
    if instance.keypoints:
        scaled.keypoints = times(instance.keypoints, width, height, 1)
    return scaled


def _refuse_undeclared_keypoints(labels: Sequence[Label], data: DataYaml, for_pose: bool) -> None:
    """Without `kpt_shape`, a box and its keypoints can have as many numbers as a polygon."""
    outlined = [(label.place, label.polygon) for label in labels if label.polygon is not None]
    if data.task in ("segment", "obb") or len({len(polygon) for _, polygon in outlined}) != 1:
        return
    if for_pose or np.mean([could_be_keypoints(polygon) for _, polygon in outlined]) > 0.5:
        raise BoxwrightError(
            f"{outlined[0][0]}: this could be a polygon, or a box and its keypoints. "
            f"In {data.file}, give either 'kpt_shape: [POINTS, 2 or 3]' or 'task: segment'"
        )


def _unused_files(sources: Sequence[Path], used: Sequence[Path | None]) -> list[Path]:
    """Label files that have no picture. Only folders are searched, since a list omits some on purpose."""
    folders = [locations.label_folder(source) for source in sources if source.is_dir()]
    files = {file for folder in folders for file in folder.rglob("*.txt")}.difference(used)
    # LabelImg writes its names among the labels.
    return sorted(file for file in files if file.name != "classes.txt" and not file.name.startswith("."))


def _refuse_corners(labels: Sequence[Label]) -> None:
    """Raises if every box makes sense as two corners, and some make none as a centre and a size."""
    boxes = (label.box for label in labels)
    if all(left <= width / 2 and top <= height / 2 for left, top, width, height in boxes):
        for label in labels:
            if _is_beyond(*label.box):
                raise BoxwrightError(
                    f"{label.place}: this box reaches far outside its image, and every box would fit as two "
                    "corners; YOLO's are a centre, a width and a height, so convert them"
                )


def _doubts(labels: Sequence[Label], repeats: int, unused: Sequence[Path]) -> Iterator[str]:
    if unused:
        yield f"{len(unused)} label files are left out, because no image has their name, such as {unused[0]}"
    if repeats:
        yield f"{repeats} lines repeat another in their file, and count once"
    if tracked := [label.place for label in labels if label.track_id is not None]:
        yield f"{len(tracked)} boxes end in a whole number, taken for CVAT's track id, first {tracked[0]}"
    if beyond := [label.place for label in labels if _is_beyond(*label.box)]:
        yield (
            f"{len(beyond)} boxes reach far outside their image, first {beyond[0]}; "
            "a box is its centre, width and height, not two corners"
        )


def _is_beyond(left: float, top: float, width: float, height: float) -> bool:
    return min(left, top) < -0.1 or max(left + width, top + height) > 1.1
