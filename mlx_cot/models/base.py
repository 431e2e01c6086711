"""The model interface: everything that training, loading, generation and evaluation require of a model family.

A family subclasses `SpeechModel` and is registered in `registry.py`. It states what it can do in `ModelCapabilities`,
its sampling defaults in a `GenerationConfig`, and how it generates in a `DecodingStrategy`.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_cot.datasets.batch import Batch
from mlx_cot.datasets.dataset import Dataset
from mlx_cot.datasets.spec import Spec
from mlx_cot.layouts.options import PROSE_MODES
from mlx_cot.models.config import FineTuningConfig, ModelConfig, SpeechStatistics
from mlx_cot.models.metadata import ModelMetadata
from mlx_cot.models.weights import BaseWeights
from mlx_cot.nn.backbone import set_gradient_checkpointing
from mlx_cot.nn.cross_entropy import Loss
from mlx_cot.plan import PlanWord
from mlx_cot.tokenization.front_end import TextFrontEnd
from mlx_cot.tokenization.words import list_plan_words

TAG_MODES = ("tags", "tags+plan", "full")

type StopSource = Literal["model", "model_without_plan", "planned_length"]


class SpeechModel(nn.Module):
    """The base class of all model families. A checkpoint rebuilds one as `family(config, spec)`.

    A family must implement `accepts`, `create`, `hidden_size`, `losses` and `create_decoding_strategy`.

    Attributes:
        family: The family's name in checkpoints.
        config_type: The class of `config`.
        default_backbone: The default of the `backbone` option; None if the family has no such choice.
        has_upstream_format: Whether the family is read and exported in a third party's format (`PretrainedModel`).
        spec: The description of the model's batches.
        base: The stored weights that the model was initialized from.
        tuning: How training departs from `base`.
        head_dtype: The dtype of the output projections in the losses.
    """

    family: ClassVar[str] = "custom"
    config_type: ClassVar[type[ModelConfig]] = ModelConfig
    default_backbone: ClassVar[str | None] = None
    has_upstream_format: ClassVar[bool] = False

    def __init__(self, config: ModelConfig, spec: Spec) -> None:
        super().__init__()
        self.config = config
        self.spec = spec
        self.statistics = SpeechStatistics()
        self.training_metadata = ModelMetadata()
        self.base: BaseWeights | None = None
        self.tuning: FineTuningConfig | None = None
        self.head_dtype = mx.float32

    # Creation and loading

    @classmethod
    def accepts(cls, spec: Spec) -> bool:
        """Return whether `create` can make a model for batches of `spec`."""
        return False

    @classmethod
    def is_preferred_for(cls, data: Dataset) -> bool:
        """Return whether this family is the default for `data`, ahead of the others that accept its spec."""
        return False

    @classmethod
    def create(cls, data: Dataset, settings: ModelSettings) -> Self:
        """Return a new model for the training rows `data`, initialized from MLX's global random state."""
        raise NotImplementedError

    def load_language_model(self, directory: Path) -> None:
        """Load the language model in `directory` into the submodule `backbone`, if `create` accepts language models."""
        raise NotImplementedError

    @classmethod
    def matches_config(cls, config: Mapping[str, Any]) -> bool:
        """Return whether `config`, the content of a config.json, is in this family's upstream format."""
        return False

    @classmethod
    def read_upstream(cls, directory: Path) -> Self:
        """Read a model in the upstream format. Required if `has_upstream_format`."""
        raise NotImplementedError

    def write_upstream(self, directory: Path) -> None:
        """Write the model in the upstream format. Required if `has_upstream_format`."""
        raise NotImplementedError

    def cast_to_stored_dtypes(self) -> None:
        """Cast the weights to the dtypes that `write_upstream` writes, to lower an export's peak memory."""

    # Description

    @property
    def capabilities(self) -> ModelCapabilities:
        """By default, these follow from the options of the training data."""
        return ModelCapabilities(
            reasoning=self.cot_mode in PROSE_MODES,
            tags=self.cot_mode in TAG_MODES and self.statistics.tags != {},
            plan=self.spec.plan is not None,
            word_durations=self.spec.plan is not None,
            prosody_vector=self.config.prosody,
            guidance=bool(self.spec.options.get("cfg_dropout")),
            predicts_stop=self.spec.options.get("audio_continue_weight", 1) > 0,
        )

    @property
    def cot_mode(self) -> str:
        """The effective `cot_mode` of the training data, which determines the content of the think block."""
        options = self.spec.options
        return "none" if options.get("stage") == 1 else options.get("cot_mode", "none")

    @property
    def code_counts(self) -> list[int]:
        """The number of codec codes of each level, excluding special tokens."""
        return self.config.codebook_sizes

    @property
    def hidden_size(self) -> int:
        """The model's width. The default learning rate is inversely proportional to it."""
        raise NotImplementedError

    @property
    def stacks(self) -> dict[str, nn.Module]:
        """The submodules for LoRA, quantization and gradient checkpointing, by path. Each has a list `layers`."""
        return {}

    def dataset(self, source: Any, **overrides: Any) -> Dataset:
        """Open `source` with this model's tokenizer, codec, layout, options and speakers. `overrides` are options."""
        data = self.spec.open(source, **overrides)
        self.validate_index_ranges(data.spec)
        return data.with_speakers(self.spec.speakers)

    def validate_index_ranges(self, spec: Spec) -> None:
        """Raise if batches of `spec` could index past an embedding table. MLX does not check gather indices."""
        sizes = self.config.codebook_sizes
        if any(required > size for required, size in zip(spec.codebook_sizes, sizes, strict=False)):
            raise ValueError(
                f"the rows need codebook sizes {list(spec.codebook_sizes)}, but the model's codebooks have {sizes}: "
                "train with --codec from the start"
            )

    # Training

    def add_row_inputs(self, batch: Batch, data: Dataset) -> Batch:
        """Return `batch`, which came from `data`, with any per-row arrays that its layout does not provide."""
        return batch

    def prepare_batch(self, batch: Batch, key: mx.array | None = None) -> Batch:
        """Return `batch` with any data-dependent arrays that `losses` uses. Runs on the host, outside `mx.compile`.

        Args:
            batch: One micro-batch.
            key: The step's random key, or None in validation. All micro-batches and ranks of a step share it, so
                combine it with `row_ids` for results that are independent of how the step is split.
        """
        return batch

    def losses(self, batch: Mapping[str, mx.array], key: mx.array | None = None) -> dict[str, Loss]:
        """Return the loss terms, whose means sum to the loss. All randomness must come from `key`."""
        raise NotImplementedError

    @property
    def recipe(self) -> dict[str, Any]:
        """The family's defaults for `TrainOptions`, such as those that a pretrained model was trained with."""
        return {}

    @classmethod
    def get_default_steps(cls, steps_per_epoch: float, is_fine_tuning: bool) -> int | None:
        """Return the length of a run that sets none, or None for the trainer's fixed default."""
        return None

    def get_learning_rate_factor(self, total_steps: int) -> float:
        """Return the factor on the default learning rate for a run of `total_steps`."""
        return 1.0

    def set_plan_dropout(self, probability: float) -> None:
        """Set the `probability` with which training drops a row's plan conditioning."""

    def set_gradient_checkpointing(self, enabled: bool) -> None:
        """Recompute activations in the backward pass if `enabled`, instead of storing them."""
        for stack in self.stacks.values():
            set_gradient_checkpointing(stack, enabled)

    def estimate_activation_bytes(self, batch: Batch, gradient_checkpointing: bool) -> int:
        """Estimate the activation memory of a step on `batch`, as collated.

        The memory planner skips plans whose estimate does not fit, and measures the others. The default, 4 bytes per
        position and hidden unit, is a lower bound, so it leaves the decision to the measurement.
        """
        return 4 * batch["attention_mask"].size * self.hidden_size

    def count_layer_calls(self, batch: Batch, gradient_checkpointing: bool) -> int:
        """Count the layer calls of a forward pass on `batch`, which determine the size of its compiled graph."""
        return max(1, sum(len(stack.layers) for stack in self.stacks.values()))

    def extend_config(self, spec: Spec, tokens: Iterable[int]) -> ModelConfig:
        """Return `config` extended by `tokens` and by the speakers and plans of `spec`. Raises if incompatible."""
        config = self.config
        if differences := self.spec.differences(spec):
            raise ValueError(
                f"this model cannot read these rows: {'; '.join(differences)}. Open them with model.dataset"
            )
        self.validate_index_ranges(spec)
        return dataclasses.replace(
            config,
            tokens=None if config.tokens is None else append_new_ids(config.tokens, tokens),
            speakers=append_new_ids(config.speakers, spec.speakers),
            plan=config.plan or spec.plan is not None,
        )

    def add_corpus_ids(self, config: Any, data: Dataset) -> ModelConfig:
        """Return `config` extended by any ids of the training rows `data` that `extend_config` does not cover."""
        return config

    def warn_about_rows(self, data: Dataset) -> None:
        """Warn about any training rows of `data` that the model can use only in part."""

    def resize_to_config(self, config: Any) -> None:
        """Add the weights that `config`, from `extend_config`, needs, initialized to change the outputs least."""
        self.config = config

    # Generation

    @property
    def front_end(self) -> TextFrontEnd:
        """What converts a text for this model. A family that cannot read every character sets `is_known`."""
        return TextFrontEnd(
            language=self.statistics.language,
            normalizes=not self.has_upstream_format,
            splits_compounds=self.statistics.splits_compounds,
        )

    def validate_words(self, words: Sequence[str]) -> None:
        """Raise UnreadableTextError if the model cannot read one of `words`, whose characters are all known."""

    @property
    def generation_config(self) -> GenerationConfig:
        """The model's sampling defaults. The user's options override them."""
        return GenerationConfig()

    def create_decoding_strategy(self, compile: bool) -> DecodingStrategy:
        """Return the strategy that generates speech with this model. `compile` allows it to use `mx.compile`."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """The arguments of `SpeechModel.create`.

    Attributes:
        name: A key of `SIZES`, or a language model's directory or hub name.
        backbone: The `backbone` option.
        prosody: Whether to condition on `prosody_vecs`.
        phonemes: The `phonemes` option.
        language: The language of the training texts.
        codebook_sizes: The classes of each level, covering the training and validation rows.
        token_ids: The text tokens of the training and validation rows; None if `name` is a language model.
    """

    name: str
    backbone: str | None
    prosody: bool
    phonemes: str | None
    language: str
    codebook_sizes: list[int]
    token_ids: list[int] | None


@dataclass(frozen=True, kw_only=True)
class ModelCapabilities:
    """What a model can do. `Generator` rejects conditioning that the model does not support.

    Attributes:
        reasoning: Its think block has prose.
        tags: Its think block has emotion, pace and pitch tags.
        plan: It generates and follows a prosody plan.
        word_durations: It follows a duration for each word, so speed changes those and not the audio.
        prosody_vector: It requires a prosody vector.
        guidance: It was trained for classifier-free guidance.
        reference_voice: It accepts the codes of a reference recording.
        voice_cloning: Pretraining taught it to use a reference, even if its fine-tuning rows had none.
        dialogue: It accepts earlier turns, and its output rows are conversations.
        predicts_stop: It was trained on when to continue as well as when to stop.
    """

    reasoning: bool = False
    tags: bool = False
    plan: bool = False
    word_durations: bool = False
    prosody_vector: bool = False
    guidance: bool = False
    reference_voice: bool = False
    voice_cloning: bool = False
    dialogue: bool = False
    predicts_stop: bool = True


@dataclass(frozen=True, kw_only=True)
class GenerationConfig:
    """Sampling and stopping parameters. A tuple has one value per level, and its last value applies to later levels.

    Attributes:
        repetition_window: The number of recent codes of a level that `repetition_penalty` applies to.
        resample_window: A code that is among this many recent ones is resampled from the full distribution.
        guidance: The classifier-free guidance scale; 1 disables it.
        reasoning_top_k: Replaces `top_k` in the think block.
        reasoning_top_p: Replaces `top_p` in the think block.
        reasoning_budget: Maps the text's word count to the maximum number of prose and tag tokens.
        stop_threshold: Generation ends when the stop probability exceeds this.
        stop_source: What ends speech that has a plan: the model's stop probability, that of a second pass without
            plan injection, or the length that the plan predicts.
        length_window: Maps (text, pace, duration bins) to the enforced minimum, expected and maximum frame counts.
        max_frames: Replaces the maximum frame count.
        loop_threshold: Level 0 is looping if this fraction of its recent codes equal one `loop_distances` earlier.
        loop_counts_pairs: `loop_threshold` is a fraction of (frame, distance) pairs instead of frames.
        pause_codes: The codes of level 0 that are silence.
    """

    temperature: tuple[float, ...] = (0.7,)
    top_k: int = 64
    top_p: float = 0.8
    repetition_penalty: tuple[float, ...] = (1.1,)
    repetition_window: int = 16
    resample_window: int = 0
    guidance: float = 1.0

    reasoning_top_k: int | None = None
    reasoning_top_p: float | None = None
    reasoning_budget: Callable[[int], int] | None = None

    stop_threshold: float = 0.5
    stop_source: StopSource = "model"
    length_window: Callable[[str, str | None, list[int]], tuple[int, int, int]] | None = None
    max_frames: int | None = None

    loop_threshold: float = 0.75
    loop_distances: range = range(1, 9)
    loop_counts_pairs: bool = False
    pause_codes: tuple[int, ...] = ()

    @property
    def is_greedy(self) -> bool:
        return not any(self.temperature)


class DecodingStrategy(Protocol):
    """A family's decoding. `Generator` handles validation, text splitting, batching, retries and streaming."""

    def start_decoding(
        self, requests: Sequence[GenerationRequest], config: GenerationConfig, seeds: Sequence[np.random.SeedSequence]
    ) -> Decoding:
        """Start generating one batch. A request's result must depend only on it, `config` and its seed."""
        ...


class Decoding(Protocol):
    """A batch that is being generated."""

    @property
    def sequences(self) -> Sequence[GeneratedSequence]:
        """One for each request, in order."""
        ...

    def step(self) -> None:
        """Advance the unfinished sequences, by any number of frames. It is not called once all are finished."""
        ...


class GeneratedSequence(Protocol):
    """One request's output so far. `stopped` and `problem` are read only once it `is_finished`."""

    @property
    def reasoning_block(self) -> ReasoningBlock: ...

    @property
    def final_frames(self) -> np.ndarray:
        """The codes (frames, levels) that no later step will change; all of them once it `is_finished`."""
        ...

    @property
    def is_finished(self) -> bool: ...

    @property
    def stopped(self) -> bool:
        """False if the speech was truncated."""
        ...

    @property
    def problem(self) -> str | None:
        """Why the speech is probably wrong. `Generator` then retries with another seed."""
        ...


class ProsodyEdit(NamedTuple):
    """An offset to one word of a plan, in bins."""

    pitch: int = 0
    duration: int = 0
    energy: int = 0


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """One text and its conditioning, validated against the model's capabilities.

    Attributes:
        text: The output of the model's front end.
        word_numbers: For each of `words`, the number of the written word that it came from, counted from 1.
        reasoning: The user's prose. None lets the model generate it, and "" means no prose.
        plan: The user's plan: each word's bins, and its frame count if specified.
        is_plan_generated: Whether `plan` is not the user's, but that of an earlier attempt.
        edits: Offsets to the plan, by word index.
        speed: The divisor of the plan's durations.
        tempo: The speed of the audio, for a model without word durations. `Generator` applies it, and the pauses.
        pause_before: Seconds of silence before the speech.
        pause_after: Seconds of silence after the speech.
        voice: The reference codes (frames, levels).
        history: The earlier turns of a dialogue.
    """

    text: str
    word_numbers: list[int] = field(default_factory=list)
    speaker: int | None = None
    prosody: list[float] | None = None
    reasoning: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    plan: list[tuple[PlanWord, int | None]] = field(default_factory=list)
    is_plan_generated: bool = False
    edits: dict[int, ProsodyEdit] = field(default_factory=dict)
    speed: float = 1.0
    tempo: float = 1.0
    pause_before: float = 0.0
    pause_after: float = 0.0
    voice: np.ndarray | None = None
    history: Sequence[Mapping[str, Any]] = ()
    splits_compounds: bool = False

    @property
    def words(self) -> list[str]:
        """The words of `text` that have a plan entry."""
        return list_plan_words(self.text, self.splits_compounds)

    @property
    def changes_plan(self) -> bool:
        return bool(self.edits) or self.speed != 1

    @property
    def has_user_plan(self) -> bool:
        return bool(self.plan and not self.is_plan_generated) or self.changes_plan


@dataclass
class ReasoningBlock:
    """A generated think block.

    Attributes:
        ids: Its tokens, including the delimiters; empty if the model skipped it or does not generate it as tokens.
        durations: The frame count of each word of `plan`.
        starts: The first frame of each word, if the model knows it.
    """

    ids: list[int] = field(default_factory=list)
    reasoning: str = ""
    tags: dict[str, str] = field(default_factory=dict)
    plan: list[PlanWord] = field(default_factory=list)
    durations: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)


def append_new_ids(existing_ids: list[int], ids: Iterable[int]) -> list[int]:
    return existing_ids + sorted(set(ids) - set(existing_ids))
