"""Which of a saved dataset's pictures are set aside for validation."""

from collections import Counter

import pytest

from boxwright_tools.detecting.dataset.samples import SavedSample
from boxwright_tools.detecting.dataset.splits import choose_splits

# Each gives other hashes, so that no case passes by luck.
PREFIXES = [f"{number}_" for number in range(60)]


def photo(name, kind=0):
    return SavedSample(name, f"{name}.jpg", 9, 9, 0, 1, [], None, kind)


def video(name, seconds):
    return [photo(f"{name}_{time:06}")._replace(key=f"{name}#{time}", time=time) for time in range(seconds)]


def splits_of(samples, chosen):
    return [chosen[each.file_name] for each in samples]


def test_a_fifth_of_many_photos_is_set_aside_however_many_runs_it_takes():
    photos = [photo(f"IMG_{number}") for number in range(2000)]
    at_once, first = choose_splits(photos, {}), choose_splits(photos[:100], {})
    assert 350 < Counter(at_once.values())["val"] < 450
    assert first | choose_splits(photos[::-1], first) == at_once


@pytest.mark.parametrize("kinds", [[0, 0], [0, -1], [0, 0, -1, -1, -1], [1, 2, 3], [1, 1, 2, 2, 2, 3]])
def test_both_splits_get_each_kind_that_there_is_enough_of(kinds):
    for prefix in PREFIXES:
        photos = [photo(f"{prefix}{number}", kind) for number, kind in enumerate(kinds)]
        splits = splits_of(photos, choose_splits(photos, {}))
        assert set(splits) == {"train", "val"}
        for kind, count in Counter(kinds).items():
            own = {split for each, split in zip(kinds, splits, strict=True) if each == kind}
            assert own == ({"train", "val"} if count > 1 else {"train"}) or len(set(kinds)) == len(kinds)


def test_pictures_that_are_added_one_by_one_fill_val_and_move_no_other():
    for prefix in PREFIXES:
        photos, chosen = [], {}
        for number in range(6):
            photos.append(photo(f"{prefix}{number}"))
            added = choose_splits(photos, chosen)
            assert list(added) == [photos[-1].file_name]
            chosen |= added
        assert splits_of(photos[:2], chosen) == ["train", "val"]


def test_short_videos_stay_whole_and_a_long_one_is_cut_once():
    for prefix in PREFIXES:
        short, long = [video(f"{prefix}{seconds}", seconds) for seconds in (5, 20, 50)], video(prefix, 100)
        frames = [frame for each in short for frame in each]
        chosen = choose_splits(frames, {})
        assert set(chosen.values()) == {"train", "val"}
        assert all(len(set(splits_of(each, chosen))) == 1 for each in short)
        assert splits_of(long, choose_splits(frames + long, {})) == ["train"] * 80 + ["val"] * 20
