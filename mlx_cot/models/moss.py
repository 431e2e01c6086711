"""MOSS-TTS-Realtime: a Qwen3 backbone, and a small Qwen3 over the 16 codebooks of a frame."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import mlx.core as mx

from mlx_cot.datasets.spec import Spec
from mlx_cot.layouts.dialogue_format import DialogueFormat
from mlx_cot.layouts.options import RealtimeOptions
from mlx_cot.models.autoregressive import AutoregressiveConfig
from mlx_cot.models.base import GenerationConfig, ModelCapabilities
from mlx_cot.models.dialogue import DialogueModel
from mlx_cot.models.language_models import make_transformer_config
from mlx_cot.models.pretrained import PretrainedModel, Tensors
from mlx_cot.models.weights import read_json
from mlx_cot.nn.backbone import make_stack
from mlx_cot.nn.embeddings import ChannelEmbedding, stop_gradient_where
from mlx_cot.nn.heads import CodeHeads, DepthHeads

PROMPT_FILE = "mlx_cot_prompt.json"  # the system prompt used in fine-tuning, which config.json has no field for
# The upstream config class's defaults for the local transformer.
_LOCAL_DEFAULTS = {
    "num_hidden_layers": 4,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1_000_000,
}


class MossRealtime(PretrainedModel, DialogueModel):
    family = "moss-realtime"
    unused_keys = ("language_model.embed_tokens.weight",)
    key_substitutions = (
        (r"^embed_tokens\.0\.", "backbone.embedding."),
        (r"^embed_tokens\.\d+\.", "codes."),
        (r"^language_model\.", "backbone.stack."),
        (r"^local_transformer\.model\.embed_tokens\.\d+\.", "heads.embedding."),
        (r"^local_transformer\.model\.", "heads.stack."),
        (r"^local_transformer\.local_lm_heads\.", "heads.outputs."),
    )

    @classmethod
    def matches_config(cls, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") == "moss_tts_realtime"

    @classmethod
    def create_from_tensors(cls, directory: Path, tensors: Tensors) -> Self:
        upstream_config = read_json(directory / "config.json")
        options = {
            "channels": upstream_config.get("rvq", 16),
            "audio_channel_pad": upstream_config.get("audio_pad_token", 1024),
        }
        if (directory / PROMPT_FILE).exists():
            options["tts_system_prompt"] = read_json(directory / PROMPT_FILE)["tts_system_prompt"]
        vocab = DialogueFormat(str(directory), RealtimeOptions(**options))
        for name, token_id in ("reference_audio_pad", vocab.audio_pad_id), ("text_pad", vocab.text_pad_id):
            if upstream_config.get(name, token_id) != token_id:
                raise ValueError(
                    f"in {directory}, config.json has {name}={upstream_config[name]}, but the tokenizer has {token_id}"
                )
        backbone = _make_qwen3_config(upstream_config["language_config"])
        if len(vocab) > (vocab_size := backbone["vocab_size"]):
            raise ValueError(f"in {directory}, config.json has {vocab_size=}, but the tokenizer has {len(vocab)} ids")
        sizes = [upstream_config.get("audio_vocab_size", 1027)] * options["channels"]
        config = AutoregressiveConfig(
            backbone=backbone,
            depth=_make_qwen3_config(_LOCAL_DEFAULTS | upstream_config.get("local_config", {})),
            codebook_sizes=sizes,
            release={"pad_token_id": upstream_config["language_config"].get("pad_token_id")},
        )
        spec = Spec.of("dialogue", vocab, codec="moss", codebook_sizes=sizes, speakers={}, options=options)
        return cls(config, spec)

    def write_upstream(self, directory: Path) -> None:
        super().write_upstream(directory)
        (directory / PROMPT_FILE).write_text(json.dumps({"tts_system_prompt": self.spec.options["tts_system_prompt"]}))

    def _create_frame_heads(self) -> CodeHeads:
        return _LocalTransformer(self.config.codebook_sizes, self.codes.filler, self.config.depth)

    def _embed_text(self, ids: mx.array) -> mx.array:
        embeddings, pad_id = self.backbone.embed(ids), self.config.release["pad_token_id"]
        return embeddings if pad_id is None else stop_gradient_where(ids == pad_id, embeddings)

    def normalize_hidden(self, hidden: mx.array) -> mx.array:
        return hidden

    @property
    def recipe(self) -> dict[str, Any]:
        return {"learning_rate": 1e-5, "weight_decay": 0.1}

    @property
    def capabilities(self) -> ModelCapabilities:
        return dataclasses.replace(super().capabilities, voice_cloning=True)

    @property
    def generation_config(self) -> GenerationConfig:
        return GenerationConfig(
            temperature=(0.8,), top_k=30, top_p=0.6, repetition_penalty=(1.1,), repetition_window=50
        )


class _LocalTransformer(DepthHeads):
    """The depth module. Its input at step 0 is the unprojected hidden state, and at step i the code of level i - 1."""

    def __init__(self, codebook_sizes: list[int], pad_code: int, config: dict[str, Any]) -> None:
        width = config["hidden_size"]
        super().__init__(width, codebook_sizes)
        self.embedding = ChannelEmbedding(width, len(codebook_sizes) - 1, codebook_sizes[0], pad_code)
        self.stack = make_stack(config)

    def project_context(self, hidden: mx.array) -> mx.array:
        return hidden[:, None].astype(mx.float32)

    def make_first_input(self, context: mx.array) -> mx.array:
        return context

    def make_later_inputs(self, context: mx.array, codes: mx.array, first_level: int) -> mx.array:
        return self.embedding(codes, first_level)


def _make_qwen3_config(fields: Mapping[str, Any]) -> dict[str, Any]:
    from transformers import Qwen3Config  # it fills in defaults and accepts older field names

    arguments = {name: value for name, value in fields.items() if name not in ("model_type", "rope_type")}
    return make_transformer_config(Qwen3Config(**arguments).to_dict())
