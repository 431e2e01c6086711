"""The token sequence that the flat and frame layouts share, and its decoding.

Every row is the same 15 segments, any of which may be empty::

    <BOS> [USER_PROMPT] prompt <THINK> prose tags <PLAN> plan </PLAN> </THINK> <AUDIO> audio </AUDIO> <EOS> padding

A row is therefore described by its segment sizes. `np.repeat` expands per-segment ids and loss weights by those
sizes for many rows at once, and the text and plan tokens are then copied over their segments.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from mlx_cot.corpus.speech_schema import PROMPT_TEXT, PROSE_TEXT, SPACED_TAGS_TEXT, TAGS_TEXT, TEXTS_PER_ROW
from mlx_cot.corpus.validation import CorpusValidator
from mlx_cot.datasets.batch import IGNORE_INDEX, CollateRequest, HostBatch, SourceRows
from mlx_cot.datasets.report import RowFlag, set_row_flag
from mlx_cot.datasets.spec import Spec
from mlx_cot.errors import DataError
from mlx_cot.layouts.base import Layout, Region
from mlx_cot.layouts.options import SpeechOptions
from mlx_cot.layouts.plans import parse_plan
from mlx_cot.plan import PlanWord
from mlx_cot.storage.ragged import Ragged, copy_runs, copy_short_runs
from mlx_cot.tokenization.vocab import Vocab

TAG_KEYS = ("emotion_label", "pace", "pitch")


_MAX_ID = np.int32(2**31 - 1)


class SegmentType(IntEnum):
    """The segments of a row, in sequence order."""

    BOS, USER_PROMPT, PROMPT, THINK_OPEN, PROSE, TAGS, PLAN_OPEN, PLAN, PLAN_CLOSE, THINK_CLOSE = range(10)
    AUDIO_OPEN, AUDIO, AUDIO_CLOSE, EOS, PAD = range(10, 15)


SEGMENT_COUNT = len(SegmentType)

OPENING_SIZE, STOP_SIZE = 3, 2  # <BOS>, [USER_PROMPT] and <AUDIO>; </AUDIO> and <EOS>
_DELIMITER_COUNT = 2  # an opening and a closing token
_TEXT_SEGMENTS = np.array([SegmentType.PROMPT, SegmentType.PROSE, SegmentType.TAGS])
_TEXT_INDICES = np.array([[PROMPT_TEXT, PROSE_TEXT, TAGS_TEXT], [PROMPT_TEXT, PROSE_TEXT, SPACED_TAGS_TEXT]])


class SegmentSizes(NamedTuple):
    """The sizes of the variable segments, in positions, by stored row."""

    prompt: np.ndarray
    think: np.ndarray  # True if the row has a think block
    prose: np.ndarray
    tags: np.ndarray
    plan: np.ndarray  # the tokens of the plan's words
    audio: np.ndarray
    stop: np.ndarray  # True if the row ends with </AUDIO> and <EOS>

    def compute_lengths(self) -> np.ndarray:
        think_delimiters = _DELIMITER_COUNT * self.think
        plan_delimiters = _DELIMITER_COUNT * (self.plan > 0)
        think = think_delimiters + self.prose + self.tags + plan_delimiters + self.plan
        return OPENING_SIZE + self.prompt + think + self.audio + STOP_SIZE * self.stop


class PackedSequences(NamedTuple):
    """Concatenated rows, each padded to its batch's width."""

    arrays: HostBatch
    sizes: np.ndarray  # rows x segments
    starts: np.ndarray  # rows x segments, counted from the first row's start
    lengths: np.ndarray

    def get_segment_mask(self, segment: SegmentType) -> np.ndarray:
        """Return a mask of the positions in `segment`."""
        is_selected = np.zeros(self.sizes.shape, bool)
        is_selected[:, segment] = True
        return is_selected.repeat(self.sizes.ravel())


def encode_prompt(vocab: Vocab, text: str) -> list[int]:
    """Return the ids that precede the think block, or <AUDIO> if there is none, for the prompt `text`."""
    return [vocab.bos_id, vocab.user_prompt_id, *vocab.encode(text)]


class SequenceBuilder:
    """Builds `input_ids`, `labels` and `loss_weights`.

    Args:
        vocab: The source of the control token ids.
        pad_id: The id of padded positions.
        weights: The loss weight of each `SegmentType`. Segments without an entry get no label.
        segment_sizes: The sizes of each stored row.
        texts: The token ids of the corpus, `TEXTS_PER_ROW` items per stored row.
        spaced_tags: A mask of the stored rows whose tags are tokenized with a leading space.
        plans: The plan token ids of each stored row, or None without plans.
    """

    def __init__(
        self,
        vocab: Vocab,
        pad_id: int,
        weights: Mapping[SegmentType, float],
        segment_sizes: SegmentSizes,
        texts: Ragged,
        spaced_tags: np.ndarray,
        plans: Ragged | None,
    ) -> None:
        self._texts, self._plans = texts, plans
        self._spaced_tags = spaced_tags.view(np.uint8)
        control_ids = {
            SegmentType.BOS: vocab.bos_id,
            SegmentType.USER_PROMPT: vocab.user_prompt_id,
            SegmentType.EOS: vocab.eos_id,
            SegmentType.PAD: pad_id,
        }
        control_ids |= {SegmentType.THINK_OPEN: vocab.think_start_id, SegmentType.THINK_CLOSE: vocab.think_end_id}
        control_ids |= {SegmentType.PLAN_OPEN: vocab.plan_start_id, SegmentType.PLAN_CLOSE: vocab.plan_end_id}
        control_ids |= {
            SegmentType.AUDIO_OPEN: vocab.audio_start_id,
            SegmentType.AUDIO: vocab.audio_start_id,
            SegmentType.AUDIO_CLOSE: vocab.audio_end_id,
        }
        self._ids = np.array([[control_ids.get(segment, 0) for segment in SegmentType]], np.int32)
        self._weights = np.array([weights.get(segment, 0) for segment in SegmentType], np.float32)
        self._has_label = np.array([segment in weights for segment in SegmentType])

        has_plan = segment_sizes.plan > 0
        sizes: dict[int, Any] = {
            SegmentType.BOS: 1,
            SegmentType.USER_PROMPT: 1,
            SegmentType.PROMPT: segment_sizes.prompt,
        }
        sizes |= {
            SegmentType.THINK_OPEN: segment_sizes.think,
            SegmentType.PROSE: segment_sizes.prose,
            SegmentType.TAGS: segment_sizes.tags,
            SegmentType.THINK_CLOSE: segment_sizes.think,
        }
        sizes |= {
            SegmentType.PLAN_OPEN: has_plan,
            SegmentType.PLAN: segment_sizes.plan,
            SegmentType.PLAN_CLOSE: has_plan,
        }
        sizes |= {
            SegmentType.AUDIO_OPEN: 1,
            SegmentType.AUDIO: segment_sizes.audio,
            SegmentType.AUDIO_CLOSE: segment_sizes.stop,
            SegmentType.EOS: segment_sizes.stop,
        }
        size_dtype = np.min_scalar_type(max(int(np.max(size)) for size in sizes.values()))
        self._sizes = np.zeros((len(has_plan), SEGMENT_COUNT), size_dtype)
        for segment, size in sizes.items():
            self._sizes[:, segment] = size

    def build_sequences(self, source_groups: Sequence[SourceRows], request: CollateRequest) -> PackedSequences:
        """Build the rows of `request`. Each source uses its own `sequences`; all share one vocabulary."""
        row_count = len(request.rows)
        sizes = np.zeros((row_count, SEGMENT_COUNT), np.intp)
        weights = np.zeros((row_count, SEGMENT_COUNT), np.float32)
        has_label = np.zeros((row_count, SEGMENT_COUNT), bool)
        for source, indices, rows in source_groups:
            builder: SequenceBuilder = source.sequences
            sizes[indices], weights[indices], has_label[indices] = (
                builder._sizes[rows],
                builder._weights,
                builder._has_label,
            )
        if request.drop_prompt is not None:
            sizes[request.drop_prompt, SegmentType.PROMPT] = 0
        lengths = sizes.sum(axis=1)
        sizes[:, SegmentType.PAD] = request.get_row_sizes(1) - lengths
        run_lengths = sizes.ravel()
        starts = (run_lengths.cumsum() - run_lengths).reshape(row_count, SEGMENT_COUNT)

        ids = self._ids.repeat(row_count, axis=0).repeat(run_lengths)
        for source, indices, rows in source_groups:
            source.sequences._write_tokens(ids, rows, starts[indices], sizes[indices])
        labels = np.where(has_label, _MAX_ID, np.int32(IGNORE_INDEX)).repeat(run_lengths)
        np.minimum(labels, ids, out=labels)  # several times as fast as np.where over all positions
        arrays = {"input_ids": ids, "labels": labels, "loss_weights": weights.repeat(run_lengths)}
        return PackedSequences(arrays, sizes, starts, lengths)

    def _write_tokens(self, ids: np.ndarray, rows: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> None:
        texts = _TEXT_INDICES[self._spaced_tags[rows]] + TEXTS_PER_ROW * rows[:, None]
        text_starts, text_sizes = starts[:, _TEXT_SEGMENTS].ravel(), sizes[:, _TEXT_SEGMENTS].ravel()
        copy_short_runs(ids, text_starts, self._texts.values, self._texts.starts[texts.ravel()], text_sizes)
        if self._plans is not None:
            copy_runs(
                ids,
                starts[:, SegmentType.PLAN],
                self._plans.values,
                self._plans.starts[rows],
                sizes[:, SegmentType.PLAN],
            )


class DecodedRow(NamedTuple):
    """The result of `decode` in the flat and frame layouts."""

    prompt: str
    think: str  # prose and tags
    plan: list[PlanWord]
    codes: np.ndarray  # frames x levels, without delay
    durations: list[int]  # of the plan's words, in frames
    stops: bool  # false for a truncated row


class SequenceRegions(NamedTuple):
    """The slices of a sequence. `think` and `plan` include their delimiters; `audio` is only the frames."""

    prompt: slice
    think: slice
    plan: slice
    audio: slice
    length: int


def find_regions(ids: np.ndarray, attention_mask: np.ndarray, vocab: Vocab) -> SequenceRegions:
    """Locate the regions of one right-padded row by its control tokens."""
    tokens = ids[: np.count_nonzero(attention_mask)].tolist()

    def find_token(token: int, default: int) -> int:
        return tokens.index(token) if token in tokens else default

    audio_start = find_token(vocab.audio_start_id, len(tokens))
    think_start = find_token(vocab.think_start_id, audio_start)
    plan_start = find_token(vocab.plan_start_id, max(think_start, audio_start - 1))
    return SequenceRegions(
        prompt=slice(2, think_start),
        think=slice(think_start, audio_start),
        plan=slice(plan_start, find_token(vocab.plan_end_id, plan_start - 1) + 1),
        audio=slice(audio_start + 1, find_token(vocab.audio_end_id, len(tokens))),
        length=len(tokens),
    )


def decode_speech(row: HostBatch, vocab: Vocab, regions: SequenceRegions, codes: np.ndarray) -> DecodedRow:
    """Decode the text and plan of `row`. `codes` is its (frames, levels) audio without delay."""
    ids = row["input_ids"]
    plan = parse_plan(vocab, ids[regions.plan]) or []
    return DecodedRow(
        prompt=vocab.decode(ids[regions.prompt]),
        think=vocab.decode(ids[regions.think.start + 1 : regions.plan.start]),
        plan=plan,
        codes=codes,
        durations=row["plan_durations"][: len(plan)].tolist() if "plan_durations" in row else [],
        stops=regions.audio.stop < regions.length,
    )


class ThinkingLayout(Layout):
    """A layout whose sequences have a think block before the audio."""

    def regions(self, row: HostBatch, spec: Spec) -> np.ndarray:
        spans = find_regions(row["input_ids"], row["attention_mask"], spec.vocab)
        regions = np.full(spans.length, Region.PROMPT)
        regions[spans.think] = Region.THINK
        regions[spans.plan] = Region.PLAN
        regions[spans.think.stop :] = Region.AUDIO
        regions[spans.audio.stop :] = Region.STOP
        return regions


def get_sequence_metadata(segment_sizes: SegmentSizes, flags: np.ndarray, options: SpeechOptions) -> dict[str, Any]:
    """Return the `ROW_METADATA` columns that follow from `segment_sizes`. Updates `flags` in place."""
    set_row_flag(flags, RowFlag.NO_THINK_BLOCK, ~segment_sizes.think)
    set_row_flag(flags, RowFlag.TRUNCATED, ~segment_sizes.stop)
    return {
        "length": segment_sizes.compute_lengths().astype(np.int32),
        "prompt": segment_sizes.prompt,
        "flags": flags,
        "cfg_dropout": options.cfg_dropout,
    }


def validate_cot_mode(
    validator: CorpusValidator, segment_sizes: SegmentSizes, rows: np.ndarray, options: SpeechOptions
) -> None:
    """Raise a DataError if an explicit `cot_mode` gives none of the kept `rows` any reasoning tokens."""
    mode = options.cot_mode
    if mode == "none" or (mode == "prose" and options.stage == 1):  # how the PyTorch code disables reasoning
        return
    if (segment_sizes.prose + segment_sizes.tags + segment_sizes.plan)[rows].any():
        return
    if options.stage == 1:
        cause = "stage=1 has no think block: omit stage"
    elif mode == "prose" and options.stage != 2:
        cause = "no retained row has `reasoning`: add that field, or choose another cot_mode"
    elif options.stage == "auto":
        cause = "with stage='auto', tags alone do not enable the think block: omit stage"
    else:
        cause = "no retained row has the required fields, or max_reasoning_tokens or max_seq_len is too small"
    reason = f"cot_mode={mode!r} has no effect, because no row has a think block: {cause}"
    raise validator.make_fatal_error(DataError(reason, file=validator.corpus.name, kind="no row thinks"))
