"""A run's data: the training/validation split, and what the checkpoints record about both sets.

Validation rows must be unseen by the model, by its base models and by the run's earlier steps.
"""

import dataclasses
import os
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

import mlx.nn as nn
import numpy as np

from mlx_cot.datasets.batch import FILLER_ROW, Batch
from mlx_cot.datasets.dataset import Dataset
from mlx_cot.datasets.split import compute_recording_ids, find_common_references, find_overlap
from mlx_cot.errors import DataError, DataWarning
from mlx_cot.models.checkpoints import Checkpoint
from mlx_cot.models.config import SpeechStatistics
from mlx_cot.models.metadata import ModelMetadata, TrainingRecord, read_metadata
from mlx_cot.tokenization.verbalization import LANGUAGE_SAMPLE_SIZE, UNKNOWN_LANGUAGE, detect_language
from mlx_cot.tokenization.words import list_plan_words

MAX_HELD_OUT_ROWS = 1000  # that a checkpoint records
_COLLATE_ROW_COUNT = 256
_MAX_SAMPLED_PLANS = 1000


class HeldOutRows(NamedTuple):
    """A run's validation rows, as its checkpoints record them for `evaluate`."""

    files: list[str]
    keys: list[int]  # hashes of each row's prompt and codes, so they survive edits to other rows


def partition_rows(
    data: Dataset, validation: Dataset | None, fraction: float, record: TrainingRecord
) -> tuple[Dataset, Dataset | None]:
    """Return (training, validation), from explicit `validation` rows or else from `fraction` of `data`.

    A validation row in `record` is skipped, and is a training row if `data` has it. Repeating the call with the
    training rows added to `record` gives the same result, so a resumed run keeps its partition.
    """
    if validation is not None:
        common_references = find_common_references(data.get_references(), len(data))
        is_excluded = record.find_trained_rows(validation)
        is_excluded[find_overlap(validation.get_recordings(), common_references)] = True
        return _remove_validation_overlap(data, _exclude_rows(validation, is_excluded))
    if not fraction:
        return data, None
    training, sampled = data.split(fraction)
    validation = _exclude_rows(sampled, record.find_trained_rows(sampled))
    return training if validation is sampled else data.without_recordings_of(validation), validation


def resolve_validation_fraction(data: Dataset, record: TrainingRecord) -> float:
    """Return the default `validation_fraction`: 0 if every row that it would hold out is in `record`."""
    fraction = get_default_validation_fraction(data)
    if fraction and record.find_trained_rows(data.split(fraction)[1]).all():
        warnings.warn("no validation: the model was already trained on these rows", DataWarning, stacklevel=4)
        return 0.0
    return fraction


def get_default_validation_fraction(data: Dataset) -> float:
    """Return 2%, capped at 500 rows, or 0 for fewer than 200 rows."""
    if len(data) >= 200:
        fraction = min(0.02, 500 / len(data))
        with suppress(ValueError):  # the hash-based split may assign no row to validation
            data.split(fraction)
            return fraction
    return 0.0


def skip_mismatched_plans(training: Dataset, validation: Dataset | None) -> tuple[Dataset, Dataset | None]:
    """Exclude the rows whose plan was aligned to a text other than their prompt.

    Call this after the split, so that correcting a plan moves no row between the two sets.
    """
    if training.get_metadata("plan_mismatch").all() and (error := next(training.find_plan_mismatches(), None)):
        error.reason += f" (all {len(training):,} training rows have such a plan)"
        raise error
    training = _exclude_mismatched_plans(training, "training")
    if validation is not None:
        validation = _exclude_mismatched_plans(validation, "validation") or None
    return training, validation


def describe_held_out_rows(validation: Dataset | None) -> dict[str, Any]:
    """Return up to `MAX_HELD_OUT_ROWS` rows of `validation` as JSON `HeldOutRows`. In-memory rows have no files."""
    if validation is None:
        return HeldOutRows([], [])._asdict()
    keys, indices = np.unique(validation.get_metadata("key"), return_index=True)
    sources = dict.fromkeys(
        validation.source_of(index)["file"] for index in sorted(indices[:MAX_HELD_OUT_ROWS].tolist())
    )
    files = [os.path.abspath(file) for file in sources if os.path.isfile(file)]
    return HeldOutRows(files, keys[:MAX_HELD_OUT_ROWS].tolist())._asdict()


def read_held_out_rows(checkpoint: Checkpoint) -> HeldOutRows | None:
    """Return the recorded validation rows, or None for exports and checkpoints of release 0.1, which have none."""
    with checkpoint.wrap_state_errors():
        fields = checkpoint.state.get("held_out")
        return HeldOutRows(**fields) if fields else None


def get_initial_record(model: nn.Module | str | None, checkpoint: Checkpoint | None) -> TrainingRecord:
    """Return what the weights have been trained on so far. A `model` that is not a module has seen no speech."""
    if checkpoint:
        return read_metadata(checkpoint.directory).training_record
    if isinstance(model, nn.Module):
        return getattr(model, "training_metadata", ModelMetadata()).training_record
    return TrainingRecord(is_complete=True)


def build_metadata(initial_record: TrainingRecord, data: Dataset) -> ModelMetadata:
    """Return the metadata of a model after training on `data`."""
    return ModelMetadata(initial_record.add_dataset(data), select_default_reference(data))


def select_default_reference(data: Dataset) -> np.ndarray | None:
    """Return the codes of the most frequent reference voice, or None if most rows of `data` have no reference.

    A tie goes to the lowest hash, so the result is independent of row order.
    """
    row_indices, hashes = data.get_references()
    if 2 * len(row_indices) < len(data):
        return None
    _, first_indices, counts = np.unique(compute_recording_ids(hashes), return_index=True, return_counts=True)
    row = data.disable_augmentation()[row_indices[first_indices[counts.argmax()]]]
    return np.array(data.decode(row).voice, np.int32)


def count_frames(batch: Batch, data: Dataset) -> int:
    """Return the number of codec frames in the rows of `batch`, which came from `data`."""
    row_ids = np.asarray(batch["row_ids"])
    return int(data.get_metadata("frames", row_ids[row_ids != FILLER_ROW]).sum())


def collect_token_ids(*datasets: Dataset | None) -> list[int]:
    """Return the sorted ids of all text-channel tokens in `datasets`."""
    token_ids: set[int] = set()
    for data in datasets:
        if data is None:
            continue
        indices = np.argsort(data.lengths)  # minimizes padding
        for start in range(0, len(indices), _COLLATE_ROW_COUNT):
            input_ids = np.asarray(data.collate(indices[start : start + _COLLATE_ROW_COUNT])["input_ids"])
            text_channel = input_ids.reshape(*input_ids.shape[:2], -1)[..., 0]
            token_ids.update(np.flatnonzero(np.bincount(text_channel.ravel())).tolist())
    return sorted(token_ids)


def compute_statistics(data: Dataset, previous: SpeechStatistics | None) -> SpeechStatistics:
    """Return the corpus statistics from which generation takes its defaults and limits.

    Args:
        data: The training rows.
        previous: The statistics of an already trained model. Its ranges and tag values are extended, never narrowed.
    """
    speaker_ids, row_counts = np.unique(data.get_metadata("speaker"), return_counts=True)
    speaker_id = int(speaker_ids[row_counts.argmax()])
    default_speaker = speaker_id if speaker_id >= 0 else None
    statistics = dataclasses.replace(previous or SpeechStatistics(), default_speaker=default_speaker)
    if data.get_metadata("words").any():
        splits_compounds = _detect_compound_splitting(data, default=statistics.splits_compounds)
        statistics = dataclasses.replace(statistics, word_share=data.word_share(), splits_compounds=splits_compounds)
    language = resolve_text_language(data, default=statistics.language)
    statistics = dataclasses.replace(statistics, language=language, tags=_merge_tag_values(data, previous))

    token_counts, frame_counts = data.get_metadata("prompt"), data.get_metadata("frames")
    if not token_counts.any() or (previous and previous.frames_per_token is None):
        return statistics
    has_text = token_counts > 0
    ratios: np.ndarray = frame_counts[has_text] / token_counts[has_text]
    min_ratio, max_ratio = np.quantile(ratios, [0.01, 0.99]).tolist()
    max_tokens = int(np.quantile(token_counts, 0.99, method="higher"))
    if previous and previous.frames_per_token and previous.longest_text:
        min_ratio = min(min_ratio, previous.frames_per_token[0])
        max_ratio = max(max_ratio, previous.frames_per_token[1])
        max_tokens = max(max_tokens, previous.longest_text)
    return dataclasses.replace(statistics, frames_per_token=(min_ratio, max_ratio), longest_text=max_tokens)


def resolve_text_language(data: Dataset, default: str = UNKNOWN_LANGUAGE) -> str:
    """Return the option `text_language` of `data`, or else its detected language, or else `default`."""
    if language := data.spec.options.get("text_language"):
        return language
    language = detect_language(data.sample_texts(LANGUAGE_SAMPLE_SIZE))
    return default if language == UNKNOWN_LANGUAGE else language


def _remove_validation_overlap(data: Dataset, validation: Dataset) -> tuple[Dataset, Dataset]:
    """Return (training, validation), with no recording in both sets and the same speaker ids in both."""
    if differences := data.spec.differences(validation.spec):
        raise ValueError(f"the training and validation rows differ in {'; '.join(differences)}")
    training = data.without_recordings_of(validation)
    if not len(training):
        raise ValueError(
            "every training row has a validation recording as its audio or reference: pass other rows with --validation"
        )
    return training, validation.with_speakers(data.spec.speakers)


def _exclude_rows(validation: Dataset, is_excluded: np.ndarray) -> Dataset:
    if not is_excluded.any():
        return validation
    reason = "the model or its base was trained on them, or they are the reference voice of many training rows"
    if is_excluded.all():
        hint = "Pass other rows with --validation, or use --validation-fraction 0"
        raise DataError(
            f"none of the {len(validation):,} validation rows is unseen: {reason}. {hint}", kind="trained on"
        )
    count = np.count_nonzero(is_excluded)
    warnings.warn(f"skipping {count:,} of {len(validation):,} validation rows: {reason}", DataWarning, stacklevel=5)
    return validation.select(~is_excluded)


def _exclude_mismatched_plans(data: Dataset, split_name: str) -> Dataset:
    filtered = data.exclude_mismatched_plans()
    if skipped_count := len(data) - len(filtered):
        summary = f"skipping {skipped_count:,} of {len(data):,} {split_name} rows whose plan does not match the prompt"
        first_error = next(data.find_plan_mismatches())
        warnings.warn(f"{summary}; mlx-cot check lists them. First: {first_error}", DataWarning, stacklevel=4)
    return filtered


def _merge_tag_values(data: Dataset, previous: SpeechStatistics | None) -> dict[str, list[str]] | None:
    if previous and previous.tags is None:
        return None  # a pretrained model does not list the tag values that it was trained on
    tags = data.get_tag_values()
    for name, values in ((previous and previous.tags) or {}).items():
        tags[name] = list(dict.fromkeys([*tags.get(name, []), *values]))
    return tags


def _detect_compound_splitting(data: Dataset, default: bool) -> bool:
    """Return whether splitting compounds gives the plan's word count in more sampled rows; `default` on a tie."""
    word_counts = data.get_metadata("words")
    indices = np.flatnonzero(word_counts)
    votes = 0
    for index in indices[:: len(indices) // _MAX_SAMPLED_PLANS + 1].tolist():
        prompt = data.decode(data[index]).prompt
        votes += len(list_plan_words(prompt, splits_compounds=True)) == int(word_counts[index])
        votes -= len(list_plan_words(prompt)) == int(word_counts[index])
    return votes > 0 if votes else default
