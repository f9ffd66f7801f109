"""Combines what stages say of an object over its track, so that a text or a label does not flicker."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright_client.detections import Detections
from boxwright_client.stage_answers import BestClasses, LabelScores, StageAnswers, Texts, Vectors

# What a frame's answer still counts for at the next. A class can change, as a traffic light's does, so it is
# half forgotten after 70 frames. A text is never forgotten, since the last sight of it is often the worst.
_MEMORY = 0.99
_MOST_CHOICES = 16
# An event may come some time after its track has ended.
_MOST_ENDED_TRACKS = 100


class _Choices(NamedTuple):
    """Each text or class that was given, with the sum of its scores and its count. The best is first."""

    sums: tuple[tuple[Any, float, float], ...] = ()

    def plus(self, choice: Any, score: float, memory: float) -> "_Choices":
        sums = {each: (total * memory, count * memory) for each, total, count in self.sums}
        total, count = sums.get(choice, (0.0, 0.0))
        sums[choice] = total + score, count + 1
        ranked = sorted(sums, key=lambda each: -sums[each][0])
        # The newest stays however weak it is, or it could never gather votes.
        kept = [each for at, each in enumerate(ranked) if at < _MOST_CHOICES or each == choice]
        return _Choices(tuple((each, *sums[each]) for each in kept))

    def best(self) -> tuple[Any, float]:
        choice, total, count = self.sums[0]
        return choice, total / count

    @property
    def weight(self) -> float:
        return self.sums[0][1]


class _Mean(NamedTuple):
    total: Any = 0.0
    weight: float = 0.0  # its frames

    def plus(self, values: NDArray[np.float32]) -> "_Mean":
        return _Mean(self.total * _MEMORY + values, self.weight * _MEMORY + 1)


_Tally = _Choices | _Mean


def _counted(tally: Any, answers: StageAnswers, row: int) -> _Tally | None:
    """The tally with this row's answer, or None if the row has none."""
    match answers:
        case BestClasses(class_ids, scores, labels) if class_ids[row] >= 0:
            return (tally or _Choices()).plus((int(class_ids[row]), labels[row]), float(scores[row]), _MEMORY)
        case Texts(texts, scores) if texts[row] and scores[row]:
            return (tally or _Choices()).plus(texts[row], float(scores[row]), 1.0)
        case LabelScores(values) | Vectors(values) if values[row].any():
            return (tally or _Mean()).plus(values[row])
    return None


def _surest(tallies: Iterable[_Tally | None]) -> _Tally | None:
    return max(filter(None, tallies), key=attrgetter("weight"), default=None)


def _write(tally: Any, answers: StageAnswers, row: int) -> None:
    match answers:
        case BestClasses():
            (answers.class_ids[row], answers.labels[row]), answers.scores[row] = tally.best()
        case Texts():
            answers.texts[row], answers.scores[row] = tally.best()
        case LabelScores():
            answers.scores[row] = tally.total / tally.weight
        case Vectors():
            answers.vectors[row] = tally.total / (np.linalg.norm(tally.total) or 1)


# A stage's name, and whether the answer is that of an object inside the track's own.
_Tallies = Mapping[tuple[str, bool], _Tally]


@dataclass(frozen=True)
class TrackVotes:
    """One camera's. It never changes, so a copy of its tracker keeps what it had."""

    tallies: Mapping[int, _Tallies] = field(default_factory=dict)  # by track, the longest unseen first
    forms: Mapping[str, StageAnswers] = field(default_factory=dict)  # by stage: any one object's answers

    def after(self, tracked: Detections, live_ids: Collection[int]) -> tuple["TrackVotes", Detections]:
        """These votes with one more frame's, and that frame with each track's combined answers."""
        if tracked.track_ids is None or not len(tracked):
            return self, tracked
        forms = {name: answers.take([0]) for name, answers in tracked.stages.items()}
        is_same_model = list(map(_form, forms.items())) == list(map(_form, self.forms.items()))
        tallies, ids = dict(self.tallies) if is_same_model else {}, tracked.track_ids.tolist()
        parents = [-1] * len(ids) if tracked.parents is None else tracked.parents.tolist()
        seen = {track: dict(tallies.pop(track, {})) for track in ids if track}
        combined = {name: answers.take(range(len(ids))) for name, answers in tracked.stages.items()}
        for name, answers in tracked.stages.items():
            has_voted = set()  # a parent takes the answer of its best child alone
            for row, track in enumerate(ids):
                holder, inner = row, None
                while holder >= 0 and (key := (name, holder != row), holder) not in has_voted:
                    own = seen.get(ids[holder], {})
                    if not (tally := _counted(own.get(key), answers, row)):
                        break
                    # A plate may have been followed for longer than its vehicle has.
                    own[key] = inner = inner if inner and inner.weight > tally.weight else tally
                    has_voted.add((key, holder))
                    holder = parents[holder]
                if track and (tally := seen[track].get((name, False))):
                    _write(tally, combined[name], row)
        spare = max(0, len(tallies) + len(seen) - len(live_ids) - _MOST_ENDED_TRACKS)
        for track in list(islice((track for track in tallies if track not in live_ids), spare)):
            del tallies[track]
        return TrackVotes(tallies | seen, forms), tracked._changed(stages=combined)

    def answers_of(self, *track_ids: int) -> dict[str, Any]:
        """Of one object's tracks, for an event's JSON, without vectors.

        An object that has no answer takes that of one inside it.
        """
        tracks, answers = [self.tallies.get(track_id, {}) for track_id in track_ids], {}
        for name, form in self.forms.items():
            own, inner = (
                _surest(each.get((name, is_inner)) for each in tracks) for is_inner in (False, True)
            )
            tally = own or inner
            if tally and not isinstance(form, Vectors):
                _write(tally, one := form.take([0]), 0)
                (answers[name],) = one.to_dicts()
        return answers


def _form(stage: tuple[str, StageAnswers]) -> object:
    """What must stay the same for votes to add up. A model can be built again while it is served."""
    name, answers = stage
    return name, type(answers), [np.shape(values) for values in answers.columns().values()]
