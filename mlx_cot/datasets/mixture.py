"""Weighted mixtures of datasets, with exact per-epoch proportions and one speaker numbering."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cached_property, reduce
from itertools import pairwise
from numbers import Integral
from typing import Any, Literal, NamedTuple, Self

import mlx.core as mx
import numpy as np

from mlx_cot.corpus.schema import MAX_SPEAKER
from mlx_cot.corpus.speakers import SpeakerClaim, assign_speaker_ids, remap_ids
from mlx_cot.datasets.batch import Batch, CollateRequest, HostBatch, SourceRows, compute_map_salt, run_maps
from mlx_cot.datasets.dataset import ROW_METADATA, Dataset
from mlx_cot.datasets.sampling import quantize_weights, sample_passes
from mlx_cot.datasets.spec import Spec
from mlx_cot.runtime.hashing import compute_digest

type SpeakerMode = Literal["shared", "offset"] | None
type MixtureWeights = Sequence[float] | Mapping[int, Sequence[float]] | None

# The options in which sources may differ, and which a saved mixture still reproduces.
_SAVED_OPTIONS = ("plan_field", "default_speaker_id", "min_plan_coverage")


def mix(
    datasets: Sequence[Dataset],
    weights: MixtureWeights = None,
    *,
    speakers: SpeakerMode = None,
    epoch_size: int | None = None,
) -> Mixture:
    """Mix datasets into one.

    Each source continues from its position in the previous epoch, and starts a new pass when it is exhausted.

    Args:
        datasets: Datasets with compatible specs; see `Spec.differences`.
        weights: Each source's relative number of rows in an epoch. Default: the sources' sizes. A mapping such as
            `{0: [9, 1], 5: [1, 1]}` gives the weights from each epoch on.
        speakers: Required if unnamed speaker ids collide between sources: "shared" if they are the same speakers,
            or "offset" to renumber them apart. Named speakers are always matched by name.
        epoch_size: The number of rows in an epoch. Default: as many as all sources have together.
    """
    return Mixture(datasets, weights, speakers, epoch_size)


class Mixture(Dataset):
    """The result of `mix`. Its indices cover the first source, then the second, and so on.

    `weights` fix each source's share of an epoch, and sampling weights then act within a source. Without `weights`,
    sampling weights act across all rows.
    """

    def __init__(
        self, datasets: Sequence[Dataset], weights: MixtureWeights, speakers: SpeakerMode, epoch_size: int | None = None
    ) -> None:
        _validate_sources(datasets)
        if epoch_size is not None and (not isinstance(epoch_size, Integral) or not 0 < epoch_size < 2**31):
            raise ValueError(f"epoch_size must be a positive number of rows, got {epoch_size!r}")
        self.sources, self.epoch_size = list(datasets), epoch_size and int(epoch_size)
        self.by_size = weights is None
        self._resamples_rows = True
        self.weight_schedule = _resolve_schedule(
            list(map(len, datasets)) if weights is None else weights, len(datasets)
        )
        self.weights = self.weight_schedule[0]
        spec = reduce(Spec.merge, (data._base_spec for data in self.sources))
        numbering = merge_speaker_ids(self.sources, speakers)
        self.speaker_mode, self.speaker_offsets = speakers, numbering.offsets
        self._starts = np.cumsum([0, *map(len, self.sources)])
        super().__init__(
            spec=spec,
            options=spec.layout.options.from_keywords({**spec.options, "tokenizer": spec.vocab, "codec": spec.codec}),
            metadata=_ConcatenatedMetadata(self.sources, numbering),
            rows=np.arange(self._starts[-1], dtype=np.int32),
            names=numbering.names,
            dropped=sum((Counter(data._drop_counts) for data in self.sources), Counter()),
            problems=[problem for data in self.sources for problem in data.problems],
        )
        self._row_weights = self._concatenate_weights([data._row_weights for data in self.sources])
        self._sampling_weights = self._concatenate_weights(
            [None if (array := data._sampling_weights) is None else array / (array.mean() or 1) for data in datasets]
        )

    def _concatenate_weights(self, arrays: list[np.ndarray | None]) -> np.ndarray | None:
        """Join the sources' per-row weights, with 1 for a source that has none."""
        if all(array is None for array in arrays):
            return None
        pairs = zip(self.sources, arrays, strict=True)
        return np.concatenate([np.ones(len(data)) if array is None else array for data, array in pairs])

    def describe(self) -> dict[str, Any]:
        description = super().describe()
        later_weights = [[epoch, normalize_weights(weights)] for epoch, weights in self.weight_schedule.items()][1:]
        sparse_settings = {**self._weight_hashes, "weight_schedule": later_weights, "epoch_size": self.epoch_size}
        return {
            **{name: description[name] for name in ("layout", "rows", "contents", "speakers", "vocabulary", "codec")},
            "weights": None if self.by_size else normalize_weights(self.weights),
            "speaker_offsets": self.speaker_offsets,
            "sources": [data.describe() for data in self.sources],
            **{name: value for name, value in sparse_settings.items() if value},
        }

    def list_unsaved_settings(self) -> list[str]:
        settings = super().list_unsaved_settings()
        if self._resamples_rows and (self.epoch_size or not self.by_size):
            settings.append("the mixture's weights")
        return settings + [
            f"the sources' different values of {name}"
            for name, value in self._base_spec.options.items()
            if name not in _SAVED_OPTIONS and any(data._base_spec.options[name] != value for data in self.sources)
        ]

    @property
    def has_maps(self) -> bool:
        return super().has_maps or any(data.has_maps for data in self.sources)

    def apply_maps(self, batch: Batch, seed: int, epoch: int) -> Batch:
        """Apply each source's maps to the whole batch, which keeps its shape, and keep that source's rows."""
        salt = compute_map_salt(batch, seed, epoch)
        first_maps, source_salt = self.sources[0]._maps, compute_digest(salt, "sources")
        source_of_row = mx.array(self._find_sources(self._stored_rows[np.asarray(batch["row_ids"])]))
        mixed = run_maps(first_maps, batch, source_salt)
        for index, data in enumerate(self.sources):
            if data._maps != first_maps:
                mixed = _select_rows(source_of_row == index, run_maps(data._maps, batch, source_salt), mixed)
        return run_maps(self._maps, mixed, salt)

    def disable_augmentation(self) -> Self:
        result = super().disable_augmentation()
        result.sources = [source.disable_augmentation() for source in self.sources]
        result._resamples_rows = False
        return result

    def sample_epoch_rows(self, seed: int, epoch: int, shuffle: bool) -> np.ndarray | None:
        if not self._resamples_rows:
            return None
        epoch_size = self.epoch_size or len(self)
        if self.by_size and self._sampling_weights is not None:
            groups = [np.arange(len(self), dtype=np.int32)]
            starts, stops = [epoch_size * epoch], [epoch_size * (epoch + 1)]
        else:
            groups = self._indices_by_source
            starts, stops = (self._count_drawn_rows(epoch_size, epochs) for epochs in (epoch, epoch + 1))
        sampled, interleave_keys = [], []
        for source, (indices, start, stop) in enumerate(zip(groups, starts, stops, strict=True)):
            if stop > start:
                weights = None if self._sampling_weights is None else quantize_weights(self._sampling_weights[indices])
                sampled.append(indices[sample_passes(len(indices), start, stop, weights, shuffle, "mix", seed, source)])
                interleave_keys.append((np.arange(stop - start) + 0.5) / (stop - start))
        rows = np.concatenate(sampled)
        return rows if shuffle else rows[np.argsort(np.concatenate(interleave_keys), kind="stable")]

    def _count_drawn_rows(self, epoch_size: int, epoch_count: int) -> list[int]:
        """Return the number of rows that the first `epoch_count` epochs draw from each source."""
        has_rows = [
            len(indices) > 0 and (self._sampling_weights is None or self._sampling_weights[indices].any())
            for indices in self._indices_by_source
        ]
        counts = np.zeros(len(self.sources), np.int64)
        for start, stop in pairwise([*self.weight_schedule, math.inf]):
            weights = self.weight_schedule[int(start)]
            fractions = [
                _to_fraction(weight if is_used else 0) for weight, is_used in zip(weights, has_rows, strict=True)
            ]
            if not any(fractions):
                raise ValueError("every row of this mixture belongs to a source of weight 0: change weights")
            counts += _apportion_rows(epoch_size * int(max(0, min(stop, epoch_count) - start)), fractions)
        return counts.tolist()

    @cached_property
    def _indices_by_source(self) -> list[np.ndarray]:
        """The mixture's indices that belong to each source."""
        source = self._find_sources(self._stored_rows[:-1])
        return [np.flatnonzero(source == index).astype(np.int32) for index in range(len(self.sources))]

    def _find_sources(self, rows: np.ndarray) -> np.ndarray:
        """Return the source index of each stored row; 0 for filler rows."""
        return np.searchsorted(self._starts[1:], rows, side="right")

    def _group_by_source(self, rows: np.ndarray) -> Iterator[SourceRows]:
        for data, (start, stop) in zip(self.sources, pairwise(self._starts.tolist()), strict=True):
            (indices,) = ((rows >= start) & (rows < stop)).nonzero()
            if len(indices):
                yield SourceRows(data, indices, data._stored_rows[rows[indices] - start])

    def _build_batches(
        self, source_groups: list[SourceRows], request: CollateRequest, spec: Spec
    ) -> Iterator[HostBatch]:
        return self.sources[0]._build_batches(source_groups, request, spec)


class _ConcatenatedMetadata(dict[str, np.ndarray]):
    """The sources' metadata columns, each concatenated on first access."""

    def __init__(self, sources: list[Dataset], speakers: MixedSpeakers) -> None:
        super().__init__()
        self._sources, self._speakers = sources, speakers

    def __missing__(self, name: str) -> np.ndarray:
        columns = [self._get_source_column(index, name) for index in range(len(self._sources))]
        self[name] = np.concatenate(columns, dtype=ROW_METADATA[name].dtype)
        return self[name]

    def _get_source_column(self, index: int, name: str) -> np.ndarray:
        data = self._sources[index]
        if name not in ("speaker", "stable_speaker"):
            return data.get_metadata(name)
        ids = data.get_metadata("speaker")
        offset_ids = np.where(ids < 0, ids, ids + self._speakers.offsets[index])
        mixed_ids = remap_ids(offset_ids, self._speakers.id_mappings[index])
        return mixed_ids if name == "speaker" else np.where(mixed_ids == offset_ids, data.get_metadata(name), -1)


def _validate_sources(datasets: Sequence[Dataset]) -> None:
    if isinstance(datasets, Dataset) or not datasets or not all(isinstance(data, Dataset) for data in datasets):
        raise TypeError("mix takes a list of one or more datasets")
    for index, data in enumerate(datasets):
        data.validate_no_overrides()
        if isinstance(data, Mixture):
            raise ValueError("a mixture cannot be a source: mix all the datasets in one call")
        if not len(data):
            raise ValueError(f"source {index} has no rows: remove it from the mixture")
        expected, actual = _get_extra_shapes(datasets[0]), _get_extra_shapes(data)
        if actual != expected:
            raise ValueError(
                f"cannot mix datasets that differ in extra_columns, or their sizes: {expected} and {actual}"
            )


def _get_extra_shapes(data: Dataset) -> dict[str, tuple[int, ...]]:
    return {name: data._base_spec.keys[name].shape for name in data.options.extra_columns}


def _select_rows(mask: mx.array, selected: Batch, fallback: Batch) -> Batch:
    """Take rows from `selected` where `mask` is true, and otherwise from `fallback`."""
    batch = {}
    for key in selected | fallback:
        is_compatible = key in selected and key in fallback and selected[key].shape == fallback[key].shape
        if not is_compatible or selected[key].shape[:1] != mask.shape:
            hint = "return it from every source's map, in one shape with the batch axis first, or map the mixture"
            raise ValueError(f"the sources' maps disagree on the key {key!r}: {hint}")
        row_mask = mask.reshape(-1, *[1] * (selected[key].ndim - 1))
        batch[key] = mx.where(row_mask, selected[key], fallback[key])
    return batch


def normalize_weights(weights: Sequence[float]) -> list[float]:
    """Scale `weights` to sum to 1, in exact rational arithmetic."""
    total = sum(map(_to_fraction, weights))
    return [float(_to_fraction(weight) / total) for weight in weights]


def _to_fraction(weight: float) -> Fraction:
    return Fraction(str(weight))  # through str, so that 0.1 is exactly 1/10


def _apportion_rows(total: int, weights: Sequence[Fraction]) -> list[int]:
    """Return integer counts, proportional to `weights`, that sum to `total` and are monotonic in it."""
    counts, remaining_weight = [], sum(weights)
    for weight in weights:
        counts.append(math.floor(total * weight / remaining_weight + Fraction(1, 2)) if weight else 0)
        total, remaining_weight = total - counts[-1], remaining_weight - weight
    return counts


def _resolve_schedule(
    weights: Sequence[float] | Mapping[int, Sequence[float]], source_count: int
) -> dict[int, list[float]]:
    """Validate the `weights` argument of `mix`, and return the weights by their first epoch, in order."""
    by_epoch = weights if isinstance(weights, Mapping) else {0: weights}
    if 0 not in by_epoch or not all(isinstance(epoch, Integral) and epoch >= 0 for epoch in by_epoch):
        raise ValueError(f"the keys of weights must be epochs, starting at 0, got {list(by_epoch)}")
    schedule = {int(epoch): list(by_epoch[epoch]) for epoch in sorted(by_epoch)}
    for values in schedule.values():
        if len(values) != source_count or not all(0 <= value < math.inf for value in values) or not any(values):
            raise ValueError(f"weights must be {source_count} numbers, none negative and not all 0, got {values}")
    return {epoch: list(map(float, values)) for epoch, values in schedule.items()}


class MixedSpeakers(NamedTuple):
    """The speaker numbering of a mixture. Each source's ids get its offset, then its id mapping."""

    offsets: list[int]
    id_mappings: list[dict[int, int]]
    names: dict[int, str]


def merge_speaker_ids(sources: Sequence[Dataset], mode: SpeakerMode) -> MixedSpeakers:
    """Number the speakers of `sources` according to `mode`, the `speakers` argument of `mix`.

    The numbering depends on whole corpora, so mixtures of training splits and of validation splits agree.
    """
    if mode not in (None, "shared", "offset"):
        raise ValueError(f"speakers must be 'shared' or 'offset', got {mode!r}")
    offsets = _compute_speaker_offsets(sources) if mode == "offset" else [0] * len(sources)
    if mode is None:
        _validate_no_collisions(sources)
    id_mappings: list[dict[int, int]] = [{} for _ in sources]
    if not any(data.corpus_speaker_names for data in sources):
        return MixedSpeakers(offsets, id_mappings, {})

    unnamed = [
        [id + offset for id in _find_unnamed_speakers(data)] for data, offset in zip(sources, offsets, strict=True)
    ]
    reserved_ids = set().union(*unnamed) if mode is None else set()
    source_indices, old_ids, claims = [], [], []
    for source, (data, offset) in enumerate(zip(sources, offsets, strict=True)):
        named = [(id + offset, name) for id, name in sorted(data.corpus_speaker_names.items())]
        for id, name in [*named, *((id, None) for id in unnamed[source])]:
            source_indices.append(source)
            old_ids.append(id)
            claims.append(SpeakerClaim(name, -1 if name and id in reserved_ids else id))
    names = {}
    for source, old_id, claim, new_id in zip(source_indices, old_ids, claims, assign_speaker_ids(claims), strict=True):
        id_mappings[source][old_id] = new_id
        if claim.name is not None:
            names[new_id] = claim.name
    return MixedSpeakers(offsets, id_mappings, names)


def _find_unnamed_speakers(data: Dataset) -> list[int]:
    return [id for id in data.speakers.tolist() if id not in data.corpus_speaker_names]


def _compute_speaker_offsets(sources: Sequence[Dataset]) -> list[int]:
    ends = np.cumsum([0, *(data.get_speaker_id_limit() for data in sources)]).tolist()
    if ends[-1] - 1 > MAX_SPEAKER:
        raise ValueError(f"offset speaker ids would exceed {MAX_SPEAKER}: renumber the speakers consecutively")
    return ends[:-1]


def _validate_no_collisions(sources: Sequence[Dataset]) -> None:
    """Raise ValueError if an id occurs in two sources and is unnamed in either."""
    ids, counts = np.unique(np.concatenate([data.speakers for data in sources]), return_counts=True)
    ambiguous_ids = sorted(
        set(ids[counts > 1].tolist()) & {id for data in sources for id in _find_unnamed_speakers(data)}
    )
    if ambiguous_ids:
        raise ValueError(
            f"speaker ids without names collide between sources ({len(ambiguous_ids):,}, such as {ambiguous_ids[0]}): "
            "pass speakers='shared' if they are the same speakers, or speakers='offset' to assign distinct ids"
        )
