"""The base of datasets that read one corpus: opening it, and selecting the rows to keep."""

import dataclasses
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mlx_cot.corpus.schema import Schema
from mlx_cot.corpus.sources import Source
from mlx_cot.corpus.store import open_corpus
from mlx_cot.corpus.validation import CorpusValidator, resolve_corpus_codec, resolve_extra_column
from mlx_cot.datasets.batch import FILLER_ROW, ROW_WEIGHTS, Key, SourceRows, to_mlx_dtype
from mlx_cot.datasets.dataset import ROW_METADATA, Dataset
from mlx_cot.datasets.report import count_shortened, format_counts
from mlx_cot.datasets.spec import Spec
from mlx_cot.errors import DataError, warn_at_caller
from mlx_cot.layouts.options import DatasetOptions
from mlx_cot.plan import PlanWord
from mlx_cot.storage.ragged import Ragged
from mlx_cot.tokenization.tokenizer import TextEncoder


class Transcript(NamedTuple):
    """One transcript: its stored row, its field's name, its text and its audio length in frames."""

    row: int
    field: str
    text: str
    frames: int


class OpenedCorpus:
    """A corpus during dataset construction, with its validator, codec and extra columns."""

    def __init__(self, source: Source, schema: Schema, encoder: TextEncoder, options: DatasetOptions) -> None:
        self.schema, self.strict = schema, options.on_error == "raise"
        self.corpus = open_corpus(
            source,
            schema,
            encoder,
            extra_columns=options.extra_columns,
            cache_dir=options.cache_dir,
            strict=self.strict,
        )
        self.validator = CorpusValidator(self.corpus)
        self.codec, self.codec_name = resolve_corpus_codec(self.validator, options.codec)
        self.extras = {name: resolve_extra_column(self.validator, name) for name in options.extra_columns}

    def validate_lengths(
        self, lengths: np.ndarray, is_candidate: np.ndarray, options: DatasetOptions, field: str
    ) -> None:
        """With `overlong="error"`, raise a DataError on `field` for the first row above `max_seq_len`.

        `lengths` and the mask `is_candidate` are by stored row.
        """
        max_length = options.max_seq_len
        if options.overlong == "error" and (is_overlong := is_candidate & (lengths > max_length)).any():
            row = int(is_overlong.argmax())
            reason = (
                f"needs {lengths[row]:,} positions, but max_seq_len is {max_length:,}: increase it, or change overlong"
            )
            error = self.corpus.make_error(row, reason, field=field, value=int(lengths[row]), kind="overlong")
            raise self.validator.make_fatal_error(error)


class CorpusDataset(Dataset):
    """A dataset of one corpus.

    Args:
        opened: The validated corpus.
        spec: The layout's spec, without extra columns.
        options: The resolved options.
        metadata: Columns of `ROW_METADATA` by stored row, or scalars. Missing columns get their defaults.
        drop_masks: For each reason, a mask of the stored rows to drop. A row counts under its first reason.
        names: Speaker names by id.
    """

    def __init__(
        self,
        opened: OpenedCorpus,
        spec: Spec,
        options: DatasetOptions,
        *,
        metadata: Mapping[str, Any],
        drop_masks: Mapping[str, np.ndarray],
        names: Mapping[int, str],
    ) -> None:
        self.corpus, self.extras = opened.corpus, opened.extras
        self.plan_field: str = getattr(opened.schema, "plan_field", "plan")
        self.reads_published_meta = "meta" in opened.schema.fields
        kept, dropped = _count_drops(opened.validator, drop_masks)
        metadata = {**metadata, "key": self.corpus.rows["key"], "digest": self.corpus.rows["digest"]}
        super().__init__(
            spec=dataclasses.replace(spec, keys=self._add_extra_keys(spec), codec_name=opened.codec_name),
            options=options,
            metadata={
                name: _broadcast_column(metadata.get(name, default), len(kept))
                for name, default in ROW_METADATA.items()
            },
            rows=np.flatnonzero(kept),
            names=names,
            dropped=dropped,
            problems=opened.validator.problems,
        )

    @property
    def stored_rows(self) -> np.ndarray:
        """The stored row of each index."""
        return self._stored_rows[:-1]

    def get_stored_levels(self) -> np.ndarray:
        """Return the number of codebook levels that the corpus stores for each index."""
        return np.full(len(self), self.levels)

    def iterate_transcripts(self) -> Iterator[Transcript]:
        """Yield each transcript, for the `check` command."""
        return iter(())

    @abstractmethod
    def get_stored_texts(self, rows: np.ndarray) -> list[str]:
        """Return the first text of each of the stored rows `rows`."""

    @abstractmethod
    def get_written_texts(self, rows: np.ndarray) -> list[str]:
        """Return the column `prompt` for the stored rows `rows`."""

    @abstractmethod
    def count_stored_frames(self, rows: np.ndarray) -> np.ndarray:
        """Return the frame count of each of the stored rows `rows`, before any truncation."""

    def count_stored_plan_words(self, rows: np.ndarray) -> np.ndarray:
        """Return the word count of the usable plan of each of the stored rows `rows`, in every `cot_mode`."""
        return np.zeros(len(rows), np.int32)

    def get_stored_written_prompt(self, row: int) -> str | None:
        """Return `get_written_prompt` for the stored row `row`."""
        return None

    def find_warnings(self) -> Iterator[DataError]:
        """Yield the layout-specific warnings of the `check` command."""
        return iter(())

    def count_word_frames(self, rows: np.ndarray) -> int:
        """Return the number of frames that the duration bins of the stored rows `rows` cover."""
        return 0

    def count_unaligned_plans(self, rows: np.ndarray) -> int:
        """Count the stored rows `rows` whose batches hold a plan without one entry for each word of the prompt."""
        return 0

    def get_stored_plan(self, row: int) -> list[PlanWord]:
        """Return `get_plan` for the stored row `row`."""
        return []

    def get_stored_word_starts(self, row: int) -> list[int]:
        """Return the start frame of each plan word of the stored row `row`."""
        return []

    def get_stored_word_timing(self, row: int) -> np.ndarray:
        """Return `get_word_timing` for the stored row `row`."""
        return np.empty((0, 2), np.int32)

    def count_tag_strings(self, rows: np.ndarray) -> Counter[str]:
        """Count each tag string among the stored rows `rows` that have tags."""
        return Counter()

    def get_reference_hashes(self, rows: np.ndarray) -> Ragged:
        """For each stored row in `rows`, the `recording_hashes` of its reference voice; empty if it has none."""
        return Ragged.from_sizes(np.empty(0, np.uint64), np.zeros(len(rows), np.int64))

    def _group_by_source(self, rows: np.ndarray) -> Iterator[SourceRows]:
        (indices,) = (rows != FILLER_ROW).nonzero()
        yield SourceRows(self, indices, rows[indices])

    def _add_extra_keys(self, spec: Spec) -> dict[str, Key]:
        keys = dict(spec.keys)
        for name, column in self.extras.items():
            if name in keys or name == "speaker_ids":
                raise ValueError(f"extra_columns contains {name!r}, a reserved batch key: rename the field")
            if name == ROW_WEIGHTS and (column.shape or column.values.values.min(initial=0) < 0):
                raise ValueError(f"the extra column {name!r} weights the loss, so it must be one number from 0 upwards")
            keys[name] = Key(to_mlx_dtype(column.dtype), 0, column.shape)
        return keys

    def _warn_about_dropped_data(self) -> None:
        changes = {"dropped": self._drop_counts, "shortened": count_shortened(self.get_metadata("flags"))}
        summary = "; ".join(f"rows {change}: {format_counts(counts)}" for change, counts in changes.items() if counts)
        if summary:
            message = f"{self.corpus.name}: kept {len(self):,} rows; {summary}"
            warn_at_caller(message)


def _broadcast_column(value: Any, row_count: int) -> np.ndarray:
    """Broadcast a scalar to `row_count` rows without allocating memory."""
    return value if np.ndim(value) else np.broadcast_to(value, row_count)


def _count_drops(validator: CorpusValidator, drop_masks: Mapping[str, np.ndarray]) -> tuple[np.ndarray, dict[str, int]]:
    kept, counts = validator.valid.copy(), {"invalid": len(validator.problems)}
    for reason, mask in drop_masks.items():
        counts[reason] = int(np.count_nonzero(kept & mask))
        kept &= ~mask
    dropped = {reason: count for reason, count in counts.items() if count}
    if not kept.any():
        error = DataError(
            f"every row was dropped: {format_counts(dropped)}", file=validator.corpus.name, kind="empty corpus"
        )
        raise validator.make_fatal_error(error)
    return kept, dropped
