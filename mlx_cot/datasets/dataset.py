"""The `Dataset` interface that all layouts share: metadata, batch building and derived datasets."""

import copy
import dataclasses
import operator
import os
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import mlx.core as mx
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mlx_cot.codecs import Codec
from mlx_cot.corpus.plan_schema import PlanStatus
from mlx_cot.corpus.records import Record, decode_record
from mlx_cot.corpus.rows import split_tags
from mlx_cot.corpus.speakers import map_to_known_speakers, remap_ids
from mlx_cot.corpus.speech_schema import NO_SPEAKER, normalize_speaker_name
from mlx_cot.corpus.validation import get_plan_error
from mlx_cot.datasets.batch import (
    FILLER_ROW,
    ROW_WEIGHTS,
    Batch,
    BatchFunction,
    BatchMap,
    CollateRequest,
    HostBatch,
    Key,
    SourceRows,
    compute_map_salt,
    run_maps,
    to_host_row,
    to_mlx,
    to_numpy_dtype,
)
from mlx_cot.datasets.columns import DatasetColumns
from mlx_cot.datasets.report import Report, make_report
from mlx_cot.datasets.sampling import compute_balanced_weights, quantize_weights, sample_passes, validate_weights
from mlx_cot.datasets.saving import save_dataset
from mlx_cot.datasets.spec import Spec
from mlx_cot.datasets.split import (
    RecordingHashes,
    compute_group_keys,
    compute_validation_mask,
    find_common_references,
    find_overlap,
    get_recording_hashes,
)
from mlx_cot.errors import DataError
from mlx_cot.plan import PlanWord
from mlx_cot.runtime.hashing import compute_digest
from mlx_cot.runtime.views import get_display_module

if TYPE_CHECKING:
    from mlx_cot.datasets.corpus_dataset import CorpusDataset


# The per-row metadata that is known before a row is built, with the default for layouts that lack a column.
ROW_METADATA: dict[str, np.generic] = {
    "length": np.int32(0),
    "prompt": np.int32(0),  # the positions that prompt dropout removes
    "words": np.int32(0),
    "frames": np.int32(0),
    "speaker": np.int32(NO_SPEAKER),
    "raw_speaker": np.int32(NO_SPEAKER),  # before any renumbering
    "stable_speaker": np.int32(NO_SPEAKER),  # the raw id if neither opening nor mixing renumbered it, else -1
    "speaker_name_key": np.uint64(0),
    "flags": np.uint8(0),  # RowFlag bits
    "plan_status": np.uint8(0),
    "plan_mismatch": np.False_,  # its batches hold a plan whose words differ from the prompt
    "cfg_dropout": np.float64(0),
    "key": np.uint64(0),  # a hash of text and codes
    "digest": np.uint64(0),  # a hash of every field that can reach a batch
}
# The keys that `describe` omits when they are None, so that adding one leaves stored descriptions valid.
SPARSE_KEYS = ("text_language", "sampling_weights", ROW_WEIGHTS, "weight_schedule", "epoch_size")
_RECORD_BLOCK_ROWS = 256

type Weights = str | ArrayLike  # a column's name, or one number for each row


class Dataset(ABC):
    """A sequence of rows that can be collated into batches.

    There are two row numberings. An *index* counts the rows of this dataset. A *stored row* counts the rows of the
    underlying corpus, including those that were dropped or not selected. Derived datasets (`select`, `filter`, `split`)
    share the corpus and differ only in their mapping from index to stored row.

    A subclass implements `_group_by_source` and `_build_batches`.

    Args:
        spec: The spec without speakers; the `spec` property adds them.
        options: The resolved `DatasetOptions`.
        metadata: The columns of `ROW_METADATA`, by stored row.
        rows: The stored row of each index.
        names: Speaker names by id, for the whole corpus.
        dropped: The number of dropped rows, by reason.
        problems: The errors of the rows that `on_error="skip"` skipped.
    """

    def __init__(
        self,
        *,
        spec: Spec,
        options: Any,
        metadata: dict[str, np.ndarray],
        rows: np.ndarray,
        names: Mapping[int, str],
        dropped: Mapping[str, int],
        problems: Sequence[DataError],
    ) -> None:
        self.options = options
        self.problems = problems  # the errors of the rows that on_error="skip" skipped
        self.history: tuple[DatasetOperation, ...] = ()
        self._base_spec = spec  # without speakers, and before `map`
        self._metadata = metadata  # by stored row
        self._stored_rows = _append_filler_row(rows)  # index -> stored row; FILLER_ROW (-1) maps to itself
        self._names = names  # speaker id -> name, for the whole corpus
        self._drop_counts = dropped
        self._maps: tuple[BatchMap, ...] = ()
        self._sampling_weights: np.ndarray | None = None  # by index
        self._row_weights: np.ndarray | None = None  # by index
        self._root_dataset: Self | None = None

    @abstractmethod
    def _build_batches(
        self, source_groups: list[SourceRows], request: CollateRequest, spec: Spec
    ) -> Iterator[HostBatch]:
        """Yield the batches of `request` with the layout's own keys. All sources share one layout and `spec`."""

    @abstractmethod
    def _group_by_source(self, rows: np.ndarray) -> Iterator[SourceRows[CorpusDataset]]:
        """Group the stored rows `rows` by the corpus dataset that holds them."""

    # Spec

    @cached_property
    def spec(self) -> Spec:
        """The keys, vocabulary, codec, speakers and options of the batches."""
        keys = self._base_spec.keys
        if self.has_maps and len(self):
            keys = {
                name: dataclasses.replace(keys.get(name, Key(array.dtype)), dtype=array.dtype)
                for name, array in self._collate_indices(np.array([0])).items()
            }
        speakers = {id: self._names.get(id) for id in self.speakers.tolist()}
        return dataclasses.replace(self._base_spec, keys=keys, speakers=speakers)

    @property
    def vocab(self) -> Any:
        """The `Vocab`, or the `DialogueFormat` of a dialogue dataset."""
        return self._base_spec.vocab

    @property
    def codec(self) -> Codec | None:
        return self._base_spec.codec

    @property
    def levels(self) -> int:
        """The number of RVQ codebook levels in a batch."""
        return self._base_spec.levels

    @property
    def codebook_sizes(self) -> tuple[int, ...]:
        """The number of classes that each level's output head needs."""
        return self._base_spec.codebook_sizes

    @property
    def pad_id(self) -> int:
        return self._base_spec.pad_id

    @property
    def root_dataset(self) -> Self:
        """The dataset that this one was selected, renumbered or mapped from."""
        return self if self._root_dataset is None else self._root_dataset

    def __len__(self) -> int:
        return len(self._stored_rows) - 1

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self):,} rows>"

    def describe(self) -> dict[str, Any]:
        """Return everything that determines the batches, as JSON. It has no paths, so a corpus may move."""
        spec = self._base_spec
        return {
            "layout": spec.layout.name,
            **self._row_hashes,
            "vocabulary": spec.vocab.fingerprint,
            "codec": spec.codec.to_json() if spec.codec else None,
            **{name: value for name, value in spec.options.items() if name not in ("min_plan_coverage", *SPARSE_KEYS)},
            **self._describe_sparse_settings(),
        }

    def _describe_sparse_settings(self) -> dict[str, Any]:
        """Return the entries of `SPARSE_KEYS` that are set."""
        settings = {"text_language": self._base_spec.options.get("text_language"), **self._weight_hashes}
        return {name: value for name, value in settings.items() if value is not None}

    @cached_property
    def _weight_hashes(self) -> dict[str, str]:
        weights = {"sampling_weights": self._sampling_weights, ROW_WEIGHTS: self._row_weights}
        return {name: compute_digest(quantize_weights(array)) for name, array in weights.items() if array is not None}

    @cached_property
    def _row_hashes(self) -> dict[str, Any]:
        return {
            "rows": len(self),
            "contents": compute_digest(self.get_metadata("digest"), self.lengths),
            "speakers": compute_digest(self.get_metadata("speaker")),
        }

    # Row metadata

    def get_metadata(self, name: str, indices: np.ndarray | slice = slice(-1)) -> np.ndarray:
        """Return the column `name` of `ROW_METADATA` at `indices` (default: every index)."""
        return self._metadata[name][self._stored_rows[indices]]

    def get_stored_metadata(self, name: str) -> np.ndarray:
        """Return the column `name` of `ROW_METADATA` for every stored row."""
        return self._metadata[name]

    @cached_property
    def lengths(self) -> np.ndarray:
        """The sequence length of each row, in positions. Read-only."""
        lengths = self.get_metadata("length").astype(np.int32)
        lengths.flags.writeable = False
        return lengths

    @cached_property
    def speakers(self) -> np.ndarray:
        """The distinct speaker ids, sorted."""
        speakers = np.unique(self.get_metadata("speaker"))
        return speakers[speakers >= 0]

    @cached_property
    def speaker_names(self) -> dict[int, str]:
        """Names by speaker id, for the named speakers in this dataset."""
        return {id: self._names[id] for id in self.speakers.tolist() if id in self._names}

    @property
    def corpus_speaker_names(self) -> Mapping[int, str]:
        """Names by speaker id for the whole corpus, including rows outside this dataset."""
        return self._names

    def get_speaker_id_limit(self, column: str = "speaker") -> int:
        """Return the highest speaker id in the metadata `column` of the whole corpus, plus 1."""
        return int(self._metadata[column].max()) + 1

    @property
    def columns(self) -> Mapping[str, np.ndarray]:
        """One array for each property or field of the rows, by index: `id`, `prompt`, `duration` and so on."""
        return DatasetColumns(self)

    def gather(self, read: Callable[[CorpusDataset, np.ndarray], ArrayLike], dtype: DTypeLike) -> np.ndarray:
        """Return one value for each index. `read` takes a corpus dataset and stored rows, and returns their values."""
        values = np.empty(len(self), dtype)
        for group in self._group_by_source(self._stored_rows[:-1]):
            values[group.indices] = read(group.source, group.rows)
        return values

    def get_row(self, index: int) -> dict[str, Any]:
        """Return the row at `index` as it was read, with all its fields."""
        source, row = self._locate_row(index)
        return decode_record(source.corpus.read_records(np.array([row]))[0])

    def iterate_records(self) -> Iterator[tuple[CorpusDataset, int, Record]]:
        """Yield the corpus dataset, the stored row and the undecoded record of each index."""
        for start in range(0, len(self), _RECORD_BLOCK_ROWS):
            block = {}
            for source, indices, rows in self._group_by_source(self._stored_rows[:-1][start:][:_RECORD_BLOCK_ROWS]):
                for index, row, record in zip(
                    indices.tolist(), rows.tolist(), source.corpus.read_records(rows), strict=True
                ):
                    block[index] = source, row, record
            yield from (block[index] for index in range(len(block)))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the rows, with all their fields, to a .jsonl, .jsonl.gz or .parquet file.

        `self.spec.open(path)` gives the same batches. Maps and weights are not stored.
        """
        save_dataset(self, Path(path).expanduser(), overwrite)

    def list_unsaved_settings(self) -> list[str]:
        """Name the settings that change the batches, and that neither `save` nor the spec stores."""
        settings = {
            "the functions passed to map": self.has_maps,
            "the sampling weights": self._sampling_weights is not None,
            "the row weights": self._row_weights is not None,
        }
        return [name for name, is_set in settings.items() if is_set]

    def get_extra_column(self, name: str, indices: np.ndarray | slice = slice(-1)) -> np.ndarray:
        """Return the extra column `name` at `indices` (default: every index), with 0 for filler rows."""
        key, rows = self._base_spec.keys[name], self._stored_rows[indices]
        values = np.zeros((len(rows), *key.shape), to_numpy_dtype(key.dtype))
        for group in self._group_by_source(rows):
            values[group.indices] = group.source.extras[name].take(group.rows)
        return values

    @cached_property
    def report(self) -> Report:
        """Exact counts of the rows that were read, kept, dropped and shortened."""
        return make_report(self._base_spec, self.get_metadata, self._drop_counts, self.problems)

    def source_of(self, index: int) -> dict[str, Any]:
        """Return the `file`, `line` and `id` of the row at `index`."""
        source, row = self._locate_row(index)
        corpus = source.corpus
        file, line = corpus.get_location(row)
        return {"file": file, "line": line, "id": corpus.rows.get_ragged("id").text(row) or None}

    def sample_texts(self, count: int) -> list[str]:
        """Return the prompt, or the first turn's text, of up to `count` evenly spaced rows."""
        rows = self._stored_rows[: -1 : len(self) // count + 1]
        return [text for group in self._group_by_source(rows) for text in group.source.get_stored_texts(group.rows)]

    def get_written_prompt(self, index: int) -> str | None:
        """Return the prompt of the row at `index` as written, if `text_language` changed it."""
        source, row = self._locate_row(index)
        return source.get_stored_written_prompt(row)

    def get_recordings(self) -> RecordingHashes:
        """Return the hashes of each row's utterance or turns."""
        return get_recording_hashes(self._group_by_source(self._stored_rows[:-1]))

    def get_references(self) -> RecordingHashes:
        """Return the hashes of the reference voice of each row that has one."""
        return get_recording_hashes(self._group_by_source(self._stored_rows[:-1]), references=True)

    def get_plan(self, index: int) -> list[PlanWord]:
        """Return the bins of each plan word of the row at `index`, in every `cot_mode`; empty without a usable plan."""
        source, row = self._locate_row(index)
        return source.get_stored_plan(row)

    def _locate_row(self, index: int) -> tuple[CorpusDataset, int]:
        """Return the corpus dataset and the stored row of `index`."""
        group = next(self._group_by_source(self._stored_rows[self._normalize_indices([index])]))
        return group.source, int(group.rows[0])

    def get_word_starts(self, index: int) -> list[int]:
        """Return the start frame of each plan word of the row at `index`; empty if it has no alignment."""
        source, row = self._locate_row(index)
        return source.get_stored_word_starts(row)

    def get_word_timing(self, index: int) -> np.ndarray:
        """Return the frames of each word and of the pause after it, shape (1 + words, 2), in every `cot_mode`.

        Entry 0 is the leading silence. The result is empty for `FILLER_ROW`, and for a row that is truncated or
        has no usable plan.
        """
        for group in self._group_by_source(self._stored_rows[[index]]):
            if len(group.rows):
                return group.source.get_stored_word_timing(int(group.rows[0]))
        return np.empty((0, 2), np.int32)

    def find_plan_mismatches(self) -> Iterator[DataError]:
        """Yield an error for each row whose batches hold a plan with other words than its prompt."""
        for group in self._group_by_source(self._stored_rows[np.flatnonzero(self.get_metadata("plan_mismatch"))]):
            for row in group.rows.tolist():
                yield get_plan_error(group.source.corpus, row, "plan_mismatches")

    def find_plan_error(self, index: int) -> DataError | None:
        """Return why the plan of the row at `index` was rejected, is invalid or differs from the prompt, or None."""
        source, row = self._locate_row(index)
        if self.get_metadata("plan_status", np.array([index]))[0] in (PlanStatus.REJECTED, PlanStatus.FAULTY):
            return get_plan_error(source.corpus, row)
        if source.count_stored_plan_words(np.array([row]))[0] and not source.get_stored_plan(row):
            return get_plan_error(source.corpus, row, "plan_mismatches")
        return None

    def count_rows_without_word_indices(self) -> int:
        """Count the rows that have a plan, but no `word_indices`, because their prompt has another word count."""
        return sum(
            group.source.count_unaligned_plans(group.rows) for group in self._group_by_source(self._stored_rows[:-1])
        )

    def word_share(self) -> float:
        """Return the fraction of planned rows' frames that their words' duration bins cover; 1 without plans."""
        planned = np.flatnonzero(self.get_metadata("words"))
        if not len(planned):
            return 1.0
        covered = sum(
            group.source.count_word_frames(group.rows) for group in self._group_by_source(self._stored_rows[planned])
        )
        return covered / int(self.get_metadata("frames", planned).sum())

    def get_tag_values(self) -> dict[str, list[str]]:
        """Return the values of `emotion_label`, `pace` and `pitch`, most frequent first; empty without tags."""
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for group in self._group_by_source(self._stored_rows[:-1]):
            for tag_text, row_count in group.source.count_tag_strings(group.rows).items():
                for name, value in split_tags(tag_text)[1].items():
                    counts[name][value] += row_count
        return {name: [value for value, _ in values.most_common()] for name, values in counts.items()}

    def sample_epoch_rows(self, seed: int, epoch: int, shuffle: bool) -> np.ndarray | None:
        """Return the indices that `epoch` samples, or None if it has each index exactly once."""
        if self._sampling_weights is None:
            return None
        size, weights = len(self), quantize_weights(self._sampling_weights)
        return sample_passes(size, epoch * size, (epoch + 1) * size, weights, False, seed)  # the sampler shuffles

    # Batch building

    def __getitem__(self, index: int) -> Batch:
        """Return one row: a batch's keys without the batch axis."""
        index = operator.index(index)
        row_count = len(self)
        if not -row_count <= index < row_count:
            raise IndexError(f"row {index} is out of range for a dataset of {row_count:,} rows")
        index %= row_count
        indices = np.array([index])
        if self.has_maps:
            return {key: array[0] if array.ndim else array for key, array in self._collate_indices(indices).items()}
        row = self._stored_rows.item(index)
        shape = (1, self._metadata["length"].item(row), self._metadata["words"].item(row) or 1)
        return self.to_mlx(next(self.build(CollateRequest(indices, np.array([shape])))), row=0)

    def collate(self, indices: ArrayLike) -> Batch:
        """Return the rows at `indices` as one batch, padded to the longest."""
        selected_indices = self._normalize_indices(indices)
        if not len(selected_indices):
            raise ValueError("indices is empty: collate needs at least one row")
        return self._collate_indices(selected_indices)

    def _collate_indices(self, indices: np.ndarray) -> Batch:
        rows = self._stored_rows[indices]
        shape = (len(rows), self._metadata["length"][rows].max(), self._metadata["words"][rows].max() or 1)
        batch = self.to_mlx(next(self.build(CollateRequest(indices, np.array([shape])))))
        return self.apply_maps(batch, seed=0, epoch=0) if self.has_maps else batch

    def build(self, request: CollateRequest) -> Iterator[HostBatch]:
        """Yield the NumPy batches of `request`, before any function passed to `map`."""
        rows = self._stored_rows[request.rows]
        by_row = {"row_ids": request.rows}
        if "speaker_ids" in self._base_spec.keys:
            by_row["speaker_ids"] = self._metadata["speaker"][rows]
            by_row["speaker_ids"][rows == FILLER_ROW] = NO_SPEAKER
        for name in self.options.extra_columns:
            by_row[name] = self.get_extra_column(name, request.rows)
        if self._row_weights is not None:
            by_row[ROW_WEIGHTS] = np.where(rows == FILLER_ROW, 0, self._row_weights[request.rows])
        start = 0
        for batch in self._build_batches(list(self._group_by_source(rows)), request, self._base_spec):
            stop = start + len(batch["input_ids"])
            for key, array in by_row.items():
                batch[key] = array[start:stop]
            yield batch
            start = stop

    def to_mlx(self, batch: HostBatch, row: int | None = None) -> Batch:
        """Convert a batch from `build`, or only its row `row`, to the spec's dtypes."""
        return to_mlx(batch, self._base_spec.keys, row)

    @property
    def has_maps(self) -> bool:
        return bool(self._maps)

    def apply_maps(self, batch: Batch, seed: int, epoch: int) -> Batch:
        """Apply the functions passed to `map`, with random keys derived from `seed` and `epoch`."""
        return run_maps(self._maps, batch, compute_map_salt(batch, seed, epoch))

    def validate_no_overrides(self) -> None:
        """Raise TypeError if `collate` or `__getitem__` is overridden: batching and `mix` bypass both."""
        for name in ("collate", "__getitem__"):
            if name in vars(self) or getattr(type(self), name) is not getattr(Dataset, name):
                hint = "change batches with data.map(lambda batch, key: ...), and add fields with extra_columns"
                raise TypeError(f"{type(self).__name__} overrides {name}, which batching never calls: {hint}")

    def decode(self, row: Mapping[str, Any]) -> Any:
        """Recover the text, plan and codes from the arrays of `row`: `data[i]`, or one row of a batch."""
        return self._base_spec.layout.decode(to_host_row(row), self._base_spec)

    def show(self, index: int, *, audio: bool = False) -> Any:
        """Return a view of the row at `index`, for a notebook or `print`. `audio=True` adds an audio player."""
        return get_display_module().create_row_view(self, index, audio=audio)

    def _repr_html_(self) -> str:
        return get_display_module().create_dataset_view(self)._repr_html_()

    # Derived datasets, which share the corpus

    def select(self, indices: ArrayLike) -> Self:
        """Return the rows at `indices`, in that order. A boolean mask of length `len(self)` is also accepted."""
        mask = np.asarray(indices)
        if mask.dtype == bool and mask.shape == (len(self),):
            indices = np.flatnonzero(mask)
        selected_indices = self._normalize_indices(indices)
        return self._create_subset(DatasetOperation("select", selected_indices))

    def filter(self, keep: Callable[[Mapping[str, np.ndarray]], ArrayLike]) -> Self:
        """Return the rows where `keep(self.columns)` is true. `keep` is called once and returns a bool per row."""
        mask = np.asarray(keep(self.columns))
        if mask.dtype != bool or mask.shape != (len(self),):
            raise ValueError(f"filter requires a bool mask of shape ({len(self)},), got {mask.dtype} {mask.shape}")
        return self.select(mask)

    def map(self, function: BatchFunction, *, training_only: bool = False) -> Self:
        """Return a dataset whose batches pass through `function`, on the consumer's thread.

        Args:
            function: Takes (batch, key) and returns a batch. `key` is an MLX random key derived from the seed, the
                epoch and the batch's row ids, so resuming stays exact.
            training_only: Marks data augmentation, which validation and evaluation skip.
        """
        if not callable(function):
            raise TypeError(f"map takes a function of (batch, key), not a {type(function).__name__}")
        mapped = self._copy_uncached()
        mapped._maps = (*self._maps, BatchMap(function, training_only))
        return mapped

    def with_row_weights(self, weights: Weights) -> Self:
        """Return a dataset whose batches have the key `row_weights`, which scales each row's part of every loss.

        Args:
            weights: The name of one of `columns`, or a non-negative number for each row.
        """
        if ROW_WEIGHTS in self.options.extra_columns:
            raise ValueError(f"{ROW_WEIGHTS!r} is already in extra_columns: remove it there, or use map")
        result = self._copy_uncached()
        result._row_weights = self._resolve_weights(weights, "row weights")
        keys = {**self._base_spec.keys, ROW_WEIGHTS: Key(mx.float32)}
        result._base_spec = dataclasses.replace(self._base_spec, keys=keys)
        return result

    def with_sampling_weights(self, weights: Weights) -> Self:
        """Return a dataset whose epochs draw each row in proportion to its weight. An epoch keeps its row count.

        Args:
            weights: The name of one of `columns`, or a non-negative number for each row.
        """
        result = self._copy_uncached()
        result._sampling_weights = self._resolve_weights(weights, "sampling weights")
        return result

    def balance_speakers(self, temperature: float = 2.0) -> Self:
        """Return a dataset whose epochs give a speaker with n rows a share proportional to n ** (1 / `temperature`).

        1 changes nothing, and `math.inf` gives equal shares. With sampling weights, n is their sum for the speaker.
        """
        speaker_ids = self.get_metadata("speaker")
        return self.with_sampling_weights(compute_balanced_weights(speaker_ids, self._sampling_weights, temperature))

    def _resolve_weights(self, weights: Weights, name: str) -> np.ndarray:
        if isinstance(weights, str):
            return validate_weights(self.columns[weights], len(self), f"the {name} in {weights!r}")
        return validate_weights(weights, len(self), f"the {name}")

    def disable_augmentation(self) -> Self:
        """Return the dataset for scoring: each row once per epoch, no `cfg_dropout` or `training_only` maps."""
        result = self._copy_uncached()
        result._metadata = copy.copy(self._metadata)
        result._metadata["cfg_dropout"] = np.broadcast_to(np.float64(0), len(self._metadata["length"]))
        result._sampling_weights = None
        result._maps = tuple(batch_map for batch_map in self._maps if not batch_map.training_only)
        return result

    def with_speakers(self, known: Mapping[int, str | None]) -> Self:
        """Return the same rows with named speakers numbered as in `known` (id -> name), such as a model's.

        Other names get ids that neither `known` nor unnamed rows use. Unnamed rows keep their ids.
        """
        ids = self._metadata["speaker"]
        unnamed = set(np.unique(ids).tolist()) - self._names.keys()
        known = {int(id): normalize_speaker_name(name) if name else None for id, name in known.items()}
        id_mapping = map_to_known_speakers(self._names, unnamed, known)
        result = self._copy_uncached()
        result._names = {id_mapping[id]: name for id, name in self._names.items()}
        result._metadata = copy.copy(self._metadata)
        result._metadata["speaker"] = remap_ids(ids, id_mapping)
        return result

    def exclude_mismatched_plans(self) -> Self:
        """Return the dataset without the rows of `find_plan_mismatches`. It may be empty."""
        is_mismatched = self.get_metadata("plan_mismatch")
        if not is_mismatched.any():
            return self
        return self._create_subset(DatasetOperation("exclude_mismatched_plans", np.flatnonzero(~is_mismatched)))

    def without_recordings_of(self, other: Dataset) -> Self:
        """Exclude the rows that use a recording of `other` as utterance, turn or reference voice.

        The result may be empty.
        """
        recordings = other.get_recordings()
        keep = np.ones(len(self), bool)
        keep[find_overlap(self.get_recordings(), recordings)] = False
        dependent_rows = find_overlap(self.get_references(), recordings)
        depends_on_references = bool(keep[dependent_rows].any())
        keep[dependent_rows] = False
        if keep.all():
            return self
        return self._create_subset(
            DatasetOperation("without_recordings_of", np.flatnonzero(keep), (), depends_on_references)
        )

    def split(self, fraction: float, *, seed: int = 0, by: Literal["row", "speaker_id"] = "row") -> tuple[Self, Self]:
        """Split into (training, validation) datasets by a hash of each row's prompt and codes, or of its speaker.

        Rows that share a recording are assigned with the first of them, so appending rows moves no existing row. A row
        whose reference voice is a validation recording is in neither dataset, and a recording that is the reference
        voice of many rows stays in training.

        Args:
            fraction: The expected fraction of rows or speakers in validation, strictly between 0 and 1.
            seed: The seed of the hash.
            by: "speaker_id" holds out whole speakers.
        """
        if not 0 < fraction < 1:
            raise ValueError(f"fraction must be between 0 and 1, got {fraction!r}")
        if by not in ("row", "speaker_id"):
            raise ValueError(f"by must be 'row' or 'speaker_id', got {by!r}")
        by_speaker = by == "speaker_id"
        if by_speaker and (missing_count := np.count_nonzero(self.get_metadata("speaker") < 0)):
            raise ValueError(
                f"cannot split by speaker_id: {missing_count:,} rows have no speaker_id; set default_speaker_id"
            )
        keys = self._compute_split_keys(by_speaker)
        sampled = compute_validation_mask(keys, fraction, seed)
        in_training, held_out = self._separate_references(sampled, keys)
        if not in_training.any() or not held_out.any():
            side = "training" if held_out.any() else "validation"
            group_description = f"{len(np.unique(keys)):,} {'speakers' if by_speaker else 'recordings'}"
            raise ValueError(
                f"fraction={fraction} of {group_description} gives an empty {side} split: change fraction or seed"
            )

        def select_side(mask: np.ndarray, is_validation: bool) -> Any:
            arguments = (fraction, seed, by_speaker, is_validation)
            depends_on_references = not np.array_equal(mask, sampled == is_validation)
            return self._create_subset(
                DatasetOperation("split", np.flatnonzero(mask), arguments, depends_on_references)
            )

        return select_side(in_training, False), select_side(held_out, True)

    def _separate_references(self, sampled: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(training mask, validation mask) such that no validation recording is a training row's reference voice.

        `sampled` is the validation mask without regard to reference voices, and `keys` holds each row's group key.
        """
        references = self.get_references()
        if not len(references.row_indices):
            return ~sampled, sampled
        recordings = self.get_recordings()
        pinned_rows = find_overlap(recordings, find_common_references(references, len(self)))
        in_validation = sampled & ~np.isin(keys, keys[pinned_rows])
        is_held_out = in_validation[recordings.row_indices]
        in_training = ~in_validation
        in_training[find_overlap(references, RecordingHashes(*(column[is_held_out] for column in recordings)))] = False
        return in_training, in_validation

    def _compute_split_keys(self, by_speaker: bool) -> np.ndarray:
        rows, row_of_index = np.unique(self._stored_rows[:-1], return_inverse=True)
        recordings = get_recording_hashes(self._group_by_source(rows))
        return compute_group_keys(recordings, lambda name: self._metadata[name][rows], by_speaker)[row_of_index]

    def _create_subset(self, operation: DatasetOperation) -> Self:
        subset = self._copy_uncached()
        subset._stored_rows = self._stored_rows[_append_filler_row(operation.indices)]
        subset._drop_counts, subset.problems = {}, []
        subset._sampling_weights, subset._row_weights = (
            None if weights is None else weights[operation.indices]
            for weights in (self._sampling_weights, self._row_weights)
        )
        subset.history = (*self.history, operation._replace(indices=operation.indices.astype(np.int32)))
        return subset

    def _copy_uncached(self) -> Self:
        """Return a shallow copy without the values of its cached properties."""
        duplicate = copy.copy(self)
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(duplicate, name)
        duplicate._root_dataset = self.root_dataset
        return duplicate

    def _normalize_indices(self, indices: ArrayLike) -> np.ndarray:
        """Return `indices` as a non-negative integer array. Raises TypeError or IndexError."""
        selected_indices = np.asarray(indices)
        if selected_indices.ndim != 1 or (selected_indices.size and selected_indices.dtype.kind not in "iu"):
            raise TypeError(
                f"indices must be a list of integers, got shape {selected_indices.shape} of {selected_indices.dtype}"
            )
        if not selected_indices.size:
            return selected_indices.astype(np.intp)
        low, high = int(selected_indices.min()), int(selected_indices.max())
        if low < -len(self) or high >= len(self):
            raise IndexError(
                f"row {high if high >= len(self) else low} is out of range for a dataset of {len(self):,} rows"
            )
        return selected_indices.astype(np.intp) if low >= 0 else selected_indices.astype(np.intp) % len(self)


class DatasetOperation(NamedTuple):
    """One entry of `Dataset.history`: a method call that derived a dataset from its parent."""

    method: Literal["select", "split", "without_recordings_of", "exclude_mismatched_plans"]
    indices: np.ndarray  # the parent's indices that were kept
    arguments: tuple[Any, ...] = ()  # of `split`: (fraction, seed, by_speaker, is_validation)
    depends_on_references: bool = False  # True if reference voices affected `indices`


def _append_filler_row(rows: np.ndarray) -> np.ndarray:
    return np.concatenate([rows, [FILLER_ROW]], dtype=np.int32)
