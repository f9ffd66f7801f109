"""A run's counts in words, and the warning that it cannot keep up."""

from collections import Counter
from collections.abc import Mapping

from boxwright_client.video.camera_record import FRAME_COUNTS
from boxwright_client.video.news import Entry
from boxwright_tools.detecting.records import counted

NOTHING_YET: Entry = {**dict.fromkeys(FRAME_COUNTS, 0), "tracks": {}, "lines": {}, "zones": {}}
_MOST_LISTED = 8
# Fewer are dropped when a camera joins, or after a hiccup.
_NOTABLE_DROPS = 0.05
_LIMITS = {
    "decoder": "the server's video decoder cannot keep up; use a lower resolution, or fewer cameras",
    "network": "the model's network cannot keep up; use --max-fps, a smaller model, or fewer cameras",
    "cores": "the CPU cores cannot keep up; use --max-fps, more cores, or fewer cameras",
}


def overload_warning(earlier: Mapping[str, Entry], entries: Mapping[str, Entry]) -> str | None:
    """What limits the run, if it has dropped many frames since the earlier entries."""
    answered = sum(
        entry["frames"] - earlier.get(name, NOTHING_YET)["frames"] for name, entry in entries.items()
    )
    limits = _drops_by_limit(earlier, entries)
    if (share := limits.total() / max(1, answered + limits.total())) < _NOTABLE_DROPS:
        return None
    return f"{share:.0%} of the frames are being dropped, because {_LIMITS[limits.most_common(1)[0][0]]}"


def closing_lines(entries: Mapping[str, Entry], seconds: float) -> list[str]:
    """Many sources are added up, to keep it short."""
    frames = sum(entry["frames"] for entry in entries.values())
    if len(entries) > _MOST_LISTED:
        silent = sum(not entry["frames"] for entry in entries.values())
        entries = {f"{len(entries)} sources" + f" ({silent} gave no frames)" * bool(silent): _total(entries)}
    lines = []
    for name, entry in entries.items():
        # Any other drop has a limit.
        words = {"dropped": "dropped" if entry.get("limited_by") else "dropped while starting"}
        numbers = ", ".join(_number(entry[key], words.get(key, key)) for key in FRAME_COUNTS if entry[key])
        limit = f"; limited by the {entry['limited_by']}" if entry.get("limited_by") else ""
        tracks = f"; tracks: {counted(entry['tracks'])}" if entry["tracks"] else ""
        lines += [
            f"{name}: {numbers or 'no frames'}{limit}{tracks}",
            *(f"  {line}" for line in place_lines(entry)),
        ]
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
    limits = _drops_by_limit({}, entries)
    return (
        NOTHING_YET
        | numbers
        | {"tracks": tracks, "limited_by": max(limits, key=limits.__getitem__, default=None)}
    )


def _drops_by_limit(earlier: Mapping[str, Entry], entries: Mapping[str, Entry]) -> Counter[str]:
    drops = Counter[str]()
    for name, entry in entries.items():
        if limit := entry.get("limited_by"):
            drops[limit] += entry["dropped"] - earlier.get(name, NOTHING_YET)["dropped"]
    return drops
