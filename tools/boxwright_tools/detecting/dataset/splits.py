"""Sets about a fifth of a dataset's pictures aside, to validate on. A picture keeps its split for good."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from boxwright_tools.datasets.saved_labels import SPLITS, TRAIN, VAL
from boxwright_tools.detecting.dataset.samples import SavedSample

_VAL_SHARE = 0.2
# The end of a shorter video looks too much like the rest of it.
_LONG_VIDEO_S = 60.0


class _Picture(NamedTuple):
    time: float
    file_name: str
    kind: int


class _Scene:
    """Pictures that look alike, and so share a split: a photo, or a stretch of a video."""

    def __init__(self, pictures: Sequence[_Picture], split: str | None = None) -> None:
        self.pictures = pictures
        self.kind = Counter(each.kind for each in pictures).most_common(1)[0][0]
        # From 0 to 1. It depends on no other picture, and not on where the dataset is.
        self.lot = int(hashlib.sha256(pictures[0].file_name.encode()).hexdigest()[:8], 16) / 16**8
        self.split = split or (VAL if self.lot < _VAL_SHARE else TRAIN)

    def cut(self) -> list["_Scene"]:
        """Its end is set aside, so that frames meet across the split in only one place."""
        kept = len(self.pictures) - max(1, round(len(self.pictures) * _VAL_SHARE))
        return [_Scene(self.pictures[:kept], TRAIN), _Scene(self.pictures[kept:], VAL)] if kept else [self]


def choose_splits(samples: Iterable[SavedSample], earlier: Mapping[str, str]) -> dict[str, str]:
    """The split of each picture that has none in `earlier`, by its file's name."""
    sources: defaultdict[str, list[_Picture]] = defaultdict(list)
    settled: defaultdict[int, set[str]] = defaultdict(set)  # the splits that have each kind already
    for each in samples:
        if each.file_name in earlier:
            settled[each.kind].add(earlier[each.file_name])
        else:
            sources[each.source_key].append(_Picture(each.time or 0.0, each.file_name, each.kind))
    scenes = [scene for pictures in sources.values() for scene in _scenes_of(sorted(pictures))]
    by_kind: defaultdict[int, list[_Scene]] = defaultdict(list)
    for scene in scenes:
        by_kind[scene.kind].append(scene)
    for kind, alike in by_kind.items():
        _fill_both(alike, settled[kind])
    _fill_both(scenes, filled := set(earlier.values()))
    if len(scenes) == 1 and VAL not in filled | {scenes[0].split}:
        scenes = scenes[0].cut()
    return {picture.file_name: scene.split for scene in scenes for picture in scene.pictures}


def _scenes_of(pictures: Sequence[_Picture]) -> list[_Scene]:
    whole = _Scene(pictures)
    return whole.cut() if pictures[-1].time - pictures[0].time > _LONG_VIDEO_S else [whole]


def _fill_both(scenes: Sequence[_Scene], filled: set[str]) -> None:
    """Moves a scene to a split that would have none. If there is only one, it is for training."""
    if not scenes:
        return
    by_size = sorted(scenes, key=lambda scene: (len(scene.pictures), scene.lot))
    if TRAIN not in filled | {scene.split for scene in scenes}:
        by_size[-1].split = TRAIN
    if VAL not in filled | {scene.split for scene in scenes} and (TRAIN in filled or len(scenes) > 1):
        by_size[0].split = VAL


def sort_class_folders(folder: Path, val_names: Iterable[str]) -> None:
    """Moves these pictures from `train`, where a classifier's are all saved, to the same class in `val`."""
    # Trainers number a split's classes by its folders, so both need the same ones, even if some are empty.
    for name in {path.name for split in SPLITS for path in _folders_in(folder / split)}:
        for split in SPLITS:
            (folder / split / name).mkdir(parents=True, exist_ok=True)
    names = set(val_names)
    for path in [path for path in (folder / TRAIN).glob("*/*") if path.name in names]:
        path.replace(folder / VAL / path.parent.name / path.name)


def _folders_in(folder: Path) -> Iterator[Path]:
    return filter(Path.is_dir, folder.glob("*"))
