"""Selection of the evaluation sentences, which are the same for every model."""

import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlx_cot.corpus.arrow import get_table_rows
from mlx_cot.corpus.prompts import has_rows
from mlx_cot.corpus.sources import get_source_paths
from mlx_cot.datasets.dataset import Dataset
from mlx_cot.errors import DataError, format_value, warn_at_caller
from mlx_cot.evaluation.candidates import Candidate
from mlx_cot.evaluation.options import EvaluateOptions
from mlx_cot.runtime.hashing import compute_digest
from mlx_cot.tokenization.documents import read_lines
from mlx_cot.tokenization.words import list_plan_words
from mlx_cot.training.data import HeldOutRows, read_held_out_rows
from mlx_cot.training.samples import RowPrompt, make_row_prompt

_MAX_EXTRA_RECORDINGS = 4
_DATA_HINT = "pass a corpus or a text file as DATA"


class EvaluationSet(NamedTuple):
    """The prompts and rows as one model reads them. `rows` is None for plain texts.

    Attributes:
        speakers: A key for each row's speaker: its id, or in a dialogue its reference voice.
        enrollment: Recordings of those speakers, as (key, codes): the rows, and others where a speaker has one row.
    """

    prompts: list[RowPrompt]
    rows: Dataset | None
    trained_row_count: int | None = None  # None without `rows`, or if the model has no training record
    speakers: Sequence[Hashable] = ()
    enrollment: Sequence[tuple[Hashable, np.ndarray]] = ()


class Selection(NamedTuple):
    """The sentences of an evaluation.

    Attributes:
        sets: One for each model.
        texts: Each sentence as written.
        sources: The files that they came from.
        available: The number of sentences before the option `limit`.
        wordless: The texts that were left out because they have no word, with their locations.
    """

    sets: list[EvaluationSet]
    texts: list[str]
    sources: list[str]
    available: int
    wordless: list[str]


def select_sentences(
    candidates: Sequence[Candidate], data: Any, texts: Sequence[str] | None, options: EvaluateOptions
) -> Selection:
    """Select the same sentences for all `candidates`."""
    if data is not None and texts is not None:
        raise ValueError("pass either data or texts, not both")
    paths = [Path(path) for path in get_source_paths(data) or ()]
    if paths and all(map(_is_text_file, paths)):
        texts = [text for path in paths for text in read_lines(path)]
    if texts is None:
        return _select_rows(candidates, data, options)
    if isinstance(texts, str):
        raise TypeError("texts must be a list of sentences, not a str")
    distinct = [text for text in dict.fromkeys(texts) if list_plan_words(text)]
    if not distinct:
        raise ValueError("texts contains no pronounceable word")
    selected_texts = set(sorted(distinct, key=compute_digest)[: options.limit or None])
    prompts = [RowPrompt(text, {}) for text in distinct if text in selected_texts]
    wordless = [format_value(text) for text in dict.fromkeys(texts) if not list_plan_words(text)]
    sets = [EvaluationSet(prompts, None) for _ in candidates]
    return Selection(sets, [prompt.text for prompt in prompts], list(map(str, paths)), len(distinct), wordless)


def _is_text_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return not has_rows(path, file.read(100).decode(errors="replace"))


def _select_rows(candidates: Sequence[Candidate], data: Any, options: EvaluateOptions) -> Selection:
    held_out = _find_held_out_rows(candidates) if data is None else None
    datasets = _open_datasets(candidates, held_out, data, options)
    indices = [_index_rows_by_key(dataset) for dataset in datasets]
    shared_keys = set(indices[0]).intersection(*indices[1:])
    if held_out:
        shared_keys &= set(held_out.keys)
        if shared_keys and (missing_count := len(held_out.keys) - len(shared_keys)):
            warn_at_caller(
                f"{missing_count:,} of the {len(held_out.keys):,} held-out rows have changed, or do not fit every model"
            )
        shared_keys = _exclude_trained_rows(shared_keys, candidates, datasets)
    if not shared_keys:
        reason = f"the held-out rows are no longer in {held_out.files[0]}" if held_out else "no row fits every model"
        raise DataError(f"{reason}: {_DATA_HINT}", kind="empty corpus")

    sample = sorted(shared_keys)[: options.limit or None]  # keys are hashes, so the lowest are a stable random sample
    sample.sort(key=indices[0].__getitem__)
    rows = [dataset.select([index[key] for key in sample]) for dataset, index in zip(datasets, indices, strict=True)]
    prompts = [
        [make_row_prompt(candidate.model, model_rows, index) for index in range(len(model_rows))]
        for candidate, model_rows in zip(candidates, rows, strict=True)
    ]
    scored_indices = [index for index, prompt in enumerate(prompts[0]) if list_plan_words(prompt.text)]
    if not scored_indices:
        raise DataError("no row's text contains a pronounceable word", kind="empty corpus")
    evaluation_sets = []
    for candidate, dataset, model_prompts, model_rows in zip(candidates, datasets, prompts, rows, strict=True):
        scored_rows, scored_prompts = model_rows.select(scored_indices), [model_prompts[i] for i in scored_indices]
        trained_row_count = _count_trained_rows(candidate, scored_rows)
        speakers, enrollment = _enroll_speakers(candidate, dataset, scored_rows, scored_prompts)
        evaluation_sets.append(EvaluationSet(scored_prompts, scored_rows, trained_row_count, speakers, enrollment))

    locations = [rows[0].source_of(index) for index in range(len(sample))]
    wordless = [
        f"{location['file']}, line {location['line']}: {format_value(prompt.text)}"
        for location, prompt in zip(locations, prompts[0], strict=True)
        if not list_plan_words(prompt.text)
    ]
    texts = [rows[0].get_written_prompt(index) or prompts[0][index].text for index in scored_indices]
    sources = list(dict.fromkeys(location["file"] for location in locations))
    return Selection(evaluation_sets, texts, sources, len(shared_keys), wordless)


def _enroll_speakers(
    candidate: Candidate, dataset: Dataset, rows: Dataset, prompts: Sequence[RowPrompt]
) -> tuple[list[Hashable], list[tuple[Hashable, np.ndarray]]]:
    """Return `speakers` and `enrollment` for `rows`, which are from `dataset`. Rows without a speaker share one."""
    speakers: list[Hashable] = []
    enrollment: list[tuple[Hashable, Any]] = []
    row_speakers, all_speakers = rows.get_metadata("speaker").tolist(), dataset.get_metadata("speaker")
    for speaker, prompt in zip(row_speakers, prompts, strict=True):
        voice = prompt.conditioning.get("voice")
        if voice is not None and len(voice):
            speakers.append(compute_digest(np.asarray(voice)))
            enrollment.append((speakers[-1], voice))
            continue
        speakers.append(speaker)
        enrollment.append((speaker, prompt.codes))
        if row_speakers.count(speaker) == 1:
            for index in np.flatnonzero(all_speakers == speaker)[:_MAX_EXTRA_RECORDINGS].tolist():
                enrollment.append((speaker, make_row_prompt(candidate.model, dataset, index).codes))
    return speakers, enrollment


def _open_datasets(
    candidates: Sequence[Candidate], held_out: HeldOutRows | None, data: Any, options: EvaluateOptions
) -> list[Dataset]:
    if isinstance(data, Dataset):
        for candidate in candidates:
            candidate.model.extend_config(data.spec, [])  # raises if the dataset is incompatible with the model
        return [data.with_speakers(candidate.model.spec.speakers) for candidate in candidates]
    # Truncated audio is not a valid reference for the full text.
    dataset_options = {"overlong": "drop", "cache_dir": options.cache_dir}
    if held_out:
        data, dataset_options["on_error"] = held_out.files, "skip"
    elif not isinstance(data, str | os.PathLike):
        data = list(get_table_rows(data))  # an iterator could be read by only one model
    return [candidate.model.dataset(data, **dataset_options) for candidate in candidates]


def _index_rows_by_key(data: Dataset) -> dict[int, int]:
    keys, first = np.unique(data.get_metadata("key"), return_index=True)
    return dict(zip(keys.tolist(), first.tolist(), strict=True))


def _find_held_out_rows(candidates: Sequence[Candidate]) -> HeldOutRows:
    """Return the rows that every run held out."""
    held_out_by_model = {
        candidate.name: held_out
        for candidate in candidates
        if candidate.checkpoint and (held_out := read_held_out_rows(candidate.checkpoint))
    }
    if not held_out_by_model:
        raise ValueError(f"{candidates[0].name} has no record of held-out rows: {_DATA_HINT}")
    for name, held_out in held_out_by_model.items():
        if not held_out.keys:
            raise ValueError(f"{name} held out no rows: {_DATA_HINT}")
    first, *others = held_out_by_model.values()
    keys = set(first.keys).intersection(*(held_out.keys for held_out in others))
    if not keys:
        raise ValueError(f"no row was held out by all of these runs: {_DATA_HINT}")
    if not first.files:
        raise ValueError(
            f"the rows that {next(iter(held_out_by_model))} held out were not read from a file: {_DATA_HINT}"
        )
    if missing_files := [file for file in first.files if not os.path.isfile(file)]:
        raise FileNotFoundError(f"{missing_files[0]}, which has the held-out rows, no longer exists: {_DATA_HINT}")
    return HeldOutRows(first.files, sorted(keys))


def _exclude_trained_rows(keys: set[int], candidates: Sequence[Candidate], datasets: Sequence[Dataset]) -> set[int]:
    """Return `keys` without the rows that any candidate was trained on: one run's held-out rows may be another's."""
    for candidate, dataset in zip(candidates, datasets, strict=True):
        is_trained = candidate.model.training_metadata.training_record.find_trained_rows(dataset)
        if trained_keys := keys.intersection(dataset.get_metadata("key")[is_trained].tolist()):
            if trained_keys == keys:
                raise DataError(f"{candidate.name} was trained on every held-out row: {_DATA_HINT}", kind="trained on")
            warn_at_caller(f"skipping {len(trained_keys):,} held-out rows that {candidate.name} was trained on")
            keys = keys - trained_keys
    return keys


def _count_trained_rows(candidate: Candidate, rows: Dataset) -> int | None:
    """Return how many of `rows` are in the training record, or None without one. Warn unless all are proven unseen."""
    record = candidate.model.training_metadata.training_record
    count = int(np.count_nonzero(record.find_trained_rows(rows)))
    if count:
        warn_at_caller(
            f"{candidate.name} was trained on {count:,} of these {len(rows):,} rows, so its scores are optimistic"
        )
    elif not record.is_complete:
        cause = "it or its base is a pretrained model or was saved by release 0.2 or earlier"
        warn_at_caller(
            f"{candidate.name} may have been trained on these rows: its training record is {record.coverage} ({cause})"
        )
    return None if record.coverage == "missing" else count
