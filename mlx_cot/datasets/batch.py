"""The batch contract: keys, padding values, and the conversion from NumPy to MLX.

A batch is built in three steps: a `CollateRequest` names its rows and padded shape, the layout fills a `HostBatch`
of NumPy arrays, and `to_mlx` copies that into a `Batch`. Functions passed to `Dataset.map` run last.

Axis letters: b rows, n positions, k codebook levels, w plan words.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_cot.runtime.hashing import compute_digest
from mlx_cot.utils import lens_to_mask

IGNORE_INDEX = -100
EMPTY_CODE = NO_WORD = FILLER_ROW = -1

type Batch = dict[str, mx.array]
type HostBatch = dict[str, np.ndarray]  # dtypes may be narrower than in a Batch, and `attention_mask` holds lengths

_DTYPES = {name: getattr(mx, name) for name in dir(mx) if isinstance(getattr(mx, name), mx.Dtype)}


@dataclass(frozen=True)
class Key:
    """The type of one entry of a batch.

    Attributes:
        dtype: The MLX dtype of the array.
        padding: The value at padded positions, and in rows that lack the entry.
        shape: The trailing shape of one value. Only extra columns and a `RowLayout`'s keys set it.
    """

    dtype: mx.Dtype
    padding: int = 0
    shape: tuple[int, ...] = ()

    def to_json(self) -> list[Any]:
        return [_get_dtype_name(self.dtype), self.padding, list(self.shape)]

    @classmethod
    def from_json(cls, dtype: str, padding: int, shape: Sequence[int]) -> Key:
        return cls(_DTYPES[dtype], padding, tuple(shape))

    def __reduce__(self) -> tuple[Any, ...]:
        return Key.from_json, tuple(self.to_json())  # MLX's dtypes cannot be pickled


SPEAKER_IDS = Key(mx.int32, -1)
ROW_WEIGHTS = "row_weights"  # the optional key (b) that every loss multiplies its rows' weights by


def make_common_keys(pad_id: int) -> dict[str, Key]:
    """Return the keys that every layout has, with `input_ids` padded by `pad_id`."""
    return {
        "input_ids": Key(mx.int32, pad_id),
        "labels": Key(mx.int32, IGNORE_INDEX),
        "loss_weights": Key(mx.float32),
        "attention_mask": Key(mx.bool_),
        "row_ids": Key(mx.int32, FILLER_ROW),
    }


def _get_dtype_name(dtype: mx.Dtype) -> str:
    return next(name for name, candidate in _DTYPES.items() if candidate == dtype)


@cache
def to_numpy_dtype(dtype: mx.Dtype) -> np.dtype:
    """Return the NumPy dtype for `dtype`; float32 for bfloat16."""
    return np.dtype(np.float32 if dtype == mx.bfloat16 else getattr(np, _get_dtype_name(dtype)))


def to_mlx_dtype(dtype: np.dtype) -> mx.Dtype:
    return mx.bool_ if dtype.kind == "b" else _DTYPES[dtype.name]


def to_mlx(batch: HostBatch, keys: Mapping[str, Key], row: int | None = None) -> Batch:
    """Copy `batch`, or only its row `row`, into evaluated MLX arrays with the dtypes of `keys`.

    The arrays are copies because a buffer shared with NumPy could be corrupted on Metal.
    """
    width = batch["input_ids"].shape[1]
    if row is not None:
        batch = {key: array[row, ...] for key, array in batch.items()}
    return {
        key: lens_to_mask(array, width) if key == "attention_mask" else mx.array(array, keys[key].dtype)
        for key, array in batch.items()
    }


def to_numpy(batch: Mapping[str, Any]) -> HostBatch:
    """Convert a batch or a row to NumPy. bfloat16, which NumPy lacks, becomes float32."""

    def convert_array(value: Any) -> np.ndarray:
        is_bfloat16 = isinstance(value, mx.array) and value.dtype == mx.bfloat16
        return np.asarray(value.astype(mx.float32) if is_bfloat16 else value)

    return {key: convert_array(value) for key, value in batch.items()}


def to_host_row(row: Mapping[str, Any]) -> HostBatch:
    """Convert one row, without a batch axis, to NumPy. Raises ValueError for a batch or a filler row."""
    arrays = to_numpy(row)
    if arrays["attention_mask"].ndim != 1:
        hint = "select a row with {key: value[i] for key, value in batch.items()}"
        raise ValueError(f"expected one row, but input_ids has shape {arrays['input_ids'].shape}: {hint}")
    if not arrays["attention_mask"].any():
        raise ValueError("row_ids is -1, which marks a filler row: select a row with row_ids >= 0")
    return arrays


class CollateRequest(NamedTuple):
    """Several batches to build in one pass, which amortizes NumPy's per-call overhead."""

    rows: np.ndarray  # dataset indices of all batches, concatenated; FILLER_ROW for a filler row
    shapes: np.ndarray  # (batches, 3): b, n and w of each batch
    drop_prompt: np.ndarray | None = None  # per row, True where `cfg_dropout` removes the prompt

    def get_row_sizes(self, axis: int) -> np.ndarray:
        """Return, for each row, the padded size of its batch along `axis` (1 positions, 2 plan words)."""
        return self.shapes[:, axis].repeat(self.shapes[:, 0])

    def split(self, by_row: HostBatch, by_position: HostBatch, by_word: HostBatch) -> Iterator[HostBatch]:
        """Split concatenated arrays into batches.

        Args:
            by_row: Arrays whose first axis covers all rows; they become (b, ...).
            by_position: Arrays whose first axis covers all padded positions; they become (b, n, ...).
            by_word: Arrays whose first axis covers all padded plan words; they become (b, w, ...).
        """
        row_start = position_start = word_start = 0
        for row_count, width, word_count in self.shapes.tolist():
            rows = slice(row_start, row_start + row_count)
            positions = slice(position_start, position_start + row_count * width)
            words = slice(word_start, word_start + row_count * word_count)
            batch = {}
            for key, array in by_position.items():
                batch[key] = array[positions].reshape(row_count, width, *array.shape[1:])
            for key, array in by_word.items():
                batch[key] = array[words].reshape(row_count, word_count, *array.shape[1:])
            for key, array in by_row.items():
                batch[key] = array[rows]
            yield batch
            row_start, position_start, word_start = rows.stop, positions.stop, words.stop


class SourceRows[SourceDataset](NamedTuple):
    """The requested rows that come from one corpus.

    A plain dataset yields one group, and a mixture one per source. Filler rows belong to no group.
    """

    source: SourceDataset
    indices: np.ndarray  # indices into the requested rows
    rows: np.ndarray  # the corresponding stored rows of `source`


def index_source_rows[SourceDataset](
    source_groups: Iterable[SourceRows[SourceDataset]],
) -> dict[int, tuple[SourceDataset, int]]:
    """Map each request index to its (source, stored row), for layouts that build one row at a time."""
    return {
        index: (source, row)
        for source, indices, rows in source_groups
        for index, row in zip(indices.tolist(), rows.tolist(), strict=True)
    }


def gather_metadata(source_groups: Iterable[SourceRows], name: str, row_count: int) -> np.ndarray:
    """Return the integer metadata column `name` for `row_count` requested rows, with 0 for filler rows."""
    values = np.zeros(row_count, np.int32)
    for source, indices, rows in source_groups:
        values[indices] = source.get_stored_metadata(name)[rows]
    return values


type BatchFunction = Callable[[Batch, mx.array], Batch]


class BatchMap(NamedTuple):
    """A function passed to `Dataset.map`."""

    function: BatchFunction
    training_only: bool


def compute_map_salt(batch: Batch, seed: int, epoch: int) -> str:
    """Return the digest of `seed`, `epoch` and the row ids from which the maps' random keys derive."""
    return compute_digest("map", seed, epoch, np.asarray(batch["row_ids"]))


def run_maps(maps: Sequence[BatchMap], batch: Batch, salt: str) -> Batch:
    """Apply `maps` in order, each with a random key derived from `salt` and its index."""
    for index, (function, _) in enumerate(maps):
        result = function(dict(batch), mx.random.key(int(compute_digest(salt, index)[:16], 16)))
        if not isinstance(result, Mapping):
            raise TypeError(f"map's function must return the batch, a dict, not a {type(result).__name__}")
        for name, value in result.items():
            if not isinstance(value, mx.array):
                raise TypeError(f"map's function must return mx.arrays, but {name!r} is a {type(value).__name__}")
        batch = dict(result)
    return batch
