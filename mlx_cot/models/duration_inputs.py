"""Host-side inputs of the duration-based model, derived from a frame batch or from a text to generate.

A *plan* here is an integer array (1 + words, 4) in the field order of `nn.duration`, with -1 for an absent field.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_cot.datasets.batch import FILLER_ROW, NO_WORD, ROW_WEIGHTS, Batch, HostBatch, to_numpy
from mlx_cot.datasets.dataset import Dataset
from mlx_cot.layouts.sequence import find_regions
from mlx_cot.layouts.word_timing import FRAME_FEATURE_COUNT, align_frames, compute_timing
from mlx_cot.nn.convolution import DROPOUT_MASK_COUNT
from mlx_cot.nn.duration import DURATION, ENERGY, PAUSE, PITCH
from mlx_cot.plan import ENERGY_BINS, PITCH_BINS
from mlx_cot.tokenization.symbols import QUESTION_MARKS, SymbolSequence, split_symbols
from mlx_cot.tokenization.vocab import Vocab

FEATURE_COUNT = FRAME_FEATURE_COUNT + 3 * 4  # timing, and the bins of the previous, current and next word
WORD_TIMING = "word_timing"  # an optional batch key (b, 1 + words, 2), with -1 on padding


class TrainingRow(NamedTuple):
    """One row of a batch. Without word timing, `plan` and `codes` train nothing and are empty."""

    row_id: int
    speaker_id: int | None
    weight: float
    text: str
    sequence: SymbolSequence
    think_ids: list[int]
    plan: np.ndarray
    codes: np.ndarray


class DropoutRates(NamedTuple):
    """The probabilities of hiding a frame's previous code, a row's text from its frames, and a row's plan bins."""

    history: float
    text: float
    plan: float


class InputEncoder:
    """Maps texts, think tokens and speakers to embedding rows, from 1. Row 0 is for all unknown ids."""

    def __init__(
        self, vocab: Vocab, phonemes: str | None, symbols: Sequence[int], tokens: Sequence[int], speakers: Sequence[int]
    ) -> None:
        self._vocab, self._phonemes = vocab, phonemes
        self._symbol_rows, self._token_rows = _number_rows(symbols), _number_rows(tokens)
        self._speaker_rows = _number_rows(speakers)

    def split_text(self, text: str, splits_compounds: bool = False) -> SymbolSequence:
        return split_symbols(text, splits_compounds, self._phonemes)

    def find_unknown_phonemes(self, word: str) -> str:
        """Return the phonemes of `word` that have no embedding. Diacritics and marks are not phonemes."""
        symbols = self.split_text(word).symbols.tolist()
        unknown = {chr(symbol) for symbol in symbols if symbol not in self._symbol_rows}
        return "".join(sorted(symbol for symbol in unknown if unicodedata.category(symbol) in ("Ll", "Lo")))

    def map_tokens(self, ids: Sequence[int]) -> np.ndarray:
        return np.array([self._token_rows.get(token, 0) for token in ids], np.int32)

    def encode_texts(self, sequences: Sequence[SymbolSequence], speaker_ids: Sequence[int | None]) -> HostBatch:
        """Return the padded inputs of the symbol and word encoders."""
        symbols = [[self._symbol_rows.get(code, 0) for code in sequence.symbols.tolist()] for sequence in sequences]
        return {
            "symbols": pad_rows([np.array(row, np.int32) for row in symbols], -1),
            "stresses": pad_rows([sequence.stresses.astype(np.int32) for sequence in sequences], 0),
            "spans": pad_rows([sequence.spans for sequence in sequences], -1),
            "word_features": pad_rows([_compute_word_features(sequence) for sequence in sequences], 0),
            "speakers": np.array([self._speaker_rows.get(speaker, 0) for speaker in speaker_ids], np.int32),
        }

    def encode_rows(self, rows: Sequence[TrainingRow]) -> HostBatch:
        """Return the padded inputs and targets of `rows`. Targets are -1 on padding."""
        vocab, sequences, plans = self._vocab, [row.sequence for row in rows], [row.plan for row in rows]
        think_rows = [self.map_tokens([vocab.think_start_id, *row.think_ids, vocab.think_end_id]) for row in rows]
        think_labels = pad_rows([tokens[1:] for tokens in think_rows], -1)
        think_labels[[row.row_id == FILLER_ROW for row in rows]] = -1
        codes = pad_rows([row.codes for row in rows], -1)
        return {
            **self.encode_texts(sequences, [row.speaker_id for row in rows]),
            **encode_frames(sequences, plans),
            "think_tokens": pad_rows([tokens[:-1] for tokens in think_rows], -1),
            "think_labels": think_labels,
            "plan": pad_rows(plans, -1),
            "codes": codes,
            "previous_codes": np.pad(codes[:, :-1, 0], [(0, 0), (1, 0)], constant_values=-1),
        }

    def read_batch(self, batch: Batch) -> list[TrainingRow]:
        """Return the rows of a frame batch."""
        arrays = {name: array for name, array in to_numpy(batch).items() if array.ndim}
        return [self._read_row(dict(zip(arrays, row, strict=True))) for row in zip(*arrays.values(), strict=False)]

    def read_dataset(self, data: Dataset) -> Iterator[TrainingRow]:
        for indices in batched(range(len(data)), 256, strict=False):
            yield from self.read_batch(add_word_timing(data.collate(indices), data))

    def _read_row(self, row: HostBatch) -> TrainingRow:
        ids = row["input_ids"]
        speaker_id = int(row["speaker_ids"]) if "speaker_ids" in row else None
        identity = int(row["row_ids"]), speaker_id, float(row.get(ROW_WEIGHTS, 1))
        regions = find_regions(ids, row["attention_mask"], self._vocab)
        text, codes = self._vocab.decode(ids[regions.prompt]), row["codes"][regions.audio]
        think_ids = ids[regions.think.start + 1 : regions.plan.start].tolist()
        word_count = int(row.get("plan_lengths", 0))
        if WORD_TIMING in row:
            timing = row[WORD_TIMING][row[WORD_TIMING][:, 0] >= 0]
        elif word_count:
            timing = compute_timing(row["plan_durations"][:word_count], None, len(codes))
        else:
            timing = np.empty((0, 2), np.int32)

        sequence = self.split_text(text)
        if len(sequence.spans) != len(timing):
            sequence = self.split_text(text, splits_compounds=True)
        plan = np.full((len(sequence.spans), 4), NO_WORD, np.int32)
        if len(plan) != len(timing):
            return TrainingRow(*identity, text, sequence, think_ids, plan, codes[:0])
        plan[:, [DURATION, PAUSE]] = timing
        plan[0, DURATION] = NO_WORD
        if word_count:
            pitch, _, energy = row["plan_bins"][:word_count].T
            pitch = np.where(pitch < 0, PITCH_BINS, pitch)
            plan[1 : 1 + word_count, PITCH] = pitch
            plan[1 : 1 + word_count, ENERGY] = energy
        return TrainingRow(*identity, text, sequence, think_ids, plan, codes)


def add_word_timing(batch: Batch, data: Dataset) -> Batch:
    timings = [data.get_word_timing(index) for index in np.asarray(batch["row_ids"]).tolist()]
    return batch | {WORD_TIMING: mx.array(pad_rows(timings, -1))}


def sample_dropout(inputs: HostBatch, rows: Sequence[TrainingRow], key: Sequence[int], rates: DropoutRates) -> None:
    """Apply dropout to the `inputs` of `encode_rows` in place. A row's depends only on `key` and its id."""
    inputs["symbol_dropout"] = np.zeros_like(inputs["symbols"])
    inputs["frame_dropout"] = np.zeros_like(inputs["previous_codes"])
    inputs["text_mask"] = np.ones((len(rows), 1, 1), np.float32)
    for index, row in enumerate(rows):
        rng = np.random.default_rng([*key, row.row_id - FILLER_ROW])
        frame_count, symbol_count = len(row.codes), len(row.sequence.symbols)
        inputs["previous_codes"][index, :frame_count][rng.random(frame_count) < rates.history] = -1
        inputs["frame_dropout"][index, :frame_count] = rng.integers(DROPOUT_MASK_COUNT, size=frame_count)
        inputs["symbol_dropout"][index, :symbol_count] = rng.integers(DROPOUT_MASK_COUNT, size=symbol_count)
        inputs["text_mask"][index] = rng.random() >= rates.text
        if rng.random() < rates.plan:
            inputs["frame_features"][index, :, FRAME_FEATURE_COUNT:] = 0


def convert_arrays(arrays: HostBatch) -> Batch:
    return {name: mx.array(array) for name, array in arrays.items()}


def encode_frames(sequences: Sequence[SymbolSequence], plans: Sequence[np.ndarray]) -> HostBatch:
    """Return each frame's fractional symbol `positions` (b n) and `frame_features` (b n FEATURE_COUNT)."""
    positions, features = [], []
    for sequence, plan in zip(sequences, plans, strict=True):
        alignment = align_frames(sequence.spans, plan[:, [DURATION, PAUSE]].clip(0))
        # Bins enter as numbers, not as classes, so that a small corpus teaches their order.
        has_bins = plan[:, ENERGY] >= 0
        is_voiced = has_bins & (plan[:, PITCH] < PITCH_BINS)
        pitch = is_voiced * (plan[:, PITCH] - (PITCH_BINS - 1) / 2) / (PITCH_BINS / 4)
        energy = has_bins * (plan[:, ENERGY] - (ENERGY_BINS - 1) / 2) / (ENERGY_BINS / 4)
        bins = np.zeros((len(plan) + 2, 4), np.float32)
        bins[1:-1] = np.stack([pitch, has_bins & ~is_voiced, energy, has_bins], axis=1)
        previous, current, following = (bins[alignment.words + offset] for offset in range(3))
        positions.append(alignment.positions)
        features.append(np.hstack([alignment.features, previous, 2 * current, following]))
    return {"positions": pad_rows(positions, 0), "frame_features": pad_rows(features, 0)}


def pad_rows(rows: Sequence[np.ndarray], value: float, multiple: int = 4) -> np.ndarray:
    """Stack `rows`, padded with `value` to a positive multiple of `multiple`."""
    length = -(-max(1, *map(len, rows)) // multiple) * multiple
    padded = np.full((len(rows), length, *rows[0].shape[1:]), value, rows[0].dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded


def _compute_word_features(sequence: SymbolSequence) -> np.ndarray:
    """Per word: its length, the distance to the end of the text, and whether the text is a question."""
    lengths = np.diff(sequence.spans)[:, 0]
    is_question = np.full(len(lengths), sequence.symbols[-1] in QUESTION_MARKS)
    remaining = np.arange(len(lengths), 0, -1)
    return np.stack([np.log(lengths.clip(1)), np.log(remaining) - 1.5, is_question], axis=1, dtype=np.float32)


def _number_rows(ids: Sequence[int]) -> dict[int | None, int]:
    return {value: row for row, value in enumerate(ids, 1)}
