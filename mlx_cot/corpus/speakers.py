"""Speaker ID assignment. The name identifies a speaker, and IDs that conflict with the names are renumbered."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from mlx_cot.corpus.speech_schema import NO_SPEAKER
from mlx_cot.corpus.store import Corpus
from mlx_cot.errors import DataError, format_value
from mlx_cot.runtime.hashing import compute_digest
from mlx_cot.storage.columns import ColumnWriter


class SpeakerClaim(NamedTuple):
    """A distinct (`speaker`, `speaker_id`) pair in a corpus."""

    name: str | None
    id: int


class Speakers(NamedTuple):
    """The speaker ID of each stored row, and the name of each ID."""

    ids: np.ndarray
    written: np.ndarray  # the ids before renumbering
    names: dict[int, str]


def assign_speaker_ids(claims: Sequence[SpeakerClaim], reserved: Iterable[int] = ()) -> list[int]:
    """Return the resolved ID of each of `claims`.

    The first name to claim an ID keeps it, and the others get IDs that are neither claimed nor in `reserved`. A
    claim without a name belongs to the name that claims its ID, if there is one.

    >>> claims = [("ada", 0), ("bo", 0), ("ada", 5), (None, 5), (None, 1)]
    >>> assign_speaker_ids([SpeakerClaim(*claim) for claim in claims])
    [0, 2, 0, 0, 1]
    """
    claimants: dict[int, list[str]] = defaultdict(list)
    id_by_name: dict[str, int] = {}
    assigned_ids = set()
    for name, speaker_id in dict.fromkeys(claims):
        if name is None or speaker_id == NO_SPEAKER:
            continue
        claimants[speaker_id].append(name)
        if name not in id_by_name and speaker_id not in assigned_ids:
            id_by_name[name] = speaker_id
            assigned_ids.add(speaker_id)
    used_ids = {*reserved, *(claim.id for claim in claims)}
    free_ids = (speaker_id for speaker_id in count() if speaker_id not in used_ids)
    for name, _ in claims:
        if name is not None and name not in id_by_name:
            id_by_name[name] = next(free_ids)

    def resolve_claim(claim: SpeakerClaim) -> int:
        names = claimants.get(claim.id, []) if claim.name is None else [claim.name]
        if len(names) > 1:
            reason = (
                f"is {claim.id} in rows with no `speaker` name, and both {format_value(names[0])} and "
                f"{format_value(names[1])} have that id: name the speaker of those rows, or give them another id"
            )
            raise DataError(reason, field="speaker_id", value=claim.id, kind="ambiguous speaker")
        return id_by_name[names[0]] if names else claim.id

    return [resolve_claim(claim) for claim in claims]


def map_to_known_speakers(
    names: Mapping[int, str], unnamed: Iterable[int], known: Mapping[int, str | None]
) -> dict[int, int]:
    """Map each ID in `names` to its speaker's ID in `known`, else to itself if unused, else to an unused ID.

    Args:
        names: Speaker names of the corpus, by ID.
        unnamed: IDs of rows without a name, which are never reassigned.
        known: An existing numbering, such as a model's.
    """
    known_id_by_name = {name: speaker_id for speaker_id, name in known.items() if name is not None}
    assigned_ids = {*known, *unnamed}
    free_ids = (speaker_id for speaker_id in count() if speaker_id not in assigned_ids and speaker_id not in names)
    id_map = {}
    for speaker_id, name in sorted(names.items()):
        if name in known_id_by_name:
            id_map[speaker_id] = known_id_by_name[name]
        else:
            id_map[speaker_id] = next(free_ids) if speaker_id in assigned_ids else speaker_id
    return id_map


def remap_ids(ids: np.ndarray, id_map: Mapping[int, int]) -> np.ndarray:
    """Return `ids` with each key of `id_map` replaced by its value."""
    changes = sorted((old, new) for old, new in id_map.items() if old != new)
    if not changes:
        return ids
    old, new = np.array(changes, np.int32).T
    indices = np.minimum(np.searchsorted(old, ids), len(old) - 1)
    return np.where(old[indices] == ids, new[indices], ids)


def resolve_speakers(corpus: Corpus, default: int | None) -> Speakers:
    """Resolve and cache the speakers of `corpus`. Rows with neither a name nor an ID get the ID `default`."""
    original_ids = corpus.rows["speaker"]
    if default is not None:
        original_ids = np.where(original_ids == NO_SPEAKER, np.int32(default), original_ids)
    if not len(corpus.rows["speaker_name"]):
        return Speakers(original_ids, original_ids, {})
    name = f"speakers-{compute_digest(corpus.fingerprint, default)}"
    entry = corpus.derived_entries.get_or_build(
        name, lambda writer: _write_speaker_ids(writer, corpus, original_ids, default)
    )
    return Speakers(entry["ids"], original_ids, dict(entry.meta["names"]))


def _write_speaker_ids(writer: ColumnWriter, corpus: Corpus, original_ids: np.ndarray, default: int | None) -> None:
    names = corpus.rows.get_ragged("speaker_name")
    ids = np.where(names.sizes > 0, corpus.rows["speaker"], original_ids)
    _, name_indices = np.unique(corpus.rows["speaker_name_key"], return_inverse=True)
    pairs = name_indices.astype(np.int64) * 2**32 + ids
    _, first_rows, pair_indices = np.unique(pairs, return_index=True, return_inverse=True)
    order = np.argsort(first_rows)
    rows = first_rows[order].tolist()
    claims = [SpeakerClaim(names.text(row) or None, int(ids[row])) for row in rows]
    try:
        resolved_ids = assign_speaker_ids(claims, reserved=() if default is None else (default,))
    except DataError as error:
        error.file, error.line = corpus.get_location(rows[claims.index(SpeakerClaim(None, error.value))])
        raise
    pair_ids = np.empty(len(claims), np.int32)
    pair_ids[order] = resolved_ids
    writer.append({"ids": pair_ids[pair_indices]})
    names_by_id = {
        speaker_id: claim.name for claim, speaker_id in zip(claims, resolved_ids, strict=True) if claim.name is not None
    }
    writer.meta = {"names": sorted(names_by_id.items())}
