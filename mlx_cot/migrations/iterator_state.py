"""Migration of iterator states that releases 0.1 (format 1) and 0.2 (format 2) saved.

Later fixes changed which rows some calls select. To distinguish such a state from one of different data, a format 1
state is compared with a replay of `Dataset.history` under the rules of release 0.1.
"""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mlx_cot.corpus.validation import TRANSPOSED
from mlx_cot.datasets.corpus_dataset import CorpusDataset
from mlx_cot.datasets.dataset import Dataset, DatasetOperation
from mlx_cot.datasets.mixture import Mixture, normalize_weights
from mlx_cot.datasets.split import compute_validation_mask
from mlx_cot.errors import DataWarning
from mlx_cot.runtime.hashing import compute_digest

_TAGS_FIX = "rows with tags now think"
_SPEAKERS_FIX = "speakers with different names are now numbered apart, and each name has one id"
_VALIDATION_FIX = "rows with transposed codes, or with codes outside the codec that other rows name, are now skipped"
_GROUPING_FIXES = {
    "split": "the split now keeps each recording and each speaker on one side",
    "without_recordings_of": "rows whose recording is in the validation data are now left out",
}


class MigratedState(NamedTuple):
    """A state's data description and the current one, in comparable form."""

    saved: Mapping[str, Any]
    current: Mapping[str, Any]
    restart_reasons: list[str]  # the fixes that changed the batches; empty if the state resumes exactly
    rows_changed: bool  # True if the descriptions of the rows cannot be compared
    changed_keys: list[str]  # other keys that may differ


def migrate_state(state: Mapping[str, Any], data: Dataset, allow_new_rows: bool) -> MigratedState:
    """Prepare a well-formed `state` of any format for comparison with `data`."""
    saved, current = state["data"], data.describe()
    reasons: list[str] = []
    rows_changed, changed_keys = False, []
    if state["format"] == 1:
        saved = _remove_unknown_codec(saved)
        current, reasons = _describe_as_format_1(data)
        rows_changed = _VALIDATION_FIX in reasons  # the rows that release 0.1 kept cannot be reconstructed
        if (allow_new_rows or rows_changed) and isinstance(data, Mixture) and data.by_size:
            changed_keys.append("weights")  # format 1 stored the normalized source sizes
    if "split" not in state and _depends_on_references(data):
        reasons.append("held-out recordings are no longer the reference voice of any training row")
        rows_changed = True
    if "plan_filter" not in state and any(operation.method == "exclude_mismatched_plans" for operation in data.history):
        reasons.append("rows whose plan does not match the prompt are now skipped")
        rows_changed = True
    return MigratedState(saved, current, reasons, rows_changed, changed_keys)


def _depends_on_references(data: Dataset) -> bool:
    datasets = [data, *data.sources] if isinstance(data, Mixture) else [data]
    return any(operation.depends_on_references for dataset in datasets for operation in dataset.history)


def _remove_unknown_codec(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Remove `codec: None`: more corpora have a known codec now, which does not change their batches."""
    description = {name: value for name, value in saved.items() if name != "codec" or value is not None}
    if "sources" in description:
        description["sources"] = [_remove_unknown_codec(source) for source in description["sources"]]
    return description


class _RowColumns(NamedTuple):
    """The metadata columns that a replay needs, by index."""

    digests: np.ndarray
    lengths: np.ndarray
    keys: np.ndarray
    raw_speakers: np.ndarray
    speakers: np.ndarray

    def select(self, indices: np.ndarray) -> _RowColumns:
        return _RowColumns(*(column[indices] for column in self))


class _ReplayResult(NamedTuple):
    description: dict[str, Any]
    rows: _RowColumns
    fixes: list[str]


def _describe_as_format_1(data: Dataset) -> tuple[dict[str, Any], list[str]]:
    """Return what `data.describe()` gave in release 0.1, and the fixes that have changed its batches since."""
    description, legacy, fixes = _replay_history(data)
    current = _get_row_columns(data)
    same_rows = np.array_equal(legacy.digests, current.digests)
    if same_rows:
        renumbered = not np.array_equal(legacy.speakers, current.speakers)
    else:
        offset = any(description.get("speaker_offsets", ()))
        renumbered = not offset and not np.array_equal(current.speakers, current.raw_speakers)
    if same_rows and np.array_equal(legacy.lengths, current.lengths):
        fixes = [fix for fix in fixes if fix == _VALIDATION_FIX]
    if renumbered:
        fixes.append(_SPEAKERS_FIX)
    return description, list(dict.fromkeys(fixes))


def _replay_history(data: Dataset) -> _ReplayResult:
    root = data.root_dataset
    description, rows, fixes = _replay_mixture(root) if isinstance(root, Mixture) else _replay_corpus(root)
    current_rows = _get_row_columns(root)
    for operation in data.history:
        if operation.method in _GROUPING_FIXES and not np.array_equal(
            _replay_operation(operation, current_rows), operation.indices
        ):
            fixes.append(_GROUPING_FIXES[operation.method])
        rows, current_rows = rows.select(_replay_operation(operation, rows)), current_rows.select(operation.indices)
    description |= {"rows": len(rows.lengths), "contents": compute_digest(rows.digests, rows.lengths)}
    return _ReplayResult(description, rows, fixes)


def _replay_operation(operation: DatasetOperation, rows: _RowColumns) -> np.ndarray:
    """Return the indices of `rows` that `step` kept in release 0.1."""
    if operation.method == "select":
        return operation.indices[operation.indices < len(rows.lengths)]
    if operation.method == "split":
        fraction, seed, by_speaker, is_validation = operation.arguments
        keys = rows.raw_speakers if by_speaker else rows.keys
        return np.flatnonzero(compute_validation_mask(keys, fraction, seed) == is_validation)
    return np.arange(len(rows.lengths))


def _replay_corpus(data: Dataset) -> _ReplayResult:
    legacy, options, fixes = data, data.spec.options, []
    if isinstance(data, CorpusDataset) and options.get("cot_mode") in ("tags", "tags+plan") and not options["stage"]:
        source: Any = data.corpus
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DataWarning)
            legacy = data.spec.open(source, stage="auto", on_error="skip")
        if not np.array_equal(legacy.lengths, data.lengths):
            fixes.append(_TAGS_FIX)
    if _newly_skips_rows(data):
        fixes.append(_VALIDATION_FIX)
    description = data.describe()
    del description["speakers"]
    if "aligned" in description:  # the delay pattern had no name of its own
        description["layout"] = "frames"
    if "stage" in description:
        description["stage"] = description["stage"] or "auto"
    rows = _get_row_columns(legacy)
    return _ReplayResult(description, rows._replace(speakers=rows.raw_speakers), fixes)


def _newly_skips_rows(data: Dataset) -> bool:
    if not isinstance(data, CorpusDataset) or not data.problems:
        return False
    named = data.corpus.rows.get_ragged("codec").sizes > 0
    partly_named = named.any() and not named.all()
    return any(
        (problem.kind == TRANSPOSED and "audio_codes" in str(problem.field))
        or (problem.kind == "out of range" and partly_named)
        for problem in data.problems
    )


def _replay_mixture(data: Mixture) -> _ReplayResult:
    sources = [_replay_history(source) for source in data.sources]
    offsets = [0] * len(sources)
    if data.speaker_mode == "offset":
        spans = [source.get_speaker_id_limit("raw_speaker") for source in data.sources]
        offsets = np.cumsum([0, *spans[:-1]]).tolist()
    source_rows = [
        source.rows._replace(speakers=np.where(source.rows.speakers < 0, -1, source.rows.speakers + offset))
        for source, offset in zip(sources, offsets, strict=True)
    ]
    description = {
        **{name: sources[0].description[name] for name in ("layout", "vocabulary", "codec")},
        "weights": normalize_weights(
            [len(rows_of_source.lengths) for rows_of_source in source_rows] if data.by_size else data.weights
        ),
        "speaker_offsets": offsets,
        "sources": [source.description for source in sources],
    }
    rows = _RowColumns(*map(np.concatenate, zip(*source_rows, strict=True)))
    return _ReplayResult(description, rows, [fix for source in sources for fix in source.fixes])


def _get_row_columns(data: Dataset) -> _RowColumns:
    return _RowColumns(
        data.get_metadata("digest"),
        data.lengths,
        data.get_metadata("key"),
        data.get_metadata("raw_speaker"),
        data.get_metadata("speaker"),
    )
