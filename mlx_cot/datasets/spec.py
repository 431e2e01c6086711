"""`Spec`: the description of a dataset's batches from which a model is built."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

import mlx.core as mx

from mlx_cot.codecs import Codec, resolve_codec
from mlx_cot.corpus.sources import Source
from mlx_cot.datasets.batch import SPEAKER_IDS, Key, make_common_keys
from mlx_cot.layouts.base import Layout
from mlx_cot.layouts.options import COT_MODES
from mlx_cot.layouts.plans import ScheduleMode
from mlx_cot.layouts.registry import find_layout

if TYPE_CHECKING:
    from mlx_cot.datasets.dataset import Dataset


class PlanSettings(NamedTuple):
    """The options that determine `plan_schedule`."""

    schedule_mode: ScheduleMode
    lookahead: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """The layout, batch keys, vocabulary, codec, speakers and options of a dataset (`data.spec`).

    Specs can be compared, merged and saved, and `open` reads more data with the same settings.

    >>> from mlx_cot import SAMPLE, FrameDataset
    >>> spec = FrameDataset(SAMPLE, tokenizer="bytes").spec
    >>> spec.differences(spec.open(SAMPLE, plan_lookahead=0).spec)
    ['plan_lookahead: 1 and 0']
    """

    layout: Layout
    keys: Mapping[str, Key]  # exactly those that batches have
    vocab: Any
    codec: Codec | None
    codec_name: str | None  # also set if the rows name an unregistered codec
    codebook_sizes: tuple[int, ...]  # the classes that each level's head needs
    speakers: dict[int, str | None]  # id -> name
    options: dict[str, Any]  # resolved, as JSON

    @classmethod
    def of(
        cls,
        layout: str | Layout,
        vocab: Any,
        *,
        codec: Codec | str | None,
        codebook_sizes: Iterable[int],
        speakers: Mapping[int, str | None],
        options: Mapping[str, Any],
        extra_keys: Iterable[str] | Mapping[str, Key] = (),
    ) -> Spec:
        """Create a spec without a corpus.

        Args:
            layout: A layout or its registered name.
            vocab: A `Vocab`, or the layout's `vocab_type`.
            codec: A codec, its name, or None.
            codebook_sizes: The number of classes of each level.
            speakers: Speaker names (or None) by id.
            options: The layout's options; omitted ones get their defaults. They determine the batch keys.
            extra_keys: Names of keys that depend on the rows, such as "prosody_vecs", or a mapping of names to `Key`s.
        """
        resolved_layout = find_layout(layout) if isinstance(layout, str) else layout
        resolved_layout = resolved_layout.select_variant(options)
        sizes = tuple(map(int, codebook_sizes))
        keywords = {**resolved_layout.implied_options, **resolved_layout.get_vocab_options(vocab), **options}
        settings = resolved_layout.options.from_keywords(keywords).with_levels(len(sizes)).to_json()
        resolved_codec = None if codec is None else resolve_codec(codec)
        pad_id = settings.get("pad_token_id")
        spec = cls(
            layout=resolved_layout,
            keys=make_common_keys(vocab.pad_id if pad_id is None else pad_id),
            vocab=vocab,
            codec=resolved_codec,
            codec_name=resolved_codec.name.lower() if resolved_codec else None,
            codebook_sizes=sizes,
            speakers=dict(sorted(speakers.items())),
            options=settings,
        )
        if not isinstance(extra_keys, Mapping):
            extra_keys = _resolve_optional_keys(resolved_layout, extra_keys)
        keys = {**spec.keys, **resolved_layout.keys(spec), **extra_keys}
        if speakers:
            keys["speaker_ids"] = SPEAKER_IDS
        return dataclasses.replace(spec, keys=keys)

    @property
    def levels(self) -> int:
        return len(self.codebook_sizes)

    @property
    def delayed(self) -> bool:
        return self.layout.delayed

    @property
    def pad_id(self) -> int:
        return self.keys["input_ids"].padding

    @property
    def frame_rate(self) -> float | None:
        """Codec frames per second, if known."""
        return self.codec.frame_rate if self.codec else self.options.get("plan_frame_rate")

    @property
    def plan(self) -> PlanSettings | None:
        """The plan schedule's settings, or None if batches have no plans."""
        if "plan_schedule" not in self.keys:
            return None
        return PlanSettings(self.options["plan_schedule_mode"], self.options["plan_lookahead"])

    def differences(self, other: Spec) -> list[str]:
        """List the incompatibilities with `other`; empty if one model can train on both.

        Loss weights, `cot_mode`, length limits and speakers may differ.
        """
        if self.layout != other.layout:
            return [f"layout: {self.layout.title} and {other.layout.title}"]
        differences = []
        if self.vocab.fingerprint != other.vocab.fingerprint:
            differences.append(f"vocabulary: {self.vocab!r} and {other.vocab!r}")
        if self.codec != other.codec or len({self.codec_name, other.codec_name} - {None}) > 1:
            differences.append(f"codec: {self._format_codec()} and {other._format_codec()}")
        if not self.layout.are_levels_compatible(self.levels, other.levels):
            hint = f"open both with levels={min(self.levels, other.levels)}"
            differences.append(f"levels: {self.levels} and {other.levels} ({hint})")
        settings, other_settings = self._get_shared_settings(), other._get_shared_settings()
        for name, value in settings.items():
            if name in other_settings and value != other_settings[name]:
                differences.append(f"{name}: {value!r} and {other_settings[name]!r}")
        return differences

    def merge(self, other: Spec) -> Spec:
        """Return the spec of a mixture with `other`. It is commutative, and raises ValueError on `differences`."""
        if differences := self.differences(other):
            raise ValueError(f"cannot mix datasets that differ in {'; '.join(differences)}")
        sizes = tuple(map(max, zip_longest(self.codebook_sizes, other.codebook_sizes, fillvalue=0)))
        options = dict(max(self, other, key=Spec._get_merge_priority).options)
        for name in ("max_seq_len", "levels"):
            if name in options:
                options[name] = max(self.options[name], other.options[name])
        return dataclasses.replace(
            self,
            keys=_merge_keys(self.keys, other.keys),
            codec_name=self.codec_name or other.codec_name,
            codebook_sizes=sizes,
            speakers=_merge_speakers(self.speakers, other.speakers),
            options=options,
        )

    def open(self, source: Source, **overrides: Any) -> Dataset:
        """Open `source` with this spec's layout, vocabulary, codec and options.

        `overrides` take precedence, and only they count as explicit (see `DatasetOptions.is_explicit`).
        """
        inherited = {**self.options, "tokenizer": self.vocab, "codec": self.codec}
        return self.layout.open(source, inherited=inherited, **overrides)

    def to_json(self) -> dict[str, Any]:
        """Serialize all fields but the vocabulary, which `save_vocab` writes."""
        return {
            "layout": self.layout.name,
            "keys": {name: key.to_json() for name, key in self.keys.items()},
            "codec": self.codec.to_json() if self.codec else None,
            "codec_name": self.codec_name,
            "codebook_sizes": list(self.codebook_sizes),
            "speakers": [[id, name] for id, name in self.speakers.items()],
            "options": dict(self.options),
        }

    @classmethod
    def from_json(cls, fields: Mapping[str, Any], vocab: Any) -> Spec:
        """Rebuild a spec from the `fields` of `to_json` and the `vocab` of `load_vocab`."""
        layout = find_layout(fields["layout"])
        return cls(
            layout=layout,
            keys={name: Key.from_json(*key) for name, key in fields["keys"].items()},
            vocab=vocab,
            codec=Codec.from_json(fields["codec"]) if fields["codec"] else None,
            codec_name=fields["codec_name"],
            codebook_sizes=tuple(fields["codebook_sizes"]),
            speakers=dict(fields["speakers"]),
            options=layout.options.from_keywords(fields["options"]).to_json(),  # an option added since has its default
        )

    def save_vocab(self, folder: str | os.PathLike[str]) -> None:
        """Write the vocabulary to the directory `folder`."""
        self.vocab.save(folder)

    @staticmethod
    def load_vocab(fields: Mapping[str, Any], folder: str | os.PathLike[str]) -> Any:
        """Read the vocabulary of the serialized spec `fields` from the directory `folder`."""
        return find_layout(fields["layout"]).vocab_type.load(folder)

    def _get_shared_settings(self) -> dict[str, Any]:
        settings = dict(self.layout.get_shared_settings(self), pad_token_id=self.pad_id)
        if plan := self.plan:
            settings |= {"plan_schedule_mode": plan.schedule_mode, "plan_lookahead": plan.lookahead}
        return settings

    def _format_codec(self) -> str:
        if self.codec:
            return f"{self.codec.name!r} ({self.codec.levels} levels at {self.codec.frame_rate:g} Hz)"
        return repr(self.codec_name) if self.codec_name else "none (give codec=)"

    def _get_merge_priority(self) -> tuple[int, str]:
        """Order specs by `cot_mode`, then by their other options, so that `merge` is commutative."""
        mode = self.options.get("cot_mode")
        has_reasoning = mode in COT_MODES and self.options.get("stage") != 1
        other_options = {name: value for name, value in self.options.items() if name not in ("max_seq_len", "levels")}
        return COT_MODES.index(mode) if has_reasoning else 0, json.dumps(other_options, sort_keys=True)


def _resolve_optional_keys(layout: Layout, names: Iterable[str]) -> dict[str, Key]:
    optional_keys = {"speaker_ids": SPEAKER_IDS, **layout.optional_keys}
    keys = {}
    for name in names:
        if name not in optional_keys:
            raise ValueError(
                f"the {layout.name} layout has no optional key {name!r}: it has {', '.join(optional_keys)}"
            )
        keys[name] = optional_keys[name]
    return keys


def _merge_keys(left: Mapping[str, Key], right: Mapping[str, Key]) -> dict[str, Key]:
    merged = {**left, **right}
    for name in left.keys() & right.keys():
        if left[name].dtype != right[name].dtype:
            either_float = any(mx.issubdtype(keys[name].dtype, mx.floating) for keys in (left, right))
            merged[name] = dataclasses.replace(left[name], dtype=mx.float32 if either_float else mx.int32)
    return merged


def _merge_speakers(left: Mapping[int, str | None], right: Mapping[int, str | None]) -> dict[int, str | None]:
    merged = {}
    for id in sorted({*left, *right}):
        left_name, right_name = left.get(id), right.get(id)
        if left_name and right_name and left_name != right_name:
            raise ValueError(
                f"speaker {id} is {left_name!r} and also {right_name!r}: renumber one dataset with with_speakers"
            )
        merged[id] = left_name or right_name
    return merged
