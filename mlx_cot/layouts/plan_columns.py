"""Each row's plan tokens, token slots and schedule, computed once and cached, so that batching only copies them."""

from typing import NamedTuple

import numpy as np

from mlx_cot.corpus.speech_schema import PROMPT_TEXT, TEXTS_PER_ROW
from mlx_cot.corpus.store import Corpus
from mlx_cot.datasets.batch import NO_WORD, HostBatch
from mlx_cot.layouts.plans import ScheduleMode, build_schedules, encode_word_bins
from mlx_cot.runtime.hashing import compute_digest
from mlx_cot.storage.columns import ColumnWriter
from mlx_cot.storage.ragged import Ragged, concatenate_ranges, copy_runs, copy_short_runs
from mlx_cot.tokenization.token_words import TokenWordIndexer
from mlx_cot.tokenization.vocab import Vocab

_BLOCK_CODES = 1 << 20
_BLOCK_ROWS = 4096
_NO_SLOT = -(2**31)  # stays negative when the plan's offset is added
# The columns of the word table. Slots are the offsets of a word's pitch, duration and energy tokens in its plan.
_SLOTS, _BINS, _DURATION, _COLUMN_COUNT = slice(0, 3), slice(3, 6), 6, 7


class PlanColumns:
    """The cached plan data of a corpus.

    Attributes:
        schedule: Per stored row, the word index of each frame.
        tokens: Per stored row, the plan's token ids, without <PLAN> and </PLAN>.
        durations: Per stored row, each word's duration in frames.
        words: Per stored row, the word count up to the last word that gets a frame.
        sizes: Per stored row, the token count of those words.
    """

    def __init__(self, corpus: Corpus, vocab: Vocab, mode: ScheduleMode, frame_rate: float | None) -> None:
        if not len(corpus.rows["plan_seconds"]):
            frame_rate = None  # one entry then serves every codec
        ids = (vocab.plan_word_sep_id, vocab.pitch_ids, vocab.duration_ids, vocab.energy_ids)
        name = f"plans-{compute_digest(corpus.fingerprint, _COLUMN_COUNT, mode, frame_rate, *ids)}"
        columns = corpus.derived_entries.get_or_build(
            name, lambda writer: _write_plan_columns(writer, corpus, vocab, mode, frame_rate or 0)
        )
        self.schedule, self.tokens = columns.get_ragged("schedule"), columns.get_ragged("tokens")
        self._token_words = corpus.derived_entries.get_or_build(
            f"words-{compute_digest(corpus.fingerprint, vocab.encoder.fingerprint)}",
            lambda writer: _write_token_words(writer, corpus, vocab),
        ).get_ragged("indices")
        self._table = columns["table"].reshape(-1, _COLUMN_COUNT)
        self.durations = Ragged(self._table[:, _DURATION], corpus.rows.get_ragged("plan_frames").starts)
        self.words, self.sizes = columns["words"], columns["sizes"]  # up to the last word that gets a frame

    def count_prefix_words(self, rows: np.ndarray, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the word count and token count of the first `frames` (at least 1) frames of each of `rows`."""
        return _count_prefix_words(self.schedule, self._table[:, _SLOTS], self.durations.starts, rows, frames)

    def write_schedule(self, schedule: np.ndarray, rows: np.ndarray, frames: np.ndarray, offsets: np.ndarray) -> None:
        """Copy the first `frames` schedule entries of each of `rows` into `schedule` at `offsets`."""
        starts = self.schedule.starts[rows]
        sizes = np.minimum(self.schedule.starts[rows + 1] - starts, frames)
        copy_runs(schedule, offsets, self.schedule.values, starts, sizes)

    def write_word_indices(self, target: np.ndarray, rows: np.ndarray, sizes: np.ndarray, offsets: np.ndarray) -> None:
        """Copy the word indices of the first `sizes` prompt tokens of each of `rows` into `target` at `offsets`."""
        copy_short_runs(target, offsets, self._token_words.values, self._token_words.starts[rows], sizes)

    def find_rows_without_words(self, rows: np.ndarray) -> np.ndarray:
        """Return those of the stored rows `rows` whose plan does not have one entry for each word of the prompt."""
        word_counts = Ragged(self._token_words.values >= 0, self._token_words.starts).compute_sums()
        return rows[(self.words[rows] > 0) & (word_counts[rows] == 0)]

    def write_words(self, table: WordTable, indices: np.ndarray, rows: np.ndarray, word_counts: np.ndarray) -> None:
        """Copy the first `word_counts` words of the stored rows `rows` to the rows `indices` of `table`."""
        stored = self._table.take(concatenate_ranges(self.durations.starts[rows], word_counts), axis=0)
        table.write_words(stored, indices, word_counts)


class WordTable:
    """The plan words of several batches, concatenated, with each row padded to its entry of `widths`.

    `plan_starts` is the position of each row's first plan word. `arrays` holds the per-word batch keys.
    """

    def __init__(self, widths: np.ndarray, plan_starts: np.ndarray) -> None:
        self._starts, self._plan_starts = widths.cumsum() - widths, plan_starts.astype(np.int32)
        slots, bins = np.full((2, widths.sum(), 3), NO_WORD, np.int32)
        self.arrays: HostBatch = {"plan_slots": slots, "plan_bins": bins, "plan_durations": np.zeros_like(bins[:, 0])}

    def write_words(self, words: np.ndarray, indices: np.ndarray, word_counts: np.ndarray) -> None:
        """Write `words`, rows of the stored table, of which the rows `indices` have `word_counts` each."""
        targets = concatenate_ranges(self._starts[indices], word_counts)
        offsets = self._plan_starts[indices].repeat(word_counts)
        slots, bins, durations = self.arrays.values()
        for field in range(3):  # NumPy is slow on an inner axis of size 3
            slots[:, field][targets] = np.maximum(words[:, _SLOTS.start + field] + offsets, NO_WORD)
            bins[:, field][targets] = words[:, _BINS.start + field]
        durations[targets] = words[:, _DURATION]


def _count_prefix_words(
    schedule: Ragged, slots: np.ndarray, first_word: np.ndarray, rows: np.ndarray, frames: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    words, sizes = np.zeros((2, len(rows)), np.int32)
    starts, ends = schedule.starts[rows], schedule.starts[rows + 1]
    has_plan = ends > starts
    last_word = schedule.values[np.minimum(starts + frames, ends)[has_plan] - 1]
    words[has_plan] = last_word + 1
    sizes[has_plan] = slots[first_word[rows[has_plan]] + last_word, 2] + 1
    return words, sizes


def _write_plan_columns(
    writer: ColumnWriter, corpus: Corpus, vocab: Vocab, mode: ScheduleMode, frame_rate: float
) -> None:
    stored_durations, seconds = corpus.rows.get_ragged("plan_frames"), corpus.rows.get_ragged("plan_seconds")
    for start, stop in corpus.rows.get_ragged("codes").split_into_blocks(_BLOCK_CODES):
        frames = corpus.rows["frames"][start:stop]
        values, first_word = stored_durations.slice_items(start, stop)
        durations = values.copy()
        rounded_frames = np.rint(seconds.slice_items(start, stop).values * frame_rate)
        durations[values == 0] = rounded_frames.clip(1)
        schedule = build_schedules(Ragged(durations, first_word), frames, mode)

        bins = corpus.rows["plan_bins"].reshape(-1, 3)[stored_durations.starts[start] : stored_durations.starts[stop]]
        by_word = encode_word_bins(vocab, bins)
        tokens = Ragged(by_word.values, by_word.starts[first_word])
        word_ends = by_word.starts[1:] - tokens.starts[:-1].repeat(np.diff(first_word))
        slots = (word_ends[:, None] - (3, 2, 1)).astype(np.int32)
        slots[bins[:, 0] < 0, 0] = _NO_SLOT
        words, sizes = _count_prefix_words(schedule, slots, first_word, np.arange(stop - start), frames)
        writer.append(
            {
                "schedule": Ragged(schedule.values.astype(np.int16), schedule.starts),
                "tokens": tokens,
                "table": np.column_stack([slots, bins, durations]),
                "words": words,
                "sizes": sizes,
            }
        )


def _write_token_words(writer: ColumnWriter, corpus: Corpus, vocab: Vocab) -> None:
    """Write each prompt token's word index. It is -1 throughout a row whose plan has another number of words."""
    indexer, compound_indexer = TokenWordIndexer(vocab.encoder), TokenWordIndexer(vocab.encoder, splits_compounds=True)
    texts, plan_sizes = corpus.rows.get_ragged("texts"), corpus.rows.get_ragged("plan_frames").sizes
    for start in range(0, len(corpus) or 1, _BLOCK_ROWS):
        rows = np.arange(start, min(start + _BLOCK_ROWS, len(corpus)))
        prompts, entry_counts = texts.take(rows * TEXTS_PER_ROW + PROMPT_TEXT).texts(), plan_sizes[rows]
        indices, word_counts = indexer.index_tokens(prompts)
        split_rows = np.flatnonzero(word_counts < entry_counts)
        split_indices, word_counts[split_rows] = compound_indexer.index_tokens([prompts[row] for row in split_rows])
        indices.values[concatenate_ranges(indices.starts[split_rows], split_indices.sizes)] = split_indices.values
        indices.values[(word_counts != entry_counts).repeat(indices.sizes)] = NO_WORD
        writer.append({"indices": Ragged(indices.values.astype(np.int16), indices.starts)})


class WordTiming(NamedTuple):
    """Of the `rows` with word alignments: the frames within a word, and those scheduled to the correct word."""

    rows: int
    spoken_frames: int
    own_frames: int


def compute_word_timing(corpus: Corpus, plans: PlanColumns, rows: np.ndarray) -> WordTiming:
    """Compare the schedules of the stored rows `rows` with their words' `start_frame` alignments."""
    starts = corpus.rows.get_ragged("plan_starts")
    rows = rows[starts.sizes[rows] > 0]
    spoken_count = correct_count = 0
    for first in range(0, len(rows), _BLOCK_ROWS):
        block = rows[first : first + _BLOCK_ROWS]
        counts = starts.starts[block + 1] - starts.starts[block]
        word_starts = starts.values[concatenate_ranges(starts.starts[block], counts)].astype(np.int64)
        durations = plans.durations.values[concatenate_ranges(plans.durations.starts[block], counts)]
        lengths = np.clip(corpus.rows["frames"][block].repeat(counts) - word_starts, 0, durations)

        # From here on, one value for each spoken frame.
        row = block.repeat(counts).repeat(lengths)
        word = concatenate_ranges(0, counts).repeat(lengths)
        schedule_indices = plans.schedule.starts[row] + concatenate_ranges(word_starts, lengths)
        is_scheduled = schedule_indices < plans.schedule.starts[row + 1]
        spoken_count += len(word)
        correct_count += int(np.sum(plans.schedule.values[schedule_indices[is_scheduled]] == word[is_scheduled]))
    return WordTiming(len(rows), spoken_count, correct_count)
