"""Pretrained language models as backbones, with an extended vocabulary.

A config with any feature that would not be computed exactly raises `ValueError`.
"""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_cot.errors import import_extra
from mlx_cot.models.weights import cast_loaded_tensor, fetch_model, read_json, read_tensors
from mlx_cot.nn.backbone import Backbone
from mlx_cot.nn.precision import match_layer_precision
from mlx_cot.tokenization.vocab import DEFAULT_TOKENIZER

_FAMILIES = ("gpt_neox", "llama", "mamba2", "qwen2", "qwen3")
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_WEIGHT_RENAMES = (
    (r"^(gpt_neox|model|backbone)\.", ""),
    (r"^(embed_in|embed_tokens|embeddings?)\.", "embedding."),
    (r"^(embed_out|lm_head)\.", "head."),
    (r"^(final_layer_norm|norm_f|norm)\.", "stack.norm."),
    (r"^(layers|h)\.", "stack.layers."),
)
_UNUSED_WEIGHT_SUFFIXES = (".attention.bias", ".masked_bias", ".inv_freq")
# Maps state-spaces mixer options to `Mamba2Config` fields. Options mapped to None do not affect the output.
_MIXER_OPTIONS = {
    **{"d_state": "state_size", "d_conv": "conv_kernel", "headdim": "head_dim", "ngroups": "n_groups"},
    **{"bias": "use_bias", "conv_bias": "use_conv_bias", "dt_limit": "time_step_limit"},
    **dict.fromkeys(("layer", "expand", "chunk_size", "use_mem_eff_path", "dt_min", "dt_max", "dt_init_floor")),
}


def get_tokenizer_name(name: str) -> str:
    """Return the tokenizer for model `name`. The state-spaces repositories omit their tokenizer, GPT-NeoX's."""
    directory = fetch_model(name, "config.json", "tokenizer.json")
    lacks_tokenizer = "ssm_cfg" in read_json(directory / "config.json") and not (directory / "tokenizer.json").exists()
    return DEFAULT_TOKENIZER if lacks_tokenizer else name


def read_language_model_config(directory: Path, vocab_size: int) -> dict[str, Any]:
    """Return the `Backbone` config for the model in `directory`, with `vocab_size` tokens."""
    fields = read_json(directory / "config.json")
    try:
        config = (
            _convert_state_spaces_config(fields)
            if "ssm_cfg" in fields
            else _convert_transformers_config(directory, fields)
        )
    except ValueError as error:
        raise ValueError(f"cannot use {directory} as a backbone: {error}") from error
    return config | {"vocab_size": vocab_size}


def is_quantized(directory: Path) -> bool:
    """Return whether mlx-lm quantized the model in `directory`."""
    return "quantization" in read_json(directory / "config.json")


def _convert_transformers_config(directory: Path, fields: dict[str, Any]) -> dict[str, Any]:
    from transformers import AutoConfig  # it fills in defaults and reads older spellings

    if (family := fields.get("model_type")) not in _FAMILIES:
        raise ValueError(f"model_type={family!r} is unsupported: expected one of {', '.join(_FAMILIES)}")
    if "quantization_config" in fields and "quantization" not in fields:
        raise ValueError("quantization_config is not in mlx-lm's format: use the unquantized weights with --quantize")
    config = AutoConfig.from_pretrained(directory, trust_remote_code=False).to_dict()
    return _make_mamba2_config(config) if family == "mamba2" else make_transformer_config(config)


def make_transformer_config(config: dict[str, Any]) -> dict[str, Any]:
    """Convert a complete transformers `config` to mlx-lm's model arguments."""
    family, rope = config["model_type"], config["rope_parameters"]
    activations = ("gelu", "gelu_fast", "gelu_new") if family == "gpt_neox" else ("silu",)
    _require_support(config["hidden_act"] in activations, f"the activation {config['hidden_act']}")
    _require_support(set(config.get("layer_types") or ()) <= {"full_attention"}, "sliding-window attention")
    if family == "gpt_neox":
        _require_support(rope["rope_type"] == "default", "RoPE scaling")
        overrides = {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope["partial_rotary_factor"]}
    else:
        _require_support(rope.get("partial_rotary_factor", 1) == 1, "partial_rotary_factor other than 1")
        overrides = {
            "rope_theta": rope["rope_theta"],
            "rope_scaling": _make_rope_scaling(rope, config),
            "rope_parameters": None,
        }
    arguments = dataclasses.fields(import_extra(f"mlx_lm.models.{family}", "train").ModelArgs)
    supported_names = {argument.name for argument in arguments} | {"tie_word_embeddings", "hidden_act"}
    return {name: value for name, value in (config | overrides).items() if name in supported_names}


def _make_rope_scaling(rope: dict[str, Any], config: dict[str, Any]) -> dict[str, Any] | None:
    rope_type = rope["rope_type"]
    _require_support(rope_type in _ROPE_TYPES, f"{rope_type} RoPE scaling")
    if rope_type != "yarn":
        return None if rope_type == "default" else rope
    _require_support(rope.get("truncate", True), "YaRN without truncation")
    original = rope["original_max_position_embeddings"]
    factor = rope["factor"] or config["max_position_embeddings"] / original
    _require_support(factor > 1, "a YaRN factor of 1 or less")
    # mlx-lm has no attention_factor. It multiplies by 1 + growth * mscale, so mscale can give any factor.
    growth = 0.1 * math.log(factor)
    attention_factor = rope.get("attention_factor")
    if attention_factor is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        attention_factor = (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return {
        "rope_type": rope_type,
        "factor": factor,
        "original_max_position_embeddings": original,
        "beta_fast": rope.get("beta_fast") or 32,
        "beta_slow": rope.get("beta_slow") or 1,
        "mscale": 1 if attention_factor is None else (attention_factor - 1) / growth,
    }


def _make_mamba2_config(config: dict[str, Any]) -> dict[str, Any]:
    _require_support(config["hidden_act"] == "silu", f"the activation {config['hidden_act']}")
    shared_names = ("model_type", "hidden_size", "num_hidden_layers", "num_heads", "head_dim", "state_size", "n_groups")
    shared_names += ("conv_kernel", "use_bias", "use_conv_bias", "tie_word_embeddings")  # type: ignore[assignment]
    norms = ("layer_norm_epsilon", "block_norm_epsilon", "gated_norm_epsilon")
    return {
        **{name: config[name] for name in shared_names},
        **dict.fromkeys(norms, config["layer_norm_epsilon"]),
        "gated_norm_groups": config["n_groups"],
        "time_step_limit": _make_limits_finite(config["time_step_limit"]),
    }


def _convert_state_spaces_config(fields: dict[str, Any]) -> dict[str, Any]:
    mixer = fields["ssm_cfg"]
    _require_support(mixer.get("layer") == "Mamba2", "Mamba-1 layers")
    _require_support(not fields.get("d_intermediate") and not fields.get("attn_layer_idx"), "MLP or attention layers")
    _require_support(fields.get("rms_norm", True), "LayerNorm")
    _require_support(mixer.keys() <= _MIXER_OPTIONS.keys(), f"the options {sorted(mixer.keys() - _MIXER_OPTIONS)}")
    config = {
        name: mixer[upstream_name] for upstream_name, name in _MIXER_OPTIONS.items() if name and upstream_name in mixer
    }
    return config | {
        "model_type": "mamba2",
        "hidden_size": fields["d_model"],
        "num_hidden_layers": fields["n_layer"],
        "num_heads": mixer.get("expand", 2) * fields["d_model"] // mixer.get("headdim", 64),
        "gated_norm_groups": mixer.get("ngroups", 1),
        "time_step_limit": _make_limits_finite(mixer.get("dt_limit", (0, math.inf))),
        "tie_word_embeddings": fields.get("tie_embeddings", True),
    }


def _make_limits_finite(limits: Any) -> list[float] | None:
    """Return the time step `limits` as finite values, because JSON has no infinity; None if unbounded."""
    return None if tuple(limits) == (0, math.inf) else [min(limit, 1e9) for limit in limits]


def _require_support(supported: bool, feature: str) -> None:
    if not supported:
        raise ValueError(f"unsupported feature in config.json: {feature}")


def load_language_model(backbone: Backbone, directory: Path, known_tokens: int) -> None:
    """Lazily load the weights in `directory` into `backbone`.

    Ids from `known_tokens` upward are initialized near the mean embedding.
    """
    weights = {
        _map_weight_name(key): tensor
        for key, tensor in read_tensors(directory).items()
        if not key.endswith(_UNUSED_WEIGHT_SUFFIXES)
    }
    if "head" not in backbone:
        weights = {name: tensor for name, tensor in weights.items() if not name.startswith("head.")}
    if quantization := read_json(directory / "config.json").get("quantization"):
        _apply_stored_quantization(backbone, weights, quantization)
    for name, tensor in weights.items():
        is_torch_convolution = name.endswith("conv1d.weight") and tensor.shape[-1] != 1
        weights[name] = cast_loaded_tensor(tensor.swapaxes(1, 2) if is_torch_convolution else tensor)

    tables = [name for name in ("embedding", "head") if f"{name}.weight" in weights]
    for name in tables:
        pretrained_rows = weights[f"{name}.weight"][: min(known_tokens, backbone.vocab_size)]
        if name == "head":
            # Centering preserves the softmax. Pythia's logits are otherwise near 1,000, where bfloat16 is too coarse.
            pretrained_rows = pretrained_rows - pretrained_rows.astype(mx.float32).mean(axis=0)
        weights[f"{name}.weight"] = pretrained_rows
        backbone[name].weight = mx.zeros((len(pretrained_rows), backbone.width))
    try:
        backbone.load_weights(list(weights.items()))
    except ValueError as error:
        raise ValueError(f"the weights in {directory} do not match its config.json: {error}") from error
    for name in tables:
        backbone[name].add_rows(backbone.vocab_size - backbone[name].rows)
    match_layer_precision(backbone)


def _map_weight_name(key: str) -> str:
    for pattern, replacement in _WEIGHT_RENAMES:
        key = re.sub(pattern, replacement, key)
    return key


def _apply_stored_quantization(backbone: Backbone, weights: dict[str, mx.array], settings: dict[str, Any]) -> None:
    """Quantize the layers that mlx-lm quantized. The embedding and head are dequantized, because they gain rows."""
    by_layer = {
        _map_weight_name(f"{name}."): layer_settings
        for name, layer_settings in settings.items()
        if isinstance(layer_settings, dict)
    }

    def get_quantization(layer: str) -> dict[str, Any]:
        layer_settings = by_layer.get(f"{layer}.", settings)
        return {
            "group_size": layer_settings["group_size"],
            "bits": layer_settings["bits"],
            "mode": layer_settings.get("mode", "affine"),
        }

    for table in ("embedding", "head"):
        if f"{table}.scales" in weights:
            packed = weights[f"{table}.weight"], weights.pop(f"{table}.scales"), weights.pop(f"{table}.biases", None)
            weights[f"{table}.weight"] = mx.dequantize(*packed, **get_quantization(table))
    nn.quantize(backbone, class_predicate=lambda layer, _: f"{layer}.scales" in weights and get_quantization(layer))
