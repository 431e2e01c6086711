"""User-defined fields (`extra_columns`): a scalar, or a vector of fixed size, in every row."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mlx_cot.corpus.schema import to_json_value
from mlx_cot.errors import DataError, format_value
from mlx_cot.storage.columns import Chunk, Columns
from mlx_cot.storage.ragged import Ragged

# In promotion order: a column has the widest dtype that any of its rows needs.
DTYPES = (np.dtype(bool), np.dtype(np.int32), np.dtype(np.float32))
SCALAR = 0  # the `size` of a value that is not a vector

_DTYPE_INDEX_BY_KIND = {"b": 0, "i": 1, "u": 1, "f": 2}
_MAX_MAGNITUDES = (1, np.iinfo(np.int32).max, float(np.finfo(np.float32).max))


class ExtraValue(NamedTuple):
    """One row's value of an extra column."""

    numbers: bytes  # float64, which holds all three dtypes exactly
    dtype_index: int  # into DTYPES
    size: int  # vector length, or SCALAR


class ExtraColumn(NamedTuple):
    """A validated extra column."""

    values: Ragged
    dtype: np.dtype
    shape: tuple[int, ...]  # of one row's value

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Return the values at the indices `rows`, with shape `(len(rows), *shape)`."""
        indices = self.values.starts[rows]
        if self.shape:
            indices = indices[:, None] + np.arange(self.shape[0])
        return self.values.values[indices].astype(self.dtype)


def read_extra(value: Any, name: str) -> ExtraValue:
    """Validate and encode `value` of the extra column `name`."""
    if value is None or to_json_value(value, 0) is None:
        reason = "is missing, null or NaN, but is listed in extra_columns: set it in every row"
        raise DataError(reason, field=name, kind="missing field")
    try:
        array = np.asarray(value if isinstance(value, np.ndarray) else to_json_value(value, 0))
    except ValueError:  # ragged list
        array = np.empty(0)
    if array.dtype.kind not in _DTYPE_INDEX_BY_KIND or array.ndim > 1 or not array.size:
        reason = f"must be a number or a list of numbers, since it is in extra_columns, not {format_value(value)}"
        raise DataError(reason, field=name, value=value, kind="wrong type")
    dtype_index, numbers = _DTYPE_INDEX_BY_KIND[array.dtype.kind], array.astype(np.float64)
    if not (np.abs(numbers) <= _MAX_MAGNITUDES[dtype_index]).all():
        reason = f"must be finite and fit {DTYPES[dtype_index]}, not {format_value(value)}"
        raise DataError(reason, field=name, value=value, kind="out of range")
    return ExtraValue(numbers.tobytes(), dtype_index, array.size if array.ndim else SCALAR)


def make_extra_columns(names: Sequence[str], rows: Sequence[Sequence[ExtraValue]]) -> Chunk:
    """Convert `rows`, each with one value per entry of `names`, to storage columns."""
    chunk: dict[str, np.ndarray | Ragged] = {}
    for index, name in enumerate(names):
        values = [row[index] for row in rows]
        chunk[_get_column_name(name, "values")] = Ragged.from_bytes([value.numbers for value in values], np.float64)
        chunk[_get_column_name(name, "kinds")] = np.array([value.dtype_index for value in values], np.uint8)
        chunk[_get_column_name(name, "sizes")] = np.array([value.size for value in values], np.int32)
    return chunk


def load_extra_column(columns: Columns, name: str) -> tuple[Ragged, np.ndarray, np.ndarray]:
    """Return the values, dtype indices and sizes that `make_extra_columns` stored for `name`."""
    return (
        columns.get_ragged(_get_column_name(name, "values")),
        columns[_get_column_name(name, "kinds")],
        columns[_get_column_name(name, "sizes")],
    )


def _get_column_name(name: str, suffix: str) -> str:
    return f"{json.dumps(name)} {suffix}"
