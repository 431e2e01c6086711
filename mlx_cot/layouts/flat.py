"""The flat layout: text and level-0 speech tokens in one stream, with the residual RVQ levels beside it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_cot.corpus.sources import Source
from mlx_cot.datasets.batch import EMPTY_CODE, IGNORE_INDEX, CollateRequest, HostBatch, Key, SourceRows
from mlx_cot.datasets.spec import Spec
from mlx_cot.datasets.speech_dataset import SpeechCorpus, SpeechDataset, get_code_dtype
from mlx_cot.layouts.options import PLAN_MODES, FlatOptions
from mlx_cot.layouts.sequence import (
    STOP_SIZE,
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
from mlx_cot.options import document_method_options
from mlx_cot.storage.ragged import concatenate_ranges


class FlatDataset(SpeechDataset):
    """Speech rows as one token stream, for a language model with speech tokens in its vocabulary.

    A row with two frames of two codebook levels, at the default weights (`.` is -100)::

        input_ids       <BOS> [USER_PROMPT] Oh <THINK> Sad </THINK> <AUDIO> [SPEECH_7] [SPEECH_8] </AUDIO> <EOS>
        labels          .     .             .  <THINK> Sad </THINK> <AUDIO> [SPEECH_7] [SPEECH_8] </AUDIO> <EOS>
        loss_weights    0     0             0  0.3     0.3 0.3      1       1          1          1        1
        speech_mask     0     0             0  0       0   0        0       1          1          0        0
        residual_codes  .     .             .  .       .   .        .       1          2          .        .

    Labels are unshifted: the state at position p predicts `labels[p + 1]`. `source` is a path, a directory, a glob,
    a list of those, or an iterable of dicts.

    >>> data = FlatDataset([{"prompt": "Hi", "speech_tokens": [7, 8]}], tokenizer="bytes")
    >>> data.vocab.decode(data[0]["input_ids"])
    '<BOS>[USER_PROMPT]Hi<AUDIO>[SPEECH_7][SPEECH_8]</AUDIO><EOS>'
    """

    options: FlatOptions

    @document_method_options(FlatOptions)
    def __init__(self, source: Source, **keywords: Any) -> None:
        if keywords.get("cot_mode") in PLAN_MODES:
            raise ValueError(
                f"cot_mode={keywords['cot_mode']!r} requires the frame layout: use FrameDataset (--layout frames)"
            )
        provided_options = FlatOptions.from_keywords(keywords)
        options = dataclasses.replace(provided_options, cot_mode=provided_options.cot_mode or "prose")
        opened = SpeechCorpus(source, options, codes_are_tokens=True, residuals_optional=True)
        opened.validator.raise_errors(opened.strict)

        segment_sizes = _compute_segment_sizes(opened, options)
        opened.validate_lengths(segment_sizes.compute_lengths(), opened.validator.valid, options, field="speech_tokens")
        if options.overlong == "truncate":
            segment_sizes = _truncate_audio(segment_sizes, options.max_seq_len)
        count = len(opened.corpus)
        metadata = get_sequence_metadata(segment_sizes, np.zeros(count, np.uint8), options) | {
            "frames": segment_sizes.audio
        }
        super().__init__(opened, FLAT, options, metadata=metadata, drop_masks={})
        if provided_options.is_explicit("cot_mode"):
            validate_cot_mode(opened.validator, segment_sizes, self.stored_rows, options)

        speech_weight = np.float32(1 if options.stage == 1 else options.lambda_s)
        self._semantic_weight = speech_weight * np.float32(options.semantic_weight)
        self.sequences = SequenceBuilder(
            self.vocab,
            self.pad_id,
            _get_loss_weights(options, speech_weight),
            segment_sizes,
            self.corpus.tokens,
            spaced_tags=np.zeros(count, bool),
            plans=None,
        )
        self._warn_about_dropped_data()

    def _build_batches(
        self, source_groups: list[SourceRows[FlatDataset]], request: CollateRequest, spec: Spec
    ) -> Iterator[HostBatch]:
        packed = self.sequences.build_sequences(source_groups, request)
        packed.arrays["speech_mask"] = packed.get_segment_mask(SegmentType.AUDIO)
        frames, audio_starts = packed.sizes[:, SegmentType.AUDIO], packed.starts[:, SegmentType.AUDIO]
        row_residuals: list[np.ndarray | None] = [None] * len(frames)
        for source, indices, rows in source_groups:
            source._write_speech(packed.arrays, rows, frames[indices], audio_starts[indices])
            if source.levels > 1:
                for index, codes in zip(indices.tolist(), source._get_residuals(rows, frames[indices]), strict=True):
                    row_residuals[index] = codes

        residuals = zip((audio_starts - packed.starts[:, 0]).tolist(), row_residuals, strict=True)
        for batch in request.split({"attention_mask": packed.lengths}, packed.arrays, {}):
            if spec.levels > 1:
                count, width = batch["input_ids"].shape
                batch["residual_codes"] = np.full((count, spec.levels - 1, width), IGNORE_INDEX, get_code_dtype(spec))
                for target, (offset, codes) in zip(batch["residual_codes"], residuals, strict=False):
                    if codes is not None:
                        target[:, offset : offset + len(codes)] = codes.T
            yield batch

    def _write_speech(self, arrays: HostBatch, rows: np.ndarray, frames: np.ndarray, offsets: np.ndarray) -> None:
        code_starts, get_stored_levels = self._locate_codes(rows)
        frame = concatenate_ranges(0, frames)
        positions = offsets.repeat(frames) + frame
        first_level = self._codes.values.take(code_starts.repeat(frames) + frame * get_stored_levels.repeat(frames))
        arrays["input_ids"][positions] = arrays["labels"][positions] = self.vocab.speech_ids.take(first_level)
        if self.options.level_cycle:
            arrays["loss_weights"][positions[frame % self.options.level_cycle == 0]] = self._semantic_weight

    def _get_residuals(self, rows: np.ndarray, frames: np.ndarray) -> list[np.ndarray | None]:
        """Return each row's (frames, levels - 1) residual codes, or None if it has only level 0."""
        stored, used_levels = self._codes.values, self.levels
        locations = zip(*(array.tolist() for array in (frames, *self._locate_codes(rows))), strict=True)
        return [
            stored[start : start + count * levels].reshape(count, levels)[:, 1:used_levels] if levels > 1 else None
            for count, start, levels in locations
        ]


class FlatLayout(ThinkingLayout):
    """The layout of `FlatDataset`."""

    name = "flat"
    options = FlatOptions

    def open(self, source: Source, **options: Any) -> FlatDataset:
        return FlatDataset(source, **options)

    def keys(self, spec: Spec) -> dict[str, Key]:
        keys = {"speech_mask": Key(mx.bool_)}
        if spec.levels > 1:
            keys["residual_codes"] = Key(mx.int32, IGNORE_INDEX)
        return keys

    def are_levels_compatible(self, one: int, other: int) -> bool:
        return one == other or 1 in (one, other)  # rows may have no residual codes

    def decode(self, row: HostBatch, spec: Spec) -> DecodedRow:
        regions = find_regions(row["input_ids"], row["attention_mask"], spec.vocab)
        codes = self.codes(row, spec)[regions.audio]
        has_residuals = (codes[:, 1:] >= 0).any()
        return decode_speech(row, spec.vocab, regions, codes if has_residuals else codes[:, :1])

    def codes(self, row: HostBatch, spec: Spec) -> np.ndarray:
        ids, speech_ids = row["input_ids"], spec.vocab.speech_ids
        code_by_id = np.full(
            len(spec.vocab) + 1, EMPTY_CODE, np.int32
        )  # the last entry is for a pad id past the vocabulary
        code_by_id[speech_ids] = np.arange(len(speech_ids))
        residuals = np.maximum(row.get("residual_codes", []), EMPTY_CODE)
        return np.column_stack([code_by_id.take(ids, mode="clip"), *residuals])


FLAT = FlatLayout()


def _compute_segment_sizes(opened: SpeechCorpus, options: FlatOptions) -> SegmentSizes:
    texts, mode = opened.get_text_sizes(), options.cot_mode
    count = len(texts.prompt)
    if options.stage in (1, 2):
        think = np.full(count, options.stage == 2)
    elif mode == "prose":
        think = opened.find_rows_with("reasoning")
    else:
        think = np.full(count, mode == "tags")
    zeros = np.zeros(count, np.int32)
    prose = np.where(think, texts.prose, 0) if mode == "prose" else zeros
    tags = np.where(think, texts.tags, 0) if mode == "tags" else zeros
    return SegmentSizes(texts.prompt, think, prose, tags, plan=zeros, audio=opened.frames, stop=np.ones(count, bool))


def _truncate_audio(segment_sizes: SegmentSizes, max_length: int) -> SegmentSizes:
    """Truncate the audio of rows above `max_length`, and remove their stop tokens."""
    excess = segment_sizes.compute_lengths() - max_length
    frames = np.clip(segment_sizes.audio + STOP_SIZE - excess, 0, segment_sizes.audio).astype(np.int32)
    return segment_sizes._replace(audio=frames, stop=excess <= 0)


def _get_loss_weights(options: FlatOptions, speech_weight: np.float32) -> dict[SegmentType, Any]:
    return {
        **dict.fromkeys(
            (SegmentType.THINK_OPEN, SegmentType.PROSE, SegmentType.TAGS, SegmentType.THINK_CLOSE), options.lambda_r
        ),
        **dict.fromkeys((SegmentType.AUDIO_OPEN, SegmentType.AUDIO), speech_weight),
        **dict.fromkeys((SegmentType.AUDIO_CLOSE, SegmentType.EOS), speech_weight * np.float32(options.eos_weight)),
    }
