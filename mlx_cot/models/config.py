"""The records that describe a model besides its weights. Checkpoints store each as JSON."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """What determines a model's shapes and loss. A family subclasses it to add fields.

    Every field must be unchanged by a JSON round trip, so use lists, not tuples.

    Attributes:
        codebook_sizes: The number of classes of each RVQ level.
        tokens: The token ids that have an embedding row; None for the whole vocabulary.
        speakers: The speaker id of each row of the speaker embedding.
        plan: Whether the model has layers that condition frames on a prosody plan.
        prosody: Whether the model is conditioned on `prosody_vecs`.
    """

    codebook_sizes: list[int]
    tokens: list[int] | None = None
    speakers: list[int] = field(default_factory=list)
    plan: bool = False
    prosody: bool = False


@dataclass(frozen=True, kw_only=True)
class SpeechStatistics:
    """Statistics of the training data, from which generation takes its defaults and limits.

    Attributes:
        word_share: The fraction of frames that words cover, according to the plans' duration bins.
        default_speaker: The id of the speaker with the most rows.
        plan_dropout: The probability with which training dropped a row's plan injection.
        frames_per_token: The 1st and 99th percentiles of frames per text token.
        longest_text: The 99th percentile of text length, in tokens.
        splits_compounds: Whether plans have two entries for "re-enter".
        language: The language in which the text front end spells out numbers; "und" if unknown.
        tags: Each tag's values, most frequent first; None if unknown.
    """

    word_share: float = 1.0
    default_speaker: int | None = None
    plan_dropout: float = 0.3
    frames_per_token: tuple[float, float] | None = None
    longest_text: int | None = None
    splits_compounds: bool = False
    language: str = "und"
    tags: dict[str, list[str]] | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        fields = dict(stored)
        return cls(default_speaker=fields.pop("usual_speaker", None), **fields)

    def to_json(self) -> dict[str, Any]:
        return {"usual_speaker" if name == "default_speaker" else name: value for name, value in asdict(self).items()}


@dataclass(frozen=True, kw_only=True)
class FineTuningConfig:
    """Which of a base model's weights are trained, and the precision of the frozen ones."""

    lora_rank: int = 0
    freeze: tuple[str, ...] = ()
    quantize: int | None = None
    dtype: Literal["float32", "bfloat16"] = "float32"

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> FineTuningConfig:
        return replace(cls(**fields), freeze=tuple(fields["freeze"]))

    @property
    def has_frozen_weights(self) -> bool:
        return bool(self.lora_rank or self.freeze)
