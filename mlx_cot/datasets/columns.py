"""`Dataset.columns`: one NumPy array per property or field of the rows, for filters and weights."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from mlx_cot.corpus.plan_schema import read_plan_confidence
from mlx_cot.corpus.records import decode_record
from mlx_cot.corpus.schema import merge_published_meta, to_json_value
from mlx_cot.errors import UnknownColumnError

if TYPE_CHECKING:
    from mlx_cot.datasets.corpus_dataset import CorpusDataset
    from mlx_cot.datasets.dataset import Dataset

_TEXT = np.dtypes.StringDType()
_TEXT_FIELDS = ("reasoning", "emotion_label", "pace", "pitch")
_ABSENT: Any = object()


class DatasetColumns(Mapping[str, np.ndarray]):
    """The columns of `data`, by index, each gathered on first access.

    An extra column overrides a built-in column of the same name. Any other field of the rows can be accessed by name,
    but iteration omits it, since listing the fields would read every row.
    """

    def __init__(self, data: Dataset) -> None:
        self._data = data
        self._cached: dict[str, np.ndarray] = {}
        self._readers: dict[str, Callable[[], np.ndarray]] = {
            "length": lambda: data.get_metadata("length"),
            "frames": lambda: data.gather(lambda source, rows: source.count_stored_frames(rows), np.int32),
            "plan_words": lambda: data.gather(lambda source, rows: source.count_stored_plan_words(rows), np.int32),
            "speaker_id": lambda: data.get_metadata("speaker"),
            "speaker": self._get_speaker_names,
            "id": lambda: data.gather(lambda source, rows: source.corpus.rows.get_ragged("id").get_texts(rows), _TEXT),
            "prompt": lambda: data.gather(lambda source, rows: source.get_written_texts(rows), _TEXT),
            **{name: partial(self._read_text_field, name) for name in _TEXT_FIELDS},
            "plan_confidence": self._read_plan_confidences,
        }
        if frame_rate := data.spec.frame_rate:
            self._readers["duration"] = lambda: self._readers["frames"]() / frame_rate
        for name in data.options.extra_columns:
            self._readers[name] = partial(data.get_extra_column, name)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._cached:
            self._cached[name] = self._readers[name]() if name in self._readers else self._read_user_field(name)
        return self._cached[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def _get_speaker_names(self) -> np.ndarray:
        ids, inverse = np.unique(self._data.get_metadata("speaker"), return_inverse=True)
        return np.array([self._data.speaker_names.get(id) for id in ids.tolist()], object)[inverse]

    def _iterate_values(self, get_field_name: Callable[[CorpusDataset], str]) -> Iterator[Any]:
        """Yield each row's value of a field, or `_ABSENT`."""
        for source, _, record in self._data.iterate_records():
            name = get_field_name(source)
            fields: Mapping[str, Any] = decode_record(record, {name, "meta"}.__contains__)
            if fields.get(name) is None and source.reads_published_meta:
                fields = merge_published_meta(fields)
            yield to_json_value(fields.get(name, _ABSENT), 0)

    def _read_text_field(self, name: str) -> np.ndarray:
        return np.array(
            [value if isinstance(value, str) else "" for value in self._iterate_values(lambda _: name)], _TEXT
        )

    def _read_plan_confidences(self) -> np.ndarray:
        return np.fromiter(map(read_plan_confidence, self._iterate_values(lambda source: source.plan_field)), float)

    def _read_user_field(self, name: str) -> np.ndarray:
        values = list(self._iterate_values(lambda _: name))
        if any(value is not _ABSENT for value in values) or not values:
            return _convert_to_column([None if value is _ABSENT else value for value in values])
        if name == "duration":
            raise UnknownColumnError("the column 'duration' needs a frame rate: open the dataset with its codec")
        fields = [field for field in self._data.get_row(0) if field not in self._readers]
        raise UnknownColumnError(
            f"no row has a field {name!r}: choose from {', '.join(map(str, [*self._readers, *fields]))}"
        )


def _convert_to_column(values: list[Any]) -> np.ndarray:
    """Return `values` as text ("" for None), booleans (False), numbers (NaN), or else as objects."""
    types = set(map(type, values)) - {type(None)}
    if types == {str}:
        return np.array([value or "" for value in values], _TEXT)
    if types == {bool}:
        return np.array(values, bool)
    if types <= {int, float}:
        return np.array([math.nan if value is None else value for value in values])
    return np.fromiter(values, object, len(values))
