"""Grouping of rows by shared recordings, so that no audio leaks between training and validation sets."""

import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from mlx_cot.datasets.batch import SourceRows
from mlx_cot.runtime.hashing import hash_to_uniform

# A recording that is the reference voice of more rows than both limits is never held out.
MAX_DEPENDENT_ROW_COUNT, MAX_DEPENDENT_ROW_FRACTION = 2, 0.05


class RecordingHashes(NamedTuple):
    """One entry per recording of each row. A dialogue row has one per turn."""

    row_indices: np.ndarray  # the index of each entry's row among the requested rows
    hashes: np.ndarray  # entries x 2: of level 0, and of levels 0 and 1, or 0 if only one is stored


def get_recording_hashes(source_groups: Iterable[SourceRows], references: bool = False) -> RecordingHashes:
    """Return the hashes of the rows' iterate_transcripts or turns; with `references`, of their reference voices."""
    row_indices, hashes = [np.empty(0, np.intp)], [np.empty((0, 2), np.uint64)]
    for source, indices, rows in source_groups:
        stored = (
            source.get_reference_hashes(rows) if references else source.corpus.rows.get_ragged("recordings").take(rows)
        )
        row_indices.append(indices.repeat(stored.sizes // 2))
        hashes.append(stored.values.reshape(-1, 2))
    return RecordingHashes(np.concatenate(row_indices), np.concatenate(hashes))


def compute_group_keys(
    recordings: RecordingHashes, get_column: Callable[[str], np.ndarray], by_speaker: bool
) -> np.ndarray:
    """Return, per row, the split key of the first row in its group.

    Rows are grouped by shared recordings and, with `by_speaker`, by speaker. `get_column` returns a metadata column.
    """
    row_indices, links, keys = recordings.row_indices, compute_recording_ids(recordings.hashes), get_column("key")
    if by_speaker:
        row_indices = np.concatenate([row_indices, np.arange(len(keys))])
        links = np.concatenate([links, get_column("speaker").astype(np.uint64)])
        # An id that renumbering gave would change as the corpus grows, and a name does not.
        stable_ids = get_column("stable_speaker")
        keys = np.where(stable_ids >= 0, stable_ids.astype(np.uint64), get_column("speaker_name_key"))
    return keys[find_component_roots(len(keys), row_indices, links)]


def compute_validation_mask(keys: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return a mask that selects each key with probability `fraction`, by a hash with `seed`."""
    return hash_to_uniform(keys, "split", operator.index(seed)) < fraction


def compute_recording_ids(hashes: np.ndarray) -> np.ndarray:
    """Return ids that are equal for equal audio.

    Levels 0 and 1 are compared, or level 0 alone if a recording with the same level 0 has no level 1.
    """
    first_level, two_levels = hashes[:, 0], hashes[:, 1]
    is_single_level = np.isin(first_level, first_level[two_levels == 0])
    return np.where(is_single_level, first_level, two_levels)


def find_overlap(recordings: RecordingHashes, other: RecordingHashes) -> np.ndarray:
    """Return the row indices of the entries of `recordings` that `other` also has."""
    recording_ids = compute_recording_ids(np.concatenate([recordings.hashes, other.hashes]))
    count = len(recordings.row_indices)
    ids, other_ids = recording_ids[:count], recording_ids[count:]
    is_shared = np.isin(ids, other_ids)
    return recordings.row_indices[is_shared]


def find_common_references(references: RecordingHashes, row_count: int) -> RecordingHashes:
    """Return the reference voices that too many of `row_count` rows use to be held out."""
    _, inverse, counts = np.unique(compute_recording_ids(references.hashes), return_inverse=True, return_counts=True)
    is_common = counts[inverse] > max(MAX_DEPENDENT_ROW_COUNT, MAX_DEPENDENT_ROW_FRACTION * row_count)
    return RecordingHashes(references.row_indices[is_common], references.hashes[is_common])


def find_component_roots(row_count: int, row_indices: np.ndarray, links: np.ndarray) -> np.ndarray:
    """Return the lowest row of each row's connected component.

    Row `row_indices[i]` has the link `links[i]`, and rows with a common link are connected.

    >>> find_component_roots(4, row_indices=np.array([0, 1, 2, 2, 3]), links=np.array([7, 8, 9, 8, 9])).tolist()
    [0, 1, 1, 1]
    """
    distinct, link_indices = np.unique(links, return_inverse=True)
    roots = np.arange(row_count)
    while len(distinct) < len(links):
        link_roots = np.full(len(distinct), row_count)
        np.minimum.at(link_roots, link_indices, roots[row_indices])
        merged_roots = roots.copy()
        np.minimum.at(merged_roots, roots[row_indices], link_roots[link_indices])
        while not np.array_equal(merged_roots[merged_roots], merged_roots):
            merged_roots = merged_roots[merged_roots]
        if np.array_equal(merged_roots, roots):
            break
        roots = merged_roots
    return roots
