"""The causal backbone: token embedding, a Mamba-2 or mlx-lm transformer stack, and the text head.

All code that depends on the internals of mlx-lm's models is here; `tests/models/test_language_models.py` covers it.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_cot.errors import import_extra
from mlx_cot.nn.embeddings import ResizableEmbedding
from mlx_cot.nn.mamba2 import Mamba2Config, Mamba2Stack


class ModelSize(NamedTuple):
    """Hidden size and layer count of the backbone and of the depth transformer, for training from scratch."""

    width: int
    layers: int
    depth_width: int
    depth_layers: int


# `layers` counts transformer blocks. A Mamba-2 block has half the weights of one, so there are twice as many.
SIZES = {
    "tiny": ModelSize(64, 1, 64, 1),
    "small": ModelSize(256, 4, 128, 2),
    "base": ModelSize(768, 12, 256, 4),
    "large": ModelSize(1024, 24, 512, 4),
}


def make_backbone_config(kind: str, size: ModelSize, vocab_size: int) -> dict[str, Any]:
    """Return the `Backbone` config for `kind` ("mamba2" or "transformer"), `size` and `vocab_size`."""
    width = size.width
    head_dim = min(width // 2, 64)
    shared = {
        "vocab_size": vocab_size,
        "hidden_size": width,
        "head_dim": head_dim,
        "tie_word_embeddings": True,
        "input_scale": width**0.5,  # code and speaker embeddings grow faster and would dominate otherwise
    }
    if kind == "transformer":
        return shared | {
            "model_type": "llama",
            "num_hidden_layers": max(size.layers, 2),
            "intermediate_size": 3 * width,
            "num_attention_heads": width // head_dim,
            "rms_norm_eps": 1e-5,
        }
    return shared | {
        "model_type": "mamba2",
        "num_hidden_layers": 2 * size.layers,
        "num_heads": 2 * width // head_dim,
        "state_size": 2 * head_dim,
    }


class Backbone(nn.Module):
    """Token embedding, causal layer stack and text head.

    Args:
        config: The config for `make_stack`, plus `vocab_size` and `tie_word_embeddings`.
        tokens: If set, only these ids have embedding rows, starting at row 1. All other ids share row 0.
    """

    def __init__(self, config: Mapping[str, Any], tokens: Sequence[int] | None = None) -> None:
        super().__init__()
        self.width: int = config["hidden_size"]
        self.vocab_size: int = config["vocab_size"]
        self.input_scale = config.get("input_scale", 1)
        rows = self.vocab_size if tokens is None else 1 + len(tokens)
        self.embedding = ResizableEmbedding(rows, self.width)
        if not config["tie_word_embeddings"]:
            self.head = ResizableEmbedding(rows, self.width)
        self.stack = make_stack(config)
        if config["model_type"] == "llama":
            _zero_output_projections(self.stack)
        self._row_of_token = None if tokens is None else _build_token_row_map(tokens, self.vocab_size)

    @property
    def text_head(self) -> ResizableEmbedding:
        return self.head if "head" in self else self.embedding

    def map_token_ids(self, ids: mx.array) -> mx.array:
        """Map token `ids` to embedding rows, which are also the text head's classes. Negative ids are unchanged."""
        if self._row_of_token is None:
            return ids
        return mx.where(ids < 0, ids, self._row_of_token[mx.maximum(ids, 0)])

    def add_tokens(self, tokens: Sequence[int]) -> None:
        """Extend the embedding and the text head to `tokens`, of which the current token list must be a prefix."""
        self._row_of_token = _build_token_row_map(tokens, self.vocab_size)
        for table in (self.embedding, self.text_head):
            table.add_rows(1 + len(tokens) - table.rows)

    def embed(self, ids: mx.array) -> mx.array:
        """Map token `ids` (b n) to scaled input embeddings (b n d)."""
        return self.embedding(self.map_token_ids(ids)) * self.input_scale

    def __call__(self, x: mx.array, cache: list[Any] | None = None) -> mx.array:
        """Map input embeddings (b n d) to hidden states (b n d). Right padding needs no mask in a causal stack."""
        return self.stack(None, cache, x)


def make_stack(config: Mapping[str, Any]) -> nn.Module:
    """Build the layer stack for `config["model_type"]`.

    The result has `layers` and `norm`, and is called as `stack(None, cache, input_embeddings)`.
    """
    if config["model_type"] == "mamba2":
        names = {field.name for field in dataclasses.fields(Mamba2Config)}
        return Mamba2Stack(Mamba2Config(**{name: config[name] for name in names & config.keys()}))
    model_module = import_extra(f"mlx_lm.models.{config['model_type']}", "train")
    arguments = model_module.ModelArgs.from_dict({"vocab_size": 1, "tie_word_embeddings": True, **config})
    if config["model_type"] == "gpt_neox":
        return _NeoxStack(model_module, arguments, exact_gelu=config["hidden_act"] == "gelu")
    stack = model_module.Model(arguments).model
    del stack["embed_tokens"]  # `Backbone` holds the embedding, with a larger vocabulary
    return stack


class _NeoxStack(nn.Module):
    """mlx-lm's GPT-NeoX blocks in a stack that accepts input embeddings, which mlx-lm's model does not."""

    def __init__(self, model_module: Any, arguments: Any, exact_gelu: bool) -> None:
        super().__init__()
        self.layers = [model_module.TransformerBlock(arguments) for _ in range(arguments.num_hidden_layers)]
        self.norm = nn.LayerNorm(arguments.hidden_size, arguments.layer_norm_eps)
        if exact_gelu:
            for layer in self.layers:
                layer.mlp = _ExactGeluMLP(layer.mlp)

    def __call__(self, _: None, cache: list[Any] | None, input_embeddings: mx.array) -> mx.array:
        x = input_embeddings
        mask = cache[0].make_mask() if cache else "causal"
        for index, layer in enumerate(self.layers):
            x = layer(x, mask, cache[index] if cache else None)
        return self.norm(x)


class _ExactGeluMLP(nn.Module):
    """The MLP with the exact GELU that Pythia was trained with. mlx-lm's always uses the approximation."""

    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.dense_h_to_4h = mlp.dense_h_to_4h
        self.dense_4h_to_h = mlp.dense_4h_to_h

    def __call__(self, x: mx.array) -> mx.array:
        return self.dense_4h_to_h(nn.gelu(self.dense_h_to_4h(x)))


def set_gradient_checkpointing(stack: nn.Module, enabled: bool = True) -> None:
    """Make each layer of `stack` recompute its activations in the backward pass, or undo that if not `enabled`.

    mlx-lm's stacks iterate over their layers internally, so this replaces each layer's class.
    """
    for layer in stack.layers:
        layer_class: type = getattr(layer, "plain_class", type(layer))
        layer.__class__ = _make_checkpointed_class(layer_class) if enabled else layer_class


@cache
def _make_checkpointed_class(layer_class: type) -> type:
    def call(self: Any, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        def forward(x: mx.array) -> mx.array:
            return layer_class.__call__(self, x, *args, **kwargs)

        return nn.utils.checkpoint(self, forward)(x) if self.training else forward(x)

    return type(layer_class.__name__, (layer_class,), {"__call__": call, "plain_class": layer_class})


def _zero_output_projections(stack: nn.Module) -> None:
    """Zero the output projections, so that each block starts as the identity and converges sooner."""
    for layer in stack.layers:
        for output in (layer.self_attn.o_proj, layer.mlp.down_proj):
            output.weight = mx.zeros_like(output.weight)


def _build_token_row_map(tokens: Sequence[int], vocab_size: int) -> mx.array:
    rows = np.zeros(vocab_size, np.int32)
    rows[list(tokens)] = np.arange(1, 1 + len(tokens))
    return mx.array(rows)
