"""Each source's counts: in the `--summary` file, and in words."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from boxwright_tools.detecting.records import counted

Entry = dict[str, Any]  # of one source

FRAME_COUNTS = ("frames", "dropped", "thinned", "damaged", "reconnects")
NOTHING_YET: Entry = {**dict.fromkeys(FRAME_COUNTS, 0), "tracks": {}, "lines": {}, "zones": {}}
_MOST_LISTED = 8


def as_json(entries: Mapping[str, Entry]) -> str:
    return json.dumps(entries, indent=2, ensure_ascii=False) + "\n"


def closing_lines(entries: Mapping[str, Entry], seconds: float) -> list[str]:
    """Many sources are added up, to keep it short."""
    frames = sum(entry["frames"] for entry in entries.values())
    if len(entries) > _MOST_LISTED:
        silent = sum(not entry["frames"] for entry in entries.values())
        entries = {f"{len(entries)} sources" + f" ({silent} gave no frames)" * bool(silent): _total(entries)}
    lines = []
    for name, entry in entries.items():
        numbers = ", ".join(_number(entry[key], key) for key in FRAME_COUNTS if entry[key])
        tracks = f"; tracks: {counted(entry['tracks'])}" if entry["tracks"] else ""
        lines += [f"{name}: {numbers or 'no frames'}{tracks}", *(f"  {line}" for line in place_lines(entry))]
        if capped := entry.get("capped_frames"):
            lines.append(f"  capped in {_number(capped, 'frames')}, so objects may have been missed")
    return [*lines, f"{_number(frames, 'frames')} in {seconds:.1f} s: {frames / seconds:,.1f} a second"]


def place_lines(entry: Entry, by_label: bool = True) -> list[str]:
    """One for each line and zone."""

    def say(counts: Mapping[str, int]) -> str:
        return counted(counts) if by_label and counts else str(sum(counts.values()))

    lines = [
        f"{name}: forward {say(line['forward'])}; backward {say(line['backward'])}"
        for name, line in entry["lines"].items()
    ]
    for name, zone in entry["zones"].items():
        stay = "" if zone["mean_seconds"] is None else f"; mean {zone['mean_seconds']:.1f} s"
        lines.append(f"{name}: entered {say(zone['entered'])}; inside {say(zone['inside'])}{stay}")
    return lines


def _number(count: int, plural: str) -> str:
    return f"{count:,} {plural.removesuffix('s') if count == 1 else plural}"


def _total(entries: Mapping[str, Entry]) -> Entry:
    numbers = {
        key: sum(entry.get(key, 0) for entry in entries.values()) for key in (*FRAME_COUNTS, "capped_frames")
    }
    tracks: Counter[str] = sum((Counter(entry["tracks"]) for entry in entries.values()), Counter())
    return NOTHING_YET | numbers | {"tracks": tracks}
