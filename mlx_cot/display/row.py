"""The view model of one row, shared by the HTML and terminal renderers, and consistency checks on its arrays."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mlx_cot.datasets.batch import IGNORE_INDEX, HostBatch, to_host_row
from mlx_cot.datasets.spec import PlanSettings, Spec
from mlx_cot.errors import DataError, escape_control_characters
from mlx_cot.layouts.base import Region
from mlx_cot.layouts.sequence import find_regions
from mlx_cot.tokenization.vocab import Vocab
from mlx_cot.tokenization.words import list_plan_words

_CODE_REGIONS = (Region.AUDIO, Region.USER, Region.ASSISTANT)


def get_row_regions(row: HostBatch, spec: Spec) -> np.ndarray:
    """Return the `Region` of each position of `row`, including padding and filler."""
    mask = row["attention_mask"].astype(bool)
    if not mask.any():
        return np.full(len(mask), Region.FILLER)
    regions = np.full(len(mask), Region.PADDING)
    regions[mask] = spec.layout.regions(row | {"attention_mask": mask}, spec)
    return regions


def find_constant_spans(*tracks: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield (start, stop) for each maximal span in which all `tracks` are constant."""
    size = len(tracks[0])
    if not size:
        return iter(())
    changes = np.any([track[1:] != track[:-1] for track in tracks], axis=0)
    return pairwise([0, *(np.flatnonzero(changes) + 1).tolist(), size])


class RowCheck(NamedTuple):
    passed: bool
    text: str


def check_row(row: HostBatch, regions: np.ndarray, spec: Spec, is_timed: bool = False) -> Iterator[RowCheck]:
    """Check the labels, loss weights, stop label and plan schedule of `row`.

    `is_timed` is true if the row has word start times, so that the view reports how the schedule matches them.
    """
    ids, labels, weights = row["input_ids"], row["labels"], row["loss_weights"]
    has_label = labels != IGNORE_INDEX
    yield _check_labels(ids, labels, has_label)
    if weights[~has_label].any():
        yield RowCheck(False, "positions without a label have a weight")
    if has_label[regions >= Region.PADDING].any():
        yield RowCheck(False, "padding has labels")

    trained = (has_label & (weights > 0))[spec.layout.get_stop_mask(row, regions, spec)]
    if not len(trained):
        yield RowCheck(False, "no stop: the row is truncated")
    elif trained.all():
        yield RowCheck(True, "the stop is trained")
    else:
        yield RowCheck(False, "the stop is masked out")
    if spec.plan and "plan_lengths" in row and row["plan_lengths"]:
        yield _check_plan(row, spec.vocab, spec.plan, is_timed)


def _check_labels(ids: np.ndarray, labels: np.ndarray, has_label: np.ndarray) -> RowCheck:
    if not has_label.any():
        return RowCheck(False, "no position has a label")
    if (labels == ids)[has_label].all():
        return RowCheck(True, "labels are unshifted")
    for shift in (1, 2, -1, -2):
        if (labels == np.roll(ids, -shift, axis=0))[2:-2][has_label[2:-2]].all():
            return RowCheck(False, f"labels are already shifted by {shift}, and the loss shifts them again")
    return RowCheck(False, "labels differ from input_ids")


def _check_plan(row: HostBatch, vocab: Vocab, plan: PlanSettings, is_timed: bool) -> RowCheck:
    word_count = int(row["plan_lengths"])
    audio = find_regions(row["input_ids"], row["attention_mask"], vocab).audio
    frames = np.count_nonzero(row["codes"][:, 0] >= 0)
    scheduled = np.flatnonzero(row["plan_schedule"] >= 0)
    covered = scheduled + plan.lookahead - audio.start
    order = row["plan_schedule"][scheduled]
    expected = frames if plan.schedule_mode == "stretch" else min(frames, row["plan_durations"].sum())
    if not np.array_equal(covered, np.arange(expected)) or (np.diff(order) < 0).any() or order.max() != word_count - 1:
        return RowCheck(False, "the plan's schedule has drifted from its frames")
    slots, bins = row["plan_slots"][:word_count], row["plan_bins"][:word_count]
    for column, table in enumerate((vocab.pitch_ids, vocab.duration_ids, vocab.energy_ids)):
        matches = row["input_ids"].take(slots[:, column], mode="clip") == table.take(bins[:, column], mode="clip")
        if not matches[bins[:, column] >= 0].all():
            return RowCheck(False, "plan_slots do not point at the plan's tokens")
    return RowCheck(True, "schedule and slots are consistent" + ("" if is_timed else " (word timing is not checked)"))


class TokenDetails(NamedTuple):
    text: str
    id: int
    position: int
    repeats: int = 1
    label: str = ""  # set only if it differs from the token


class TokenGroup(NamedTuple):
    """Consecutive tokens with the same region and loss weight."""

    region: Region
    start: int
    stop: int
    weight: str
    label: str
    tokens: list[TokenDetails]


class WordDetails(NamedTuple):
    number: int  # from 1, as in `generate --change`
    text: str
    pitch: int
    duration_bin: int
    energy: int
    duration: int
    start: int  # the positions that the schedule assigns to the word
    stop: int
    spoken: range | None = None  # the positions where it is spoken, if the row has word times


class RowDetails:
    """The tokens, codes, plan words and checks of one row. `word_starts` holds each word's first frame, if known."""

    def __init__(
        self,
        row: Mapping[str, Any],
        spec: Spec,
        title: str,
        word_starts: Sequence[int] = (),
        plan_error: DataError | None = None,
    ) -> None:
        self._word_starts = word_starts
        self.spec, self.title = spec, escape_control_characters(title)
        self._row = arrays = to_host_row(row)
        self.regions = get_row_regions(arrays, spec)
        self.checks = list(check_row(arrays, self.regions, spec, is_timed=bool(word_starts)))
        if plan_error:
            self.checks.insert(
                0, RowCheck(False, escape_control_characters(f"{plan_error.field}: {plan_error.reason}"))
            )
        size = len(self.regions)
        grid, labels = arrays["input_ids"].reshape(size, -1), arrays["labels"].reshape(size, -1)
        self._ids, self._labels = grid[:, 0], labels[:, 0]
        self.has_label = (labels != IGNORE_INDEX).any(axis=1)
        self.weights = arrays["loss_weights"].reshape(size, -1).max(axis=1)
        self._label_differs = ((labels != grid) & (labels != IGNORE_INDEX)).any(axis=1)
        self.token_texts = [escape_control_characters(piece) for piece in spec.vocab.pieces(self._ids)]
        self.codes = np.asarray(spec.layout.codes(arrays, spec)).reshape(size, -1)
        spoken_text = spec.layout.get_parallel_text_mask(arrays, self.regions, spec)
        self.has_text_track = spoken_text is not None
        self.is_spoken_text = np.zeros(size, bool) if spoken_text is None else spoken_text
        self.groups = list(self._group_tokens())
        self.words = list(self._iterate_words(spec.plan)) if spec.plan and "plan_lengths" in arrays else []
        self.window = self._find_window()
        self.summary_items = list(self._format_summary())

    @property
    def normalized_codes(self) -> np.ndarray:
        """Each code divided by its codebook size, as (positions, levels). Empty, BOS and EOS cells stay negative."""
        sizes = self.spec.layout.get_code_ranges(self.spec)[: self.codes.shape[1]]
        return np.where(self.codes >= 0, np.minimum(self.codes / sizes, 0.999), self.codes)

    @property
    def word_alignment_accuracy(self) -> float | None:
        """The fraction of spoken frames that the schedule assigns to the word spoken in them."""
        spoken = [(word, position) for word in self.words for position in word.spoken or ()]
        return sum(word.start <= position < word.stop for word, position in spoken) / len(spoken) if spoken else None

    def _find_window(self) -> range:
        """Return the positions that the code image covers."""
        in_voice = (self.regions == Region.VOICE) & (self.codes[:, 0] >= 0)
        code_positions = np.flatnonzero(in_voice | np.isin(self.regions, _CODE_REGIONS))
        last = np.flatnonzero(self.regions < Region.PADDING)[-1]
        return range(int(code_positions[0]) if len(code_positions) else 0, int(last) + 1)

    def _format_summary(self) -> Iterator[str]:
        frames = np.count_nonzero(self.codes[:, 0] >= 0)
        yield self.spec.layout.title
        yield f"{np.count_nonzero(self.regions < Region.PADDING):,} positions"
        yield f"{frames:,} frames of {self.codes.shape[1]} levels"
        if self.spec.codec:
            yield f"{frames / self.spec.codec.frame_rate:.1f} s"
        if self.words:  # plans omit pauses, so unplanned frames offset the schedule from the audio
            yield f"{sum(word.duration for word in self.words):,} frames planned"
        if (share := self.word_alignment_accuracy) is not None:
            yield f"{share:.0%} of spoken frames get their own word's plan"
        speaker = int(self._row.get("speaker_ids", -1))
        if name := self.spec.speakers.get(speaker):
            yield f"speaker {speaker} ({escape_control_characters(name)})"
        elif speaker >= 0:
            yield f"speaker {speaker}"

    def _group_tokens(self) -> Iterator[TokenGroup]:
        # Speech tokens form one group regardless of ids and weights; the code image shows those.
        speech = np.isin(self._ids, getattr(self.spec.vocab, "speech_ids", ()))
        weights, ids = np.where(speech, -1, self.weights), np.where(speech, -1, self._ids)
        for start, stop in find_constant_spans(self.regions, weights, self.has_label):
            if self._label_differs[start:stop].any():
                label = "labels differ"
            elif not self.has_label[start]:
                label = "no label"
            else:
                label = "labels = codes" if self.has_text_track else "labels = input"
            weight = ", ".join(f"{value:g}" for value in np.unique(self.weights[start:stop])[:4])
            tokens = [
                token
                for first, last in find_constant_spans(ids[start:stop])
                for token in self._iterate_tokens(start + first, start + last, bool(speech[start + first]))
            ]
            yield TokenGroup(Region(self.regions[start]), start, stop, weight, label, tokens)

    def _iterate_tokens(self, start: int, stop: int, speech: bool) -> Iterator[TokenDetails]:
        is_collapsed = speech or stop - start > 3
        for position in [start] if is_collapsed else range(start, stop):
            label = int(self._labels[position])
            text = "[SPEECH_n]" if speech else self.token_texts[position]
            differs = label >= 0 and label != self._ids[position]
            label_text = escape_control_characters(self.spec.vocab.decode([label])) if differs else ""
            yield TokenDetails(
                text, int(self._ids[position]), position, stop - start if is_collapsed else 1, label_text
            )

    def _iterate_words(self, plan: PlanSettings) -> Iterator[WordDetails]:
        row, count = self._row, int(self._row["plan_lengths"])
        prompt = self.spec.vocab.decode(self._ids[self.regions == Region.PROMPT][2:])
        names = [name for name in prompt.split() if any(map(str.isalpha, name))]
        if len(names) != count:
            names = list_plan_words(prompt)
        frames = np.flatnonzero(self.codes[:, 0] >= 0)
        bins, durations = row["plan_bins"].tolist(), row["plan_durations"].tolist()
        for index in range(count):
            positions = np.flatnonzero(row["plan_schedule"] == index) + plan.lookahead
            start, stop = (int(positions[0]), int(positions[-1]) + 1) if len(positions) else (0, 0)
            # The arrays contain no word text. The prompt's words are used only if their count matches the plan's.
            text = escape_control_characters(names[index]) if len(names) == count else ""
            pitch, duration_bin, energy = bins[index]
            spoken = None
            if index < len(self._word_starts) and len(frames):
                first = int(frames[0]) + self._word_starts[index]
                spoken = range(first, min(first + durations[index], int(frames[-1]) + 1))
            yield WordDetails(index + 1, text, pitch, duration_bin, energy, durations[index], start, stop, spoken)
