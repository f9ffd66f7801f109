"""The record of what a dataset holds so far, from which a run is resumed and the dataset's indexes are made.

Its first line has the run's settings. Each other line is a picture whose files are all written, the splits
that were chosen for new pictures, or the digest of an index. Only the pictures' names stay in memory.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import orjson

from boxwright_client import BoxwrightError
from boxwright_tools.console import UsageError, naming_failures
from boxwright_tools.datasets.saved_labels import IMAGES, SPLIT_LISTS, SPLITS, Record
from boxwright_tools.detecting.dataset.samples import CROPS, LABELS, SavedSample
from boxwright_tools.outputs import Appender, check_folder, write_whole

DATA_YAML, CLASSES_TXT, ANNOTATIONS = "data.yaml", "classes.txt", "annotations.json"
FOLDERS = (IMAGES, LABELS, CROPS, *SPLITS)
_INDEXES = (DATA_YAML, CLASSES_TXT, ANNOTATIONS, *SPLIT_LISTS.values())
_JOURNAL = ".boxwright-journal.jsonl"
# As `write_whole` names a file that is not yet whole.
_DRAFT = re.compile(r"\..*\.[0-9a-f]{12}")


class Journal:
    """Opening one changes nothing on disk."""

    def __init__(self, folder: Path, settings: Record, resumes: bool) -> None:
        self._folder, self._path, self._settings = folder, folder / _JOURNAL, settings
        self._appender: Appender | None = None
        self._whole_bytes = 0  # a kill may have cut the last line short
        self._digests: set[str] = set()
        self.file_names: dict[str, str] = {}  # by key, of each picture that it lists
        self.splits: dict[str, str] = {}  # by file name
        check_folder(folder)
        if self._path.exists():
            if not resumes:
                raise UsageError(
                    f"{folder} holds a dataset; add --resume, or name another folder", "--output"
                )
            self._read()
        elif taken := [name for name in (*FOLDERS, *_INDEXES) if os.path.lexists(folder / name)]:
            raise UsageError(
                f"{folder / taken[0]} is not from --save, and is kept; name another folder", "--output"
            )

    def has(self, key: str) -> bool:
        """After a power cut, a listed picture may be missing or empty."""
        try:
            return (
                key in self.file_names and (self._folder / IMAGES / self.file_names[key]).stat().st_size > 0
            )
        except OSError:
            return False

    def add(self, sample: SavedSample) -> None:
        self._append(sample._asdict())
        self.file_names[sample.key] = sample.file_name

    def add_splits(self, splits: dict[str, str]) -> None:
        if splits:
            self._append({"splits": splits})
            self.splits |= splits

    def samples(self) -> Iterator[SavedSample]:
        """Each once, in the order of their names, however many runs they took."""
        if not self.file_names:
            return
        places = {record["key"]: place for place, record in self._lines() if "key" in record}
        with self._path.open("rb") as file:
            for key in sorted(filter(self.has, places), key=self.file_names.__getitem__):
                file.seek(places[key])
                yield SavedSample(**orjson.loads(file.readline()))

    def note_index(self, draft: Path) -> None:
        """Before it takes its name."""
        if (digest := _digest(draft)) not in self._digests:
            self._append({"index": digest})

    def begin(self) -> None:
        """Before any file is written. It removes what a killed run left of the pictures that it was at."""
        if self._path.exists():
            with naming_failures(self._path):
                os.truncate(self._path, self._whole_bytes)
                self._sweep()
        else:
            write_whole(self._path, orjson.dumps(self._settings) + b"\n")
        self._appender = Appender(self._path)

    def close(self) -> None:
        if self._appender:
            self._appender.__exit__()
            # A run that saved nothing should not stand in the way of the next.
            if not (self.file_names or (self._folder / IMAGES).exists()):
                self._path.unlink()

    def _sweep(self) -> None:
        """A picture's crops may differ the second time, as a GPU's answers can."""
        stems = {Path(name).stem for name in self.file_names.values()}
        unlisted = {path.stem for path in (self._folder / IMAGES).glob("*")} - stems
        for path in (
            *self._folder.glob(".*"),
            *(each for name in FOLDERS for each in (self._folder / name).rglob("*")),
        ):
            is_crop = path.parent.parent == self._folder / CROPS and path.stem.rpartition("_")[0] in unlisted
            if path.is_file() and (_DRAFT.fullmatch(path.name) or (is_crop and path.stem not in stems)):
                path.unlink()

    def _append(self, record: Record) -> None:
        assert self._appender
        self._appender.write(orjson.dumps(record) + b"\n")

    def _read(self) -> None:
        lines = self._lines()
        _, earlier = next(lines, (0, {}))
        if changed := [name for name, value in self._settings.items() if earlier.get(name) != value]:
            raise UsageError(
                f"{self._folder} was begun with another {changed[0]}, {earlier.get(changed[0])!r:.200}; "
                "give the same again, or name another folder",
                "--resume",
            )
        for _, record in lines:
            if "key" in record:
                self.file_names[record["key"]] = record["file_name"]
            elif "splits" in record:
                self.splits |= record["splits"]
            else:
                self._digests.add(record["index"])
        for index in (self._folder / name for name in _INDEXES):
            if index.exists() and _digest(index) not in self._digests:
                raise BoxwrightError(
                    f"{index} has been edited, and --resume would write it anew; move it away first"
                )

    def _lines(self) -> Iterator[tuple[int, Record]]:
        """Each with where it starts, up to the first that is damaged."""
        self._whole_bytes = 0
        with self._path.open("rb") as file:
            for line in file:
                try:
                    record = orjson.loads(line if line.endswith(b"\n") else b"")
                except orjson.JSONDecodeError:
                    return
                yield self._whole_bytes, record
                self._whole_bytes += len(line)


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while part := file.read(1 << 20):
            digest.update(part)
    return digest.hexdigest()
