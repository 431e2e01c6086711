"""What a model's weights were trained on, and its default reference voice.

Both are stored in one JSON file next to the weights. A separate file works for checkpoints and for exports in a
pretrained model's format alike, and a directory without it loads with the defaults.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np

from mlx_cot.corpus.schema import Code
from mlx_cot.datasets.dataset import Dataset

METADATA_FILE = "mlx_cot_metadata.json"

Coverage = Literal["complete", "partial", "missing"]

_SUFFIX_MASK = np.uint64(0xFFFF)
_STORED_DTYPE = np.dtype("<u8")


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    """The recordings that a model and all its bases were trained on, reference voices included.

    `fingerprints` is sorted and has one uint64 per recording: 48 bits of the hash of level 0, then 16 bits of the hash
    of levels 0 and 1. That suffix is 0 for a recording with one level, and then matches any other.
    `is_complete` is false if any training is unrecorded: a third party's, or that of release 0.2 or earlier.
    """

    fingerprints: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    is_complete: bool = False

    @property
    def coverage(self) -> Coverage:
        if self.is_complete:
            return "complete"
        return "partial" if len(self.fingerprints) else "missing"

    def add_dataset(self, data: Dataset) -> TrainingRecord:
        """Return the record after training on `data`."""
        hashes = np.concatenate([data.get_recordings().hashes, data.get_references().hashes])
        return TrainingRecord(np.union1d(self.fingerprints, _compute_fingerprints(hashes)), self.is_complete)

    def find_trained_rows(self, data: Dataset) -> np.ndarray:
        """Return a mask of the rows of `data` whose utterance, or any of whose turns, is in the record."""
        row_indices, hashes = data.get_recordings()
        fingerprints = _compute_fingerprints(hashes)
        prefixes = fingerprints & ~_SUFFIX_MASK
        matches = np.where(
            fingerprints == prefixes,
            self._contains_range(prefixes, prefixes | _SUFFIX_MASK),
            self._contains_range(prefixes, prefixes) | self._contains_range(fingerprints, fingerprints),
        )
        is_trained = np.zeros(len(data), bool)
        is_trained[row_indices[matches]] = True
        return is_trained

    def _contains_range(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """For each pair of inclusive bounds, whether any fingerprint lies between them."""
        return np.searchsorted(self.fingerprints, low) < np.searchsorted(self.fingerprints, high, side="right")


def _compute_fingerprints(hashes: np.ndarray) -> np.ndarray:
    level_0, levels_0_and_1 = hashes.T
    suffixes = np.where(levels_0_and_1 == 0, np.uint64(0), levels_0_and_1 % _SUFFIX_MASK + np.uint64(1))
    return level_0 & ~_SUFFIX_MASK | suffixes


@dataclass(frozen=True, eq=False)
class ModelMetadata:
    training_record: TrainingRecord = field(default_factory=TrainingRecord)
    default_reference: np.ndarray | None = None  # codes, frames x levels; only a dialogue model has one


class _StoredMetadata(msgspec.Struct):
    format: Literal[1]
    training_record_is_complete: bool
    trained_recordings: bytes  # little-endian fingerprints, which msgspec encodes as base64
    default_reference: Annotated[list[list[Code]], msgspec.Meta(min_length=1)] | None


def write_metadata(directory: Path, metadata: ModelMetadata) -> None:
    record, reference = metadata.training_record, metadata.default_reference
    stored = _StoredMetadata(
        format=1,
        training_record_is_complete=record.is_complete,
        trained_recordings=record.fingerprints.astype(_STORED_DTYPE).tobytes(),
        default_reference=None if reference is None else reference.tolist(),
    )
    (directory / METADATA_FILE).write_bytes(msgspec.json.encode(stored) + b"\n")


def read_metadata(directory: Path) -> ModelMetadata:
    """A `directory` without the file gives an empty, incomplete training record and no default reference."""
    path = directory / METADATA_FILE
    if not path.exists():
        return ModelMetadata()
    try:
        stored = msgspec.json.decode(path.read_bytes(), type=_StoredMetadata)
        fingerprints = np.frombuffer(stored.trained_recordings, _STORED_DTYPE)
        reference = None if stored.default_reference is None else np.array(stored.default_reference, np.int32)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        hint = "Restore it, or delete it to load the model without its training record and default reference voice"
        raise ValueError(f"cannot read {path} ({error}). {hint}") from error
    return ModelMetadata(TrainingRecord(np.sort(fingerprints), stored.training_record_is_complete), reference)
