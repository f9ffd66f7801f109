"""One run of `detect --save`: names the pictures, has them saved, and then writes the dataset's indexes."""

import itertools
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import cast, get_args

import orjson

from boxwright.atomic_files import replacing
from boxwright_client import BoxwrightError, Client, InvalidInputError, VideoFrame
from boxwright_tools.console import UsageError, log, naming_failures
from boxwright_tools.datasets import saved_labels
from boxwright_tools.datasets.image_files import UniqueNames
from boxwright_tools.detecting.blurring import VideoBlur
from boxwright_tools.detecting.dataset import journal
from boxwright_tools.detecting.dataset.samples import FRAME_MARK, DatasetPlan, Format, Sample, save_sample
from boxwright_tools.detecting.dataset.splits import choose_splits, sort_class_folders
from boxwright_tools.detecting.inputs import InputSource
from boxwright_tools.detecting.picture_pool import in_processes
from boxwright_tools.detecting.pictures import report_failure, write_result
from boxwright_tools.detecting.records import PictureResult, RunSettings
from boxwright_tools.detecting.result_writer import ResultWriter


def parse_formats(words: Iterable[str]) -> frozenset[Format]:
    names = {name.strip().lower() for word in words for name in word.split(",")} - {""}
    if not names or names - set(get_args(Format)):
        raise UsageError(f"choose from {', '.join(get_args(Format))}, as in --save yolo,crops", "--save")
    return cast(frozenset[Format], frozenset(names))


class DatasetRun:
    def __init__(
        self, client: Client, settings: RunSettings, plan: DatasetPlan, max_fps: float | None, resumes: bool
    ) -> None:
        self._client, self._settings, self._plan, self._max_fps = client, settings, plan, max_fps
        model = plan.model
        if model.task in ("text", "embedding"):
            raise UsageError(f"{model.name} gives no labels; -o FILE.jsonl saves its answers", "--save")
        begun_with = {
            "model": [model.name, *model.versions],
            "list of labels": list(model.labels),
            "--save": sorted(plan.formats),
            "--blur": [model.labels[class_id] for class_id in sorted(plan.blurred)],
            "--max-fps": max_fps,
            "set of options": settings.parameters._replace(chosen=()).to_wire(),
        }
        self._journal = journal.Journal(plan.folder, begun_with, resumes)
        self._names = UniqueNames(Path(name).stem for name in self._journal.file_names.values())
        self._home = plan.folder.resolve()

    def save(self, sources: Sequence[InputSource], writer: ResultWriter) -> None:
        paths = {source: Path(os.path.abspath(source.path)) for source in sources}  # noqa: PTH100
        # The dataset may lie within a folder that it is made from.
        own = tuple(os.path.abspath(self._plan.folder / name) + os.sep for name in journal.FOLDERS)  # noqa: PTH100
        paths = {source: path for source, path in paths.items() if not str(path).startswith(own)}
        shared = os.path.commonpath([path.parent for path in paths.values()]) if paths else ""
        # By key, so that a file that is named twice is saved once.
        inputs = {
            ascii(os.path.relpath(path, self._home))[1:-1]: (
                source,
                "_".join(path.relative_to(shared).with_suffix("").parts),
            )
            for source, path in paths.items()
        }
        if self._journal.file_names:
            log.print(f"resuming after {len(self._journal.file_names):,} pictures")
        with closing(self._journal):
            self._journal.begin()
            pictures = {
                key: each
                for key, each in inputs.items()
                if each[0].kind == "picture" and not self._journal.has(key)
            }
            try:
                self._save(self._pictures(pictures, writer), len(pictures), writer)
                for key, (source, name) in inputs.items():
                    if source.kind == "video":
                        self._save(self._frames(key, source, name, writer), 0, writer)
            except BaseException:
                log.print(f"stopped after {len(self._journal.file_names):,} pictures; --resume carries on")
                raise
            self._write_indexes()

    def _stem(self, key: str, name: str) -> str:
        earlier = self._journal.file_names.get(key)
        return Path(earlier).stem if earlier else self._names.take(name)

    def _pictures(
        self, inputs: dict[str, tuple[InputSource, str]], writer: ResultWriter
    ) -> Generator[Sample, None, None]:
        paths = (source.path for source, _ in inputs.values())
        keywords = self._settings.parameters.to_wire()
        with closing(
            self._client.detect_many(self._plan.model.name, paths, return_errors=True, **keywords)
        ) as outcomes:
            for (key, (source, name)), outcome in zip(inputs.items(), outcomes, strict=True):
                if isinstance(outcome, InvalidInputError):
                    report_failure(source, outcome, writer)
                else:
                    yield Sample(self._plan, key, self._stem(key, name), PictureResult(source, outcome))

    def _frames(
        self, key: str, source: InputSource, name: str, writer: ResultWriter
    ) -> Generator[Sample, None, None]:
        """A resumed video is detected from its start, since a frame's blur depends on its neighbours."""

        with self._client.detect_video(
            self._plan.model.name,
            source.path,
            max_fps=self._max_fps,
            pixels=True,
            on_problem=lambda _, error: report_failure(source, error, writer),
            **self._settings.parameters.to_wire(),
        ) as frames:
            for frame in _blurred(frames, self._plan.blurred):
                if not self._journal.has(own := f"{key}{FRAME_MARK}{frame.index}"):
                    result = PictureResult(source, frame.detections, frame.index, frame.time)
                    yield Sample(
                        self._plan, own, self._stem(own, f"{name}_{frame.index:06}"), result, frame.pixels
                    )

    def _save(self, samples: Generator[Sample, None, None], count: int, writer: ResultWriter) -> None:
        """`count` is 0 for a video, whose frames would cost as much to send to a process as to save."""
        task = writer.progress.add_task("", total=count or None)
        with (
            closing(samples),
            closing(in_processes(save_sample, samples, count, self._settings.processes)) as outcomes,
        ):
            for sample, saved in outcomes:
                if isinstance(saved, BoxwrightError):
                    report_failure(sample.result.source, saved, writer)
                else:
                    self._journal.add(saved)
                    write_result(sample.result, self._settings, writer)
                writer.progress.advance(task)
        writer.progress.remove_task(task)

    def _write_indexes(self) -> None:
        (folder, formats, model, _), images, objects, points = self._plan, [], 0, 0
        for number, each in enumerate(self._journal.samples(), 1):
            images.append(
                {"id": number, "file_name": each.file_name, "width": each.width, "height": each.height}
            )
            objects, points = objects + each.objects, each.points
        if not images:
            return
        if "yolo" in formats:
            self._write_yolo([str(image["file_name"]) for image in images], points)
        if "coco" in formats:
            self._write_index(
                journal.ANNOTATIONS, self._coco(saved_labels.coco_heading(model, points, images))
            )
        log.print(f"{folder} has {len(images):,} pictures and {objects:,} model-labelled objects")

    def _write_yolo(self, file_names: Sequence[str], points: int) -> None:
        folder, model, chosen = self._plan.folder, self._plan.model, self._journal.splits
        classifies = model.task == "classify"
        usable = (each for each in self._journal.samples() if each.objects or not classifies)
        self._journal.add_splits(choose_splits(usable, chosen))
        splits = {
            split: [name for name in file_names if chosen.get(name) == split] for split in saved_labels.SPLITS
        }
        if classifies:
            with naming_failures(folder):
                sort_class_folders(folder, splits[saved_labels.VAL])
        else:
            for split, name in saved_labels.SPLIT_LISTS.items():
                self._write_index(
                    name, (saved_labels.listed_picture(each).encode() for each in splits[split])
                )
            self._write_index(
                journal.CLASSES_TXT, (f"{' '.join(label.split())}\n".encode() for label in model.labels)
            )
            self._write_index(journal.DATA_YAML, [saved_labels.data_yaml(model, points).encode()])
        sizes = ", ".join(f"{len(names):,} in {split}" for split, names in splits.items())
        if unsure := len(file_names) - sum(map(len, splits.values())):
            sizes += f", {unsure:,} in neither, since no class passed --score"
        log.print(f"{folder}: {sizes}" + ("" if all(splits.values()) else "; add pictures with --resume"))

    def _coco(self, heading: saved_labels.Record) -> Iterator[bytes]:
        yield orjson.dumps(heading)[:-1] + b',"annotations":['
        numbers = itertools.count(1)
        for image_id, sample in enumerate(self._journal.samples(), 1):
            for annotation, number in zip(sample.annotations, numbers, strict=False):
                yield (
                    b"," * (number > 1)
                    + b"\n"
                    + orjson.dumps({"id": number, "image_id": image_id} | annotation)
                )
        yield b"\n]}\n"

    def _write_index(self, name: str, parts: Iterable[bytes]) -> None:
        with naming_failures(path := self._plan.folder / name), replacing(path) as draft:
            with draft.open("wb") as file:
                file.writelines(parts)
            self._journal.note_index(draft)


def _blurred(frames: Iterable[VideoFrame], classes: frozenset[int]) -> Iterator[VideoFrame]:
    blur = VideoBlur(classes)
    for frame, hidden in chain(chain.from_iterable(map(blur.add, frames)), blur.finish()):
        assert frame.pixels is not None
        hidden.hide(frame.pixels)
        yield frame
