"""`Dataset.save`: the rows as they were read, with the changes that reopening them as one corpus needs."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from mlx_cot.corpus.records import Record, decode_record
from mlx_cot.corpus.schema import merge_published_meta
from mlx_cot.corpus.speech_schema import NO_SPEAKER
from mlx_cot.corpus.writing import validate_corpus_suffix, write_records
from mlx_cot.errors import warn_at_caller
from mlx_cot.runtime.files import open_atomic
from mlx_cot.runtime.progress import track_progress

if TYPE_CHECKING:
    from mlx_cot.datasets.dataset import Dataset

_TYPED_FIELDS = ("prosody_vec", "conversations")  # the readers do not accept these as text


def save_dataset(data: Dataset, path: Path, overwrite: bool) -> None:
    """Write the rows of `data` to `path` atomically."""
    validate_corpus_suffix(path)
    if not len(data):
        raise ValueError(f"cannot write {path}: the dataset has no rows")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists: choose another name, or pass overwrite=True")
    with open_atomic(path, overwrite=overwrite) as file:
        write_dataset(data, file, path.suffix)
    if settings := data.list_unsaved_settings():
        warn_at_caller(f"{path} holds each row once, and does not store {' or '.join(settings)}")


def write_dataset(data: Dataset, file: BinaryIO, suffix: str) -> None:
    """Write the rows of `data` to `file`, in the format of the file name `suffix`."""
    write_records(file, suffix, lambda: _iterate_updated_records(data), [*_TYPED_FIELDS, *data.options.extra_columns])


def _iterate_updated_records(data: Dataset) -> Iterator[Record]:
    """Yield each row, with the `speaker_id` of its batches, and with its plan under the `plan_field` of `data`."""
    speaker_ids, plan_field = data.get_metadata("speaker"), data.spec.options.get("plan_field")
    with track_progress("writing", len(data), " rows") as advance:
        for index, (source, row, record) in enumerate(data.iterate_records()):
            changes: dict[str, Any] = {}
            speaker_id = speaker_ids.item(index)
            if speaker_id != NO_SPEAKER and speaker_id != source.corpus.rows["speaker"].item(row):
                changes["speaker_id"] = speaker_id
            if plan_field and source.plan_field != plan_field:
                changes[plan_field] = merge_published_meta(decode_record(record)).get(source.plan_field)
            yield decode_record(record) | changes if changes else record
            advance(1)
