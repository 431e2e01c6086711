"""The frame layout: one position per codec frame, with all RVQ levels in `codes`, aligned or delayed."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_cot.corpus.plan_schema import PlanStatus
from mlx_cot.corpus.sources import Source
from mlx_cot.corpus.speech_schema import PROSODY_SIZE
from mlx_cot.corpus.validation import CorpusValidator, check_plans, validate_pitch_key
from mlx_cot.datasets.batch import (
    EMPTY_CODE,
    NO_WORD,
    CollateRequest,
    HostBatch,
    Key,
    SourceRows,
    gather_metadata,
)
from mlx_cot.datasets.report import RowFlag, set_row_flag
from mlx_cot.datasets.spec import Spec
from mlx_cot.datasets.speech_dataset import SpeechCorpus, SpeechDataset, get_code_dtype
from mlx_cot.errors import DataError, escape_control_characters
from mlx_cot.layouts.base import Layout
from mlx_cot.layouts.options import PLAN_MODES, PROSE_MODES, FrameOptions
from mlx_cot.layouts.plan_columns import PlanColumns, WordTable
from mlx_cot.layouts.sequence import (
    TAG_KEYS,
    DecodedRow,
    SegmentSizes,
    SegmentType,
    SequenceBuilder,
    ThinkingLayout,
    decode_speech,
    find_regions,
    get_sequence_metadata,
    validate_cot_mode,
)
from mlx_cot.layouts.word_timing import compute_timing
from mlx_cot.options import document_method_options
from mlx_cot.plan import BIN_FRAMES
from mlx_cot.storage.ragged import concatenate_ranges, copy_runs

_COVERAGE_WARNING_THRESHOLD = 0.95
_PLAN_KEYS = {
    "plan_schedule": Key(mx.int32, NO_WORD),
    "plan_slots": Key(mx.int32, NO_WORD),
    "plan_bins": Key(mx.int32, NO_WORD),
    "plan_durations": Key(mx.int32),
    "plan_lengths": Key(mx.int32),
    "word_indices": Key(mx.int32, NO_WORD),
}


class FrameDataset(SpeechDataset):
    """Speech rows with one position per codec frame, after a think block of prose, tags and a prosody plan.

    The text is `<BOS> [USER_PROMPT] prompt <THINK> prose tags <PLAN> words </PLAN> </THINK>`. The audio follows, with
    `<AUDIO>` as each frame's placeholder token. For three frames, two levels and two plan words (`.` is -1)::

        input_ids      </THINK> <AUDIO> <AUDIO> <AUDIO> <AUDIO> </AUDIO> <EOS>
        loss_weights   0.3      1       0.1     0.1     0.1     1        1
        codes[:, 0]    .        .       7       8       9       .        .
        codes[:, 1]    .        .       1       2       3       .        .
        plan_schedule  .        0       1       1       .       .        .

    `aligned=False` selects the delay pattern, which shifts level k by k positions::

        input_ids      </THINK> <AUDIO> <AUDIO> <AUDIO> <AUDIO> <AUDIO> </AUDIO> <EOS>
        codes[:, 0]    .        .       7       8       9       .       .        .
        codes[:, 1]    .        .       .       1       2       3       .        .

    The state at position p predicts `labels[p + 1]` and `codes[p + 1]`. Only `plan_schedule` is already shifted, by
    `plan_lookahead`. `source` is a path, a directory, a glob, a list of those, or an iterable of dicts.

    >>> row = {"prompt": "Hi", "speech_tokens": [7, 8], "residual_codes": [[1, 2]]}
    >>> FrameDataset([row], tokenizer="bytes", aligned=False)[0]["codes"][5:8].tolist()
    [[7, -1], [8, 1], [-1, 2]]
    """

    options: FrameOptions

    @document_method_options(FrameOptions)
    def __init__(self, source: Source, **keywords: Any) -> None:
        provided_options = FrameOptions.from_keywords(keywords)
        if provided_options.cot_mode in PLAN_MODES and provided_options.stage == 1:
            raise ValueError(f"stage=1 has no think block for cot_mode={provided_options.cot_mode!r}: omit stage")
        opened = SpeechCorpus(source, provided_options, plan_field=provided_options.plan_field)
        validator = opened.validator
        options = dataclasses.replace(
            provided_options, cot_mode=provided_options.cot_mode or _resolve_cot_mode(validator, provided_options)
        )
        plan_mode = options.cot_mode in PLAN_MODES
        if plan_mode:
            validate_pitch_key(validator)
            check_plans(validator)
        validator.raise_errors(opened.strict)
        self.plans = _load_plan_columns(opened, options) if plan_mode else None
        self._max_delay = 0 if options.aligned else opened.levels - 1

        too_many_frames = opened.frames > (options.max_frames or opened.frames)
        fitter = FrameLengthFitter(opened, options, self._max_delay, self.plans)
        if options.overlong == "error":
            is_candidate = validator.valid & ~too_many_frames
            opened.validate_lengths(
                fitter.get_segment_sizes().compute_lengths(), is_candidate, options, field="speech_tokens"
            )
        elif plan_mode:
            fitter.drop_reasoning()
        if options.overlong == "truncate":
            fitter.truncate_audio()
        segment_sizes = fitter.get_segment_sizes()
        has_prosody = opened.find_rows_with("prosody_vec").any(where=validator.valid)
        metadata = get_sequence_metadata(segment_sizes, fitter.flags, options) | {
            "frames": fitter.frames,
            "words": fitter.words,
        }
        metadata["plan_mismatch"] = (opened.corpus.rows.get_ragged("plan_mismatches").sizes > 0) & (fitter.words > 0)
        super().__init__(
            opened,
            FRAMES,
            options,
            metadata=metadata,
            drop_masks={"max_frames": too_many_frames},
            optional_keys=["prosody_vecs"] if has_prosody else [],
        )
        self._validate_plan_coverage(validator, required=plan_mode and provided_options.is_explicit("cot_mode"))
        if provided_options.is_explicit("cot_mode"):
            validate_cot_mode(validator, segment_sizes, self.stored_rows, options)

        plan_tokens = self.plans.tokens if self.plans else None
        self.sequences = SequenceBuilder(
            self.vocab,
            self.pad_id,
            _get_loss_weights(options),
            segment_sizes,
            self.corpus.tokens,
            fitter.spaced_tags,
            plan_tokens,
        )
        self._uses_all_levels = bool((np.diff(self._level_starts) == self.levels).all(where=validator.valid))
        self._warn_about_dropped_data()

    def count_word_frames(self, rows: np.ndarray) -> int:
        first_words = self.corpus.rows.get_ragged("plan_frames").starts[rows]
        duration_bins = self.corpus.rows["plan_bins"].reshape(-1, 3)[:, 1]
        used_bins = duration_bins[concatenate_ranges(first_words, self._metadata["words"][rows])]
        return int(np.bincount(used_bins, minlength=len(BIN_FRAMES)) @ BIN_FRAMES)

    def count_unaligned_plans(self, rows: np.ndarray) -> int:
        return len(self.plans.find_rows_without_words(rows)) if self.plans else 0

    def get_stored_word_starts(self, row: int) -> list[int]:
        return self.corpus.rows.get_ragged("plan_starts").item(row).tolist()

    def get_stored_word_timing(self, row: int) -> np.ndarray:
        columns, frame_count = self.corpus.rows, int(self.corpus.rows["frames"][row])
        durations = columns.get_ragged("plan_frames").item(row).copy()  # 0 for a word that has only dur_s
        seconds, frame_rate = columns.get_ragged("plan_seconds").item(row), self.spec.frame_rate
        if (
            columns["plan_status"][row] != PlanStatus.USABLE
            or len(columns.get_ragged("plan_mismatches").item(row))
            or self.get_stored_metadata("frames")[row] != frame_count
            or (len(seconds) and not frame_rate)
        ):
            return super().get_stored_word_timing(row)
        rounded_frames = np.rint(seconds * (frame_rate or 0))
        durations[durations == 0] = rounded_frames.clip(1)
        starts = columns.get_ragged("plan_starts").item(row)
        return compute_timing(durations, starts if len(starts) else None, frame_count)

    def find_warnings(self) -> Iterator[DataError]:
        yield from super().find_warnings()
        if not self.plans:
            return
        durations, rows = self.plans.durations, self.stored_rows
        plan_frames, frames = durations.compute_sums()[rows], self.corpus.rows["frames"][rows]
        # Each duration was rounded, so their sum may exceed the audio by half a frame per word.
        for index in np.flatnonzero(plan_frames > frames + durations.sizes[rows] // 2):
            reason = f"spans {plan_frames[index]:,} frames, but the audio has {frames[index]:,}: check plan_frame_rate"
            details = {
                "field": self.options.plan_field,
                "value": int(plan_frames[index]),
                "kind": "plan longer than audio",
            }
            yield self.corpus.make_error(int(rows[index]), reason, **details)

    def _validate_plan_coverage(self, validator: CorpusValidator, required: bool) -> None:
        options = self.options
        plan_count = int(np.count_nonzero(self.get_metadata("plan_status") == PlanStatus.USABLE))
        coverage = plan_count / len(self)
        summary = f"{plan_count:,} of {len(self):,} rows ({coverage:.1%}) have a usable plan"
        reason = None
        if required and not plan_count:
            reason = f"{summary}, but cot_mode={options.cot_mode!r} requires plans: check plan_field, or omit cot_mode"
        elif coverage < options.min_plan_coverage and (self.plans or not plan_count):
            reason = f"{summary}, below min_plan_coverage={options.min_plan_coverage}"
        if reason:
            raise validator.make_fatal_error(
                DataError(reason, file=self.corpus.name, field=options.plan_field, kind="plan coverage")
            )
        if self.plans and coverage < _COVERAGE_WARNING_THRESHOLD:
            logging.getLogger("mlx_cot").warning("%s: only %s", escape_control_characters(self.corpus.name), summary)

    def _build_batches(
        self, source_groups: list[SourceRows[FrameDataset]], request: CollateRequest, spec: Spec
    ) -> Iterator[HostBatch]:
        packed = self.sequences.build_sequences(source_groups, request)
        by_row, by_position, by_word = {"attention_mask": packed.lengths}, packed.arrays, {}
        count, size, audio_starts = (
            len(request.rows),
            len(by_position["input_ids"]),
            packed.starts[:, SegmentType.AUDIO],
        )

        grid = by_position["codes"] = np.full((size, spec.levels), EMPTY_CODE, get_code_dtype(spec))
        for source, indices, rows in source_groups:
            source._write_codes(grid, rows, audio_starts[indices])
        if self._max_delay:
            apply_delay_in_place(grid)

        if "prosody_vecs" in spec.keys:
            vectors = by_row["prosody_vecs"] = np.zeros((count, PROSODY_SIZE), np.float32)
            for source, indices, rows in source_groups:
                vectors[indices] = source.corpus.rows["prosody"].reshape(-1, PROSODY_SIZE)[rows]

        if "plan_schedule" in spec.keys:
            words = by_row["plan_lengths"] = gather_metadata(source_groups, "words", count)
            schedule = by_position["plan_schedule"] = np.full(size, NO_WORD, np.int16)
            word_indices = by_position["word_indices"] = np.full(size, NO_WORD, np.int16)
            table = WordTable(request.get_row_sizes(2), packed.starts[:, SegmentType.PLAN] - packed.starts[:, 0])
            for source, indices, rows in source_groups:
                if source.plans:
                    schedule_starts = audio_starts[indices] - source.options.plan_lookahead
                    source.plans.write_schedule(schedule, rows, source._metadata["frames"][rows], schedule_starts)
                    prompts = packed.sizes[indices, SegmentType.PROMPT], packed.starts[indices, SegmentType.PROMPT]
                    source.plans.write_word_indices(word_indices, rows, *prompts)
                    source.plans.write_words(table, indices, rows, words[indices])
            by_word = table.arrays
        return request.split(by_row, by_position, by_word)

    def _write_codes(self, grid: np.ndarray, rows: np.ndarray, offsets: np.ndarray) -> None:
        levels, stored, frames = self.levels, self._codes.values, self._metadata["frames"][rows]
        if self._uses_all_levels and grid.dtype == np.int16:
            copy_runs(grid.ravel(), offsets * levels, stored.view(np.int16), self._codes.starts[rows], frames * levels)
            return
        locations = zip(*(array.tolist() for array in (offsets, frames, *self._locate_codes(rows))), strict=True)
        for offset, count, start, width in locations:
            grid[offset : offset + count] = stored[start : start + count * width].reshape(count, width)[:, :levels]


class FrameLayout(ThinkingLayout):
    """The layout of `FrameDataset`: "frames" with aligned levels, or "delay" with the delay pattern."""

    options = FrameOptions

    def __init__(self, delayed: bool) -> None:
        self.name = "delay" if delayed else "frames"
        self.delayed = delayed
        self.implied_options = {"aligned": False} if delayed else {}
        self.optional_keys = {"prosody_vecs": Key(mx.float32)}

    @property
    def title(self) -> str:
        return "delay pattern" if self.delayed else "aligned frames"

    def select_variant(self, options: Mapping[str, Any]) -> Layout:
        return FRAMES if options.get("aligned", not self.delayed) else DELAY

    def open(self, source: Source, **options: Any) -> FrameDataset:
        return FrameDataset(source, **{**self.implied_options, **options})

    def keys(self, spec: Spec) -> dict[str, Key]:
        keys = {"codes": Key(mx.int32, EMPTY_CODE)}
        return keys | _PLAN_KEYS if spec.options["cot_mode"] in PLAN_MODES else keys

    def decode(self, row: HostBatch, spec: Spec) -> DecodedRow:
        regions = find_regions(row["input_ids"], row["attention_mask"], spec.vocab)
        codes = row["codes"][regions.audio]
        return decode_speech(row, spec.vocab, regions, revert_delay(codes) if self.delayed else codes)

    def codes(self, row: HostBatch, spec: Spec) -> np.ndarray:
        return row["codes"]


FRAMES, DELAY = FrameLayout(delayed=False), FrameLayout(delayed=True)


class FrameLengthFitter:
    """Computes the segment sizes of all stored rows, and shortens the rows above `max_seq_len`.

    `max_delay` is the number of positions that the delay pattern adds. `flags` records each change as `RowFlag` bits.
    """

    def __init__(self, opened: SpeechCorpus, options: FrameOptions, max_delay: int, plans: PlanColumns | None) -> None:
        self._max_length, self._max_delay, self._plans = options.max_seq_len, max_delay, plans
        texts, count = opened.get_text_sizes(), len(opened.frames)
        self._prompt = texts.prompt
        self.frames = opened.frames
        self.flags = np.zeros(count, np.uint8)
        self._stop = np.ones(count, bool)
        self.words = self._plan = self._full_plan = np.zeros_like(self.frames)
        if plans:
            self.words, self._plan, self._full_plan = plans.words, plans.sizes, plans.tokens.sizes
            set_row_flag(self.flags, RowFlag.PLAN_WORDS_WITHOUT_FRAMES, self._plan < self._full_plan)

        mode, has_tags = options.cot_mode, opened.find_rows_with(*TAG_KEYS)
        if options.stage in (1, 2):
            has_think_block = np.full(count, options.stage == 2)
        else:
            has_think_block = opened.find_rows_with("reasoning") | (self.words > 0)
        if options.stage is None and mode in ("tags", "tags+plan"):
            has_think_block |= has_tags

        max_tokens = 2**31 - 1 if options.max_reasoning_tokens is None else options.max_reasoning_tokens
        writes_prose = has_think_block & (mode in PROSE_MODES)
        prose = texts.prose * writes_prose
        self._prose = np.minimum(prose, max_tokens)
        set_row_flag(self.flags, RowFlag.PROSE_CUT, prose > max_tokens)

        # "tags" gives a row without tags the defaults; the plan modes write only the tags that a row has.
        writes_tags = has_think_block & (has_tags if mode in ("tags+plan", "full") else mode == "tags")
        self.spaced_tags = self._prose > 0
        tags = np.where(self.spaced_tags, texts.spaced_tags, texts.tags) * writes_tags
        self._tags = np.minimum(tags, max_tokens)
        set_row_flag(self.flags, RowFlag.TAGS_CUT, tags > max_tokens)

    def get_segment_sizes(self) -> SegmentSizes:
        return self._get_segment_sizes(slice(None), self._plan, self.frames, self._stop)

    def _get_segment_sizes(
        self, rows: np.ndarray | slice, plan: np.ndarray, frames: np.ndarray, stop: np.ndarray
    ) -> SegmentSizes:
        prose, tags = self._prose[rows], self._tags[rows]
        return SegmentSizes(
            self._prompt[rows], prose + tags + plan > 0, prose, tags, plan, frames + self._max_delay, stop
        )

    def drop_reasoning(self) -> None:
        """Remove prose, then tags, from overlong rows. As in the PyTorch code, words without frames count."""
        for text, flag in ((self._prose, RowFlag.PROSE_SHED), (self._tags, RowFlag.TAGS_SHED)):
            is_overlong = (
                self._get_segment_sizes(slice(None), self._full_plan, self.frames, self._stop).compute_lengths()
                > self._max_length
            )
            set_row_flag(self.flags, flag, is_overlong & (text > 0))
            text[is_overlong] = 0

    def truncate_audio(self) -> None:
        """Binary-search the most frames of each overlong row that fit with their plan words; 0 if none does."""
        rows = np.flatnonzero(self.get_segment_sizes().compute_lengths() > self._max_length)
        no_stop = np.zeros(len(rows), bool)

        def count_plan_prefix(frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            if not self._plans:
                return np.zeros_like(frames), np.zeros_like(frames)
            return self._plans.count_prefix_words(rows, np.maximum(frames, 1))

        lower, upper = np.zeros(len(rows), np.int32), self.frames[rows] + 1
        while (upper - lower > 1).any():
            middle = (lower + upper) // 2
            fits_limit = (
                self._get_segment_sizes(rows, count_plan_prefix(middle)[1], middle, no_stop).compute_lengths()
                <= self._max_length
            )
            lower, upper = np.where(fits_limit, middle, lower), np.where(fits_limit, upper, middle)
        self.frames, self.words, self._plan = self.frames.copy(), self.words.copy(), self._plan.copy()
        self.frames[rows], self._stop[rows] = lower, False
        self.words[rows], self._plan[rows] = count_plan_prefix(lower)


def apply_delay_in_place(grid: np.ndarray) -> None:
    """Delay level k of a (positions, levels) `grid` by k positions.

    Every run of frames must be followed by levels - 1 empty positions.
    """
    for level in range(1, grid.shape[1]):
        grid[level:, level] = grid[:-level, level]
        grid[:level, level] = EMPTY_CODE


def apply_delay(codes: np.ndarray) -> np.ndarray:
    """Apply the delay pattern: (frames, levels) -> (frames + levels - 1, levels), padded with -1."""
    grid = np.pad(np.asarray(codes, np.int32), ((0, codes.shape[1] - 1), (0, 0)), constant_values=EMPTY_CODE)
    apply_delay_in_place(grid)
    return grid


def revert_delay(grid: np.ndarray) -> np.ndarray:
    """Undo the delay pattern: (positions, levels) -> (positions - levels + 1, levels), the complete frames."""
    positions, levels = grid.shape
    frames = max(0, positions - levels + 1)
    return np.stack([grid[level : level + frames, level] for level in range(levels)], axis=1)


def _resolve_cot_mode(validator: CorpusValidator, options: FrameOptions) -> Any:
    statuses = validator.corpus.rows["plan_status"]
    has_plans = ((statuses == PlanStatus.USABLE) | (statuses == PlanStatus.FAULTY)).any(where=validator.valid)
    return "full" if has_plans and options.stage != 1 else "prose"


def _load_plan_columns(opened: SpeechCorpus, options: FrameOptions) -> PlanColumns:
    corpus = opened.corpus
    if not opened.vocab.plan_tokens:
        hint = "use Vocab(plan_tokens=True), or cot_mode prose, tags or none"
        raise ValueError(f"cot_mode={options.cot_mode!r} requires plan tokens: {hint}")
    frame_rate = options.plan_frame_rate or (opened.codec.frame_rate if opened.codec else None)
    if frame_rate is None:
        in_seconds = (corpus.rows.get_ragged("plan_seconds").sizes > 0) & opened.validator.valid
        if in_seconds.any():
            reason = "has a word with only dur_s, which requires a frame rate: set codec or plan_frame_rate"
            error = corpus.make_error(int(in_seconds.argmax()), reason, field=options.plan_field, kind="frame rate")
            raise opened.validator.make_fatal_error(error)
    return PlanColumns(corpus, opened.vocab, options.plan_schedule_mode, frame_rate)


def _get_loss_weights(options: FrameOptions) -> dict[SegmentType, float]:
    weights = {
        **dict.fromkeys((SegmentType.THINK_OPEN, SegmentType.PROSE, SegmentType.THINK_CLOSE), options.reasoning_weight),
        SegmentType.TAGS: options.reasoning_weight if options.tag_weight is None else options.tag_weight,
        **dict.fromkeys((SegmentType.PLAN_OPEN, SegmentType.PLAN, SegmentType.PLAN_CLOSE), options.plan_weight),
        **dict.fromkeys((SegmentType.AUDIO_OPEN, SegmentType.AUDIO_CLOSE, SegmentType.EOS), 1.0),
    }
    if options.audio_continue_weight:
        weights[SegmentType.AUDIO] = options.audio_continue_weight
    return weights
