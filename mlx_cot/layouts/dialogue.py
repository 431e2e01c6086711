"""The dialogue layout of MOSS-TTS-Realtime: a reference voice and turns, with labels on the assistant's audio."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mlx_cot.corpus.dialogue_schema import ASSISTANT, DialogueSchema
from mlx_cot.corpus.sources import Source
from mlx_cot.corpus.store import Corpus
from mlx_cot.corpus.validation import CorpusValidator, check_orientation, validate_key_names
from mlx_cot.datasets.batch import (
    EMPTY_CODE,
    IGNORE_INDEX,
    CollateRequest,
    HostBatch,
    Key,
    SourceRows,
    gather_metadata,
    index_source_rows,
)
from mlx_cot.datasets.corpus_dataset import CorpusDataset, OpenedCorpus, Transcript
from mlx_cot.datasets.report import RowFlag
from mlx_cot.datasets.spec import Spec
from mlx_cot.errors import DataError
from mlx_cot.layouts.base import AUDIO_BOS_MARK, AUDIO_EOS_MARK, Layout, Region
from mlx_cot.layouts.dialogue_format import DecodedDialogue, DialogueFormat
from mlx_cot.layouts.options import DialogueOptions
from mlx_cot.options import document_method_options
from mlx_cot.storage.ragged import Ragged, concatenate_ranges


class DialogueDataset(CorpusDataset):
    """Conversations as (positions, 1 + channels) grids: text in column 0, and the RVQ codes beside it.

    The system prompt and an optional reference voice precede the turns. In a turn, the text leads the audio by
    `delay_tokens_len` tokens. An assistant turn with a lead of 3 and two channels (`.` is `audio_channel_pad`, and
    `-` is -100)::

        input_ids[:, 0]  header  H  e  l    l   o   <text_pad>  <text_pad>
        input_ids[:, 1]  .       .  .  BOS  10  20  30          EOS
        input_ids[:, 2]  .       .  .  .    11  21  31          .
        labels[:, 1]     -       -  -  -    10  20  30          EOS
        labels[:, 2]     -       -  -  -    11  21  31          -

    Labels are unshifted, and only assistant turns have them. `source` is a path, a directory, a glob, a list of
    those, or an iterable of dicts.

    >>> turn = {"role": "assistant", "text": "Hi", "audio_codes": [[5] * 16]}
    >>> DialogueDataset([{"conversations": [turn]}], tokenizer="bytes")[0]["labels"][-3:, 1].tolist()
    [-100, 5, 1026]
    """

    options: DialogueOptions

    @document_method_options(DialogueOptions)
    def __init__(self, source: Source, **keywords: Any) -> None:
        options = DialogueOptions.from_keywords(keywords)
        vocab = DialogueFormat(options.tokenizer, options, options.cache_dir)
        opened = OpenedCorpus(source, DialogueSchema(options.channels, options.text_language), vocab.encoder, options)
        validator, codec, columns = opened.validator, opened.codec, opened.corpus.rows
        if codec and codec.codebook_sizes[: options.channels] != (options.audio_channel_pad,) * options.channels:
            required_codebooks = f"{options.channels} codebooks of {options.audio_channel_pad}"
            raise ValueError(
                f"this dialogue layout takes {required_codebooks}, which the codec {codec.name!r} does not have"
            )
        validate_key_names(validator, opened.schema, unused=options.get_unused_keys())
        _validate_turns(validator, vocab)
        validator.raise_errors(opened.strict)

        kept_sizes = _compute_sizes(opened, vocab, options)
        self._turns = kept_sizes.turns
        self._codes, self._roles = columns.get_ragged("codes"), columns.get_ragged("roles")
        self._turn_frames, self._voice_frames = columns["turn_frames"], columns["voice_frames"]
        self._label_dtype = np.int16 if options.audio_eos_token < 2**15 else np.int32
        truncated = kept_sizes.turns < self._roles.sizes
        flags = np.where(truncated, np.uint8(RowFlag.TRUNCATED), np.uint8(0))
        spec = Spec.of(
            DIALOGUE, vocab, codec=codec, codebook_sizes=vocab.codebook_sizes, speakers={}, options=options.to_json()
        )
        super().__init__(
            opened,
            spec,
            dataclasses.replace(options, tokenizer=vocab, codec=codec),
            metadata={"length": kept_sizes.lengths, "frames": kept_sizes.frames, "flags": flags},
            drop_masks={"overlong": (kept_sizes.lengths > options.max_seq_len) | (kept_sizes.turns == 0)},
            names={},
        )
        self._warn_about_dropped_data()

    def iterate_transcripts(self) -> Iterator[Transcript]:
        texts = self.corpus.rows.get_ragged("texts")
        for row in self.stored_rows.tolist():
            for turn, item in enumerate(range(*self._roles.starts[row : row + 2])):
                yield Transcript(row, f"conversations[{turn}].text", texts.text(item), int(self._turn_frames[item]))

    def get_stored_texts(self, rows: np.ndarray) -> list[str]:
        return self.corpus.rows.get_ragged("texts").get_texts(self._roles.starts[rows])

    def get_written_texts(self, rows: np.ndarray) -> list[str]:
        texts, starts = self.corpus.rows.get_ragged("texts"), self._roles.starts
        return ["\n".join(map(texts.text, range(starts[row], starts[row + 1]))) for row in rows.tolist()]

    def count_stored_frames(self, rows: np.ndarray) -> np.ndarray:
        return Ragged(self._turn_frames, self._roles.starts).compute_sums()[rows]

    def get_reference_hashes(self, rows: np.ndarray) -> Ragged:
        return self.corpus.rows.get_ragged("reference_hashes").take(rows)

    def _build_batches(
        self, source_groups: list[SourceRows[DialogueDataset]], request: CollateRequest, spec: Spec
    ) -> Iterator[HostBatch]:
        lengths, source_rows = (
            gather_metadata(source_groups, "length", len(request.rows)),
            index_source_rows(source_groups),
        )
        first_row = 0
        for row_count, width, _ in request.shapes.tolist():
            shape = (row_count, width, 1 + self.levels)
            ids = self.vocab.make_padding_grid(row_count * width)
            labels = np.full(ids.shape, IGNORE_INDEX, self._label_dtype)
            for index in range(row_count):
                if first_row + index in source_rows:
                    source, row = source_rows[first_row + index]
                    source._write_row(ids, labels, index * width, row)
            yield {
                "input_ids": ids.reshape(shape),
                "labels": labels.reshape(shape),
                "loss_weights": (labels != IGNORE_INDEX).view(np.uint8).reshape(shape),
                "attention_mask": lengths[first_row : first_row + row_count],
            }
            first_row += row_count

    def _write_row(self, ids: np.ndarray, labels: np.ndarray, offset: int, row: int) -> None:
        vocab, tokens, row_start = self.vocab, self.corpus.tokens, offset
        first_turn, turns = self._roles.starts.item(row), self._turns.item(row)
        voice_frames = self._voice_frames.item(row)
        codes = self._codes.values[self._codes.starts.item(row) :].reshape(-1, self.options.channels)
        offset = vocab.write_prefix(ids, offset, codes[:voice_frames])
        frame_offset = voice_frames
        span = slice(first_turn, first_turn + turns)
        text_starts = tokens.starts[first_turn : first_turn + turns + 1].tolist()
        roles, sizes = self._roles.values[span].tolist(), self._turn_frames[span].tolist()
        for role, size, text_start, text_end in zip(roles, sizes, text_starts, text_starts[1:], strict=False):
            frames = codes[frame_offset : frame_offset + size]
            follows_a_block = offset > row_start
            header = vocab.headers[follows_a_block][role]
            audio_start = vocab.write_turn(ids, offset, header, tokens.values[text_start:text_end], frames)
            if role == ASSISTANT:
                labels[audio_start : audio_start + size, 1:] = frames
                labels[audio_start + size, 1] = self.options.audio_eos_token
            offset = audio_start + size + 1
            frame_offset += size


class DialogueLayout(Layout):
    """The layout of `DialogueDataset`."""

    name = "dialogue"
    options = DialogueOptions
    vocab_type = DialogueFormat
    has_think_block = False

    def open(self, source: Source, **options: Any) -> DialogueDataset:
        return DialogueDataset(source, **options)

    def keys(self, spec: Spec) -> dict[str, Key]:
        return {}

    def get_vocab_options(self, vocab: DialogueFormat) -> dict[str, Any]:
        return dataclasses.asdict(vocab.options)

    def get_shared_settings(self, spec: Spec) -> dict[str, Any]:
        special_values = (
            "audio_channel_pad",
            "audio_bos_token",
            "audio_eos_token",
            "audio_pad_token",
            "text_pad_token",
        )
        return {name: getattr(spec.vocab.options, name) for name in (*special_values, "delay_tokens_len")}

    def decode(self, row: HostBatch, spec: Spec) -> DecodedDialogue:
        return spec.vocab.decode_row(row)

    def regions(self, row: HostBatch, spec: Spec) -> np.ndarray:
        grid = row["input_ids"][row["attention_mask"]]
        regions = np.full(len(grid), Region.SYSTEM)
        voice, turns = spec.vocab.find_turns(grid)
        if voice.stop > voice.start:
            regions[voice.start - len(spec.vocab.voice_prompt_ids) : voice.stop] = Region.VOICE
        for turn in turns:
            regions[turn.header] = Region.HEADER
            regions[turn.header.stop :] = Region[turn.role.upper()]
        return regions

    def codes(self, row: HostBatch, spec: Spec) -> np.ndarray:
        codes, options = row["input_ids"][:, 1:], spec.vocab.options
        special_values = (options.audio_channel_pad, options.audio_bos_token, options.audio_eos_token)
        return np.select(
            [codes == mark for mark in special_values], [EMPTY_CODE, AUDIO_BOS_MARK, AUDIO_EOS_MARK], codes
        )

    def get_code_ranges(self, spec: Spec) -> tuple[int, ...]:
        return (spec.vocab.options.audio_channel_pad,) * spec.levels

    def get_stop_mask(self, row: HostBatch, regions: np.ndarray, spec: Spec) -> np.ndarray:
        stops = np.zeros(row["labels"].shape, bool)
        stops[:, 1] = (regions == Region.ASSISTANT) & (row["input_ids"][:, 1] == spec.vocab.options.audio_eos_token)
        return stops

    def get_parallel_text_mask(self, row: HostBatch, regions: np.ndarray, spec: Spec) -> np.ndarray:
        in_turns = np.isin(regions, (Region.USER, Region.ASSISTANT))
        return in_turns & (row["input_ids"][:, 0] != spec.vocab.text_pad_id)


DIALOGUE = DialogueLayout()


class _DialogueSizes(NamedTuple):
    """The turns, positions and frames that are kept of each stored row."""

    turns: np.ndarray
    lengths: np.ndarray
    frames: np.ndarray


def _compute_sizes(opened: OpenedCorpus, vocab: DialogueFormat, options: DialogueOptions) -> _DialogueSizes:
    """Compute each row's size. `overlong="truncate"` keeps the turns up to the last assistant turn that fits."""
    columns, limit = opened.corpus.rows, options.max_seq_len
    roles, turn_frames = columns.get_ragged("roles"), columns["turn_frames"]
    counts = roles.sizes

    def sum_by_row(by_turn: np.ndarray) -> np.ndarray:
        return Ragged(by_turn, roles.starts).compute_sums()

    turn = concatenate_ranges(0, counts)
    prefix_lengths = vocab.get_prefix_length(columns["voice_frames"])
    follows_a_block = (turn > 0) | (prefix_lengths.repeat(counts) > 0)
    header_sizes = np.array([[len(header) for header in pair] for pair in vocab.headers])
    headers = header_sizes[follows_a_block.astype(int), roles.values]
    sizes = vocab.get_turn_length(headers, opened.corpus.tokens.sizes, turn_frames)
    full_lengths = prefix_lengths + sum_by_row(sizes)
    opened.validate_lengths(full_lengths, opened.validator.valid, options, field="conversations")

    turns = counts
    if options.overlong == "truncate":
        ends = prefix_lengths.repeat(counts) + Ragged(sizes, roles.starts).compute_cumulative_sums()
        can_end = (ends <= limit) & (roles.values == ASSISTANT)
        max_turns = np.maximum.reduceat(np.where(can_end, turn + 1, 0), roles.starts[:-1])
        turns = np.where(full_lengths > limit, max_turns, counts)
    kept = turn < turns.repeat(counts)
    lengths, frames = prefix_lengths + sum_by_row(sizes * kept), sum_by_row(turn_frames * kept)
    return _DialogueSizes(turns.astype(np.int32), lengths.astype(np.int32), frames.astype(np.int32))


def _validate_turns(validator: CorpusValidator, vocab: DialogueFormat) -> None:
    corpus = validator.corpus
    check_orientation(validator, vocab.options.channels)
    validator.flag_rows(
        corpus.rows["peak"] >= vocab.options.audio_channel_pad, partial(_make_code_error, corpus, vocab)
    )
    text_sizes = corpus.tokens.sizes
    is_invalid = (text_sizes > vocab.get_max_text_length(corpus.rows["turn_frames"])) | (text_sizes == 0)
    invalid_turns = Ragged(is_invalid, corpus.rows.get_ragged("roles").starts)
    validator.flag_rows(invalid_turns.compute_sums() > 0, partial(_make_text_error, corpus, vocab, invalid_turns))


def _make_code_error(corpus: Corpus, vocab: DialogueFormat, row: int) -> DataError:
    columns, limit = corpus.rows, vocab.options.audio_channel_pad
    codes = columns.get_ragged("codes").item(row).reshape(-1, vocab.options.channels)
    frame, level = np.argwhere(codes >= limit)[0].tolist()
    code = int(codes[frame, level])
    turn_frames = Ragged(columns["turn_frames"], columns.get_ragged("roles").starts).item(row)
    starts = np.cumsum([0, columns["voice_frames"][row], *turn_frames])
    block = int(np.searchsorted(starts, frame, side="right")) - 1
    name = f"conversations[{block - 1}].audio_codes" if block else "ref_audio_codes"
    reason = f"is {code}, but the valid range is 0 to {limit - 1}: encode the audio with this model's codec"
    field = f"{name}[{frame - starts[block]}][{level}]"
    return corpus.make_error(row, reason, field=field, value=code, kind="out of range")


def _make_text_error(corpus: Corpus, vocab: DialogueFormat, invalid_turns: Ragged, row: int) -> DataError:
    turn = int(invalid_turns.item(row).argmax())
    index = int(invalid_turns.starts[row]) + turn
    tokens = len(corpus.tokens.item(index))
    reason = (
        vocab.format_text_length_error(tokens, int(corpus.rows["turn_frames"][index]))
        if tokens
        else "encodes to no tokens"
    )
    text = corpus.rows.get_ragged("texts").text(index)
    return corpus.make_error(row, reason, field=f"conversations[{turn}].text", value=text, kind="text too long")
