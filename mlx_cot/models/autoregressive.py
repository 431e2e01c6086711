"""The base class of families that run a causal backbone over one token sequence, and decode with a KV cache."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import mlx.core as mx
import mlx.nn as nn

from mlx_cot.datasets.batch import Batch
from mlx_cot.datasets.dataset import Dataset
from mlx_cot.datasets.spec import Spec
from mlx_cot.errors import format_value, warn_at_caller
from mlx_cot.models.base import ModelSettings, SpeechModel
from mlx_cot.models.config import ModelConfig
from mlx_cot.models.language_models import get_tokenizer_name, load_language_model, read_language_model_config
from mlx_cot.models.weights import BaseWeights, fetch_model, fetch_weights
from mlx_cot.nn.backbone import SIZES, Backbone, make_backbone_config, set_gradient_checkpointing
from mlx_cot.nn.cross_entropy import CHUNK_LOGITS
from mlx_cot.nn.heads import CodeHeads, CodeSampler, DepthHeads
from mlx_cot.nn.losses import CODE_POSITIONS
from mlx_cot.tokenization.front_end import TextFrontEnd
from mlx_cot.tokenization.known_tokens import KnownTokens, get_known_tokens
from mlx_cot.tokenization.tokenizer import load_tokenizer

_FLOAT_BYTES = 4
# Activations that a layer stores for its backward pass, per input and output feature of its linear layers.
# Fitted to the peak memory of `small` and `base` on a CPU.
_RECURRENT_ACTIVATION_FACTOR, _ATTENTION_ACTIVATION_FACTOR = 5.5, 1.1
_BACKWARD_FACTOR = 1.5  # during its backward pass, a layer needs this multiple of its stored activations


@dataclass(frozen=True, kw_only=True)
class AutoregressiveConfig(ModelConfig):
    """The config of an `AutoregressiveModel`.

    Attributes:
        backbone: The config of `Backbone`.
        depth: The size of the depth module, which predicts the levels of one frame.
        word_text: With `plan`, add word embeddings, a word-advance head and `PlanJitter`.
        text_on_frames: The text head, instead of a binary head, predicts whether another frame follows.
        plan_leaks_stop: In training, plan injection ended on the last frame, so the stop prediction relies on it.
        release: Values from a pretrained model's upstream files.
    """

    backbone: dict[str, Any]
    depth: dict[str, Any]
    word_text: bool = False
    text_on_frames: bool = False
    plan_leaks_stop: bool = False
    release: dict[str, Any] = field(default_factory=dict)


class AutoregressiveModel(SpeechModel):
    """Input embeddings, a causal `backbone`, and `heads` that predict the codes of the next position."""

    config_type = AutoregressiveConfig
    default_backbone = "transformer"
    config: AutoregressiveConfig

    def __init__(self, config: AutoregressiveConfig, spec: Spec) -> None:
        super().__init__(config, spec)
        self.backbone = Backbone(config.backbone, config.tokens)
        self.heads: CodeHeads | None = None

    @classmethod
    def create(cls, data: Dataset, settings: ModelSettings) -> Self:
        spec, name = data.spec, settings.name
        if name in SIZES:
            assert settings.backbone
            size = SIZES[name]
            backbone = make_backbone_config(settings.backbone, size, len(spec.vocab))
        else:
            backbone = read_language_model_config(fetch_model(name, "config.json"), len(spec.vocab))
            size = next((size for size in SIZES.values() if size.width >= backbone["hidden_size"]), SIZES["large"])
        config = AutoregressiveConfig(
            backbone=backbone,
            depth={"width": size.depth_width, "layers": size.depth_layers},
            codebook_sizes=settings.codebook_sizes,
            tokens=None if settings.token_ids is None else _add_control_tokens(settings.token_ids, spec),
            speakers=list(spec.speakers),
            plan=spec.plan is not None,
            word_text=True,
            prosody=settings.prosody,
        )
        model = cls(config, spec)
        if name not in SIZES:
            model._initialize_backbone(name)
        return model

    def load_language_model(self, directory: Path) -> None:
        load_language_model(self.backbone, directory, self.spec.vocab.tokenizer.size)

    def _initialize_backbone(self, name: str) -> None:
        actual, expected = self.spec.vocab.tokenizer, load_tokenizer(get_tokenizer_name(name))
        has_same_words = expected.metadata["words"] == actual.metadata["words"]
        if not (has_same_words and expected.markup_ids.items() <= actual.markup_ids.items()):
            raise ValueError(f"{name!r} needs its own tokenizer, not {actual.name!r}")
        directory = fetch_weights(name)
        self.load_language_model(directory)
        self.base = BaseWeights.from_directory(name, directory, is_language_model=True)
        _ = self.base.fingerprint  # cached now, so that a later change to the files is detected

    def __call__(self, batch: Mapping[str, mx.array], key: mx.array | None = None, cache: Any = None) -> mx.array:
        """Return the hidden states (b n d) of `batch`. `key` seeds dropout, and `cache` has one entry per layer."""
        raise NotImplementedError

    def normalize_hidden(self, hidden: mx.array) -> mx.array:
        """Scale `hidden` to unit RMS, as new heads require: a pretrained backbone's can be a hundred times larger."""
        return mx.fast.rms_norm(hidden, None, 1e-5)

    def compute_text_logits(self, hidden: mx.array) -> mx.array:
        """Return one logit per row of the token embedding. `backbone.map_token_ids` gives the row of an id."""
        return self.backbone.text_head.as_linear(hidden)

    @property
    def front_end(self) -> TextFrontEnd:
        if self.config.tokens is None:
            return super().front_end
        return replace(super().front_end, is_known=self._get_known_tokens().is_known_character)

    def validate_words(self, words: Sequence[str]) -> None:
        if self.config.tokens is not None and (unknown_words := self._get_known_tokens().find_unknown_words(words)):
            warn_at_caller(
                f"the model was not trained on the tokens of {format_value(unknown_words)}, and will mispronounce "
                "them. A model that is trained with --tokenizer bytes reads any word",
                UserWarning,
            )

    def _get_known_tokens(self) -> KnownTokens:
        return get_known_tokens(self.spec.vocab.encoder, tuple(self.config.tokens or ()))

    @property
    def samples_stop_token(self) -> bool:
        """Whether level 0 has a stop token as its last class. If not, `compute_stop_probability` is required."""
        return True

    def sample_frame(self, hidden: mx.array, sampler: CodeSampler) -> mx.array:
        """Sample the next codes (b k) from `hidden` (b d), calling `sampler(level, logits)` for each level."""
        assert self.heads is not None
        return self.heads.sample(self.normalize_hidden(hidden), sampler)

    def compute_stop_probability(self, hidden: mx.array) -> mx.array:
        """Return the probability (b) that no frame follows the states `hidden` (b d)."""
        raise NotImplementedError

    def compute_word_advance_probability(self, hidden: mx.array) -> mx.array:
        """Return the probability (b) that the position after `hidden` (b d) starts the plan's next word."""
        return mx.zeros(len(hidden))

    @property
    def hidden_size(self) -> int:
        return self.backbone.width

    @property
    def stacks(self) -> dict[str, nn.Module]:
        depth_stack = {} if (heads := self._depth_heads) is None else {"heads.stack": heads.stack}
        return {"backbone.stack": self.backbone.stack} | depth_stack

    @property
    def _depth_heads(self) -> DepthHeads | None:
        return self.heads if isinstance(self.heads, DepthHeads) else None

    def validate_index_ranges(self, spec: Spec) -> None:
        super().validate_index_ranges(spec)
        max_id, vocab_size = max(len(spec.vocab) - 1, spec.pad_id), self.backbone.vocab_size
        if max_id >= vocab_size:
            raise ValueError(f"tokenizer and pad_token_id give ids up to {max_id}, but the model has {vocab_size=}")

    def resize_to_config(self, config: AutoregressiveConfig) -> None:
        if config.tokens is not None:
            self.backbone.add_tokens(config.tokens)
        super().resize_to_config(config)

    def set_gradient_checkpointing(self, enabled: bool) -> None:
        """Checkpoint the backbone by layer, and the depth module, which has far more positions, by chunk of frames."""
        set_gradient_checkpointing(self.backbone.stack, enabled)
        if (heads := self._depth_heads) is not None:
            heads.chunk_frame_count = heads.get_chunk_frame_count() if enabled else None

    def estimate_activation_bytes(self, batch: Batch, gradient_checkpointing: bool) -> int:
        row_count, length = batch["attention_mask"].shape
        token_count, level_count = row_count * length, len(self.config.codebook_sizes)

        layer_floats = _estimate_layer_floats(self.backbone.stack, token_count, length)
        layer_input_floats = token_count * len(layer_floats) * self.hidden_size
        float_count = layer_input_floats if gradient_checkpointing else sum(layer_floats)
        float_count += _BACKWARD_FACTOR * max(layer_floats)
        if (heads := self._depth_heads) is not None:
            frame_count = self._count_target_frames(batch)
            if gradient_checkpointing:
                frame_count = min(frame_count, heads.get_chunk_frame_count())
            layer_floats = _estimate_layer_floats(heads.stack, frame_count * level_count, level_count)
            float_count += sum(layer_floats) + _BACKWARD_FACTOR * max(layer_floats)
        float_count += token_count * self.hidden_size * (level_count + 8)  # input embeddings and their gradients
        float_count += 4 * CHUNK_LOGITS
        return int(_FLOAT_BYTES * float_count)

    def count_layer_calls(self, batch: Batch, gradient_checkpointing: bool) -> int:
        call_count = len(self.backbone.stack.layers)
        if (heads := self._depth_heads) is not None:
            chunk_count = math.ceil(self._count_target_frames(batch) / heads.get_chunk_frame_count())
            call_count += (chunk_count if gradient_checkpointing else 1) * len(heads.stack.layers)
        return call_count

    def _count_target_frames(self, batch: Batch) -> int:
        return len(self.prepare_batch(batch)[CODE_POSITIONS])


def _add_control_tokens(token_ids: list[int], spec: Spec) -> list[int]:
    """Return `token_ids` plus all control, tag and plan tokens. A softmax over the whole vocabulary would be slow."""
    control_ids = set(getattr(spec.vocab, "token_ids", {}).values())
    if "speech_mask" not in spec.keys:
        control_ids -= set(getattr(spec.vocab, "speech_ids", []))
    return sorted(control_ids | set(token_ids))


def _estimate_layer_floats(stack: nn.Module, token_count: int, length: int) -> list[float]:
    """Return the activations that each layer of `stack` stores for sequences of `length`."""
    return [token_count * _estimate_floats_per_token(layer, length) for layer in stack.layers]


def _estimate_floats_per_token(layer: nn.Module, length: int) -> float:
    linears = [module for module in layer.modules() if isinstance(module, nn.Linear | nn.QuantizedLinear)]
    feature_counts = [count for linear in linears for count in _get_feature_counts(linear)]
    if getattr(layer, "recurrent", False):
        return _RECURRENT_ACTIVATION_FACTOR * sum(feature_counts)
    head_count = min(feature_counts) // 64  # assumes a head dimension of 64
    return _ATTENTION_ACTIVATION_FACTOR * sum(feature_counts) + head_count * length


def _get_feature_counts(linear: nn.Module) -> tuple[int, int]:
    """Return (inputs, outputs). Quantized weights are packed into 32-bit words."""
    output_count, column_count = linear.weight.shape
    return (column_count * 32 // linear.bits if "scales" in linear else column_count), output_count
