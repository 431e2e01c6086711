"""Mamba-CoT-TTS: a Mamba-2, hybrid or Pythia backbone, and a Mamba-2 depth module over Fish codes."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import mlx.core as mx
import mlx.nn as nn

from mlx_cot.datasets.spec import Spec
from mlx_cot.models.autoregressive import AutoregressiveConfig
from mlx_cot.models.base import GenerationConfig
from mlx_cot.models.config import SpeechStatistics
from mlx_cot.models.pretrained import PretrainedModel, Tensors, count_indexed_modules
from mlx_cot.models.utterance import UtteranceModel
from mlx_cot.models.weights import read_json, read_safetensors
from mlx_cot.nn.backbone import make_stack
from mlx_cot.nn.conditioning import PlanInjection, SpeakerConditioning
from mlx_cot.nn.cross_entropy import Loss, mask_label_weights
from mlx_cot.nn.heads import CodeHeads, DepthHeads
from mlx_cot.nn.losses import CODE_POSITIONS, level_losses, level_weights, shift_targets, weight_rows
from mlx_cot.tokenization.vocab import DEFAULT_TOKENIZER, Vocab

# The codes of level 0 that the upstream code treats as silence.
PAUSE_CODES = (
    *(215, 538, 656, 864, 933, 963, 1038, 1088, 1125, 1360, 1391, 1469, 1640),
    *(1696, 1925, 1933, 2048, 2123, 2342, 2499, 2609, 2617, 2697, 3503, 3735),
)
VOICES_FILE = "mlx_cot_voices.json"  # not upstream: the names of the speakers that fine-tuning added
_DEFAULT_SPEAKER = 4200
_WORD_SHARE = 0.66
_BIN_FRAMES = (
    *(1.358, 1.936, 2.958, 3.969, 4.975, 6.074, 7.407, 9.032),
    *(11.014, 13.432, 16.379, 19.974, 24.358, 29.703, 36.222, 44.172),
)
_PACE_FRAMES = {"slow": 12.59, "fast": 1.70}
_TORCH_NORM_EPSILON = 2.0**-23  # the default of torch's RMSNorm in float32
_PYTHIA_HEADS = {"14m": 4, "70m": 8, "160m": 12, "410m": 16, "1b": 8, "1.4b": 16, "2.8b": 32}
# Other values change the arithmetic without changing a tensor's name.
_REQUIRED_ARGUMENTS = {"depth_arch": "mamba2", "depth_cond": "prefix", "depth_feedback": "all", "depth_cross_frame": 0}
# Upstream training arguments, mapped to dataset options and to trainer options.
_DATASET_OPTIONS = {
    "dataset_stage": "stage",
    "max_seq_len": "max_seq_len",
    "reasoning_weight": "reasoning_weight",
    "plan_tag_weight": "tag_weight",
    "plan_loss_weight": "plan_weight",
    "audio_continue_weight": "audio_continue_weight",
    "plan_schedule_mode": "plan_schedule_mode",
    "plan_lookahead": "plan_lookahead",
    "cfg_dropout": "cfg_dropout",
}
_TRAIN_OPTIONS = {
    "lr": "learning_rate",
    "lr_backbone": "backbone_learning_rate",
    "adam_eps": "adam_epsilon",
    "weight_decay": "weight_decay",
    "plan_scaffold_dropout": "plan_dropout",
}
_OTHER_ARGUMENTS = ("semantic_weight", "depth_level_decay", "pause_exit_weight")


class MambaCot(PretrainedModel, UtteranceModel):
    family = "mamba-cot"
    key_substitutions = (
        (r"^backbone\.backbone\.(embedding|neox\.embed_in)\.base\.", "backbone.embedding."),
        (r"^backbone\.backbone\.(embedding|neox\.embed_in)\.level_embeds\.\d+\.", "codes."),
        (r"^backbone\.backbone\.(norm_f|neox\.final_layer_norm)\.", "backbone.stack.norm."),
        (r"^backbone\.backbone\.(neox\.)?layers\.", "backbone.stack.layers."),
        (r"^backbone\.lm_head\.", "backbone.head."),
        (r"^speaker_encoder\.", "speaker."),
        (r"^speaker_input_proj\.", "speaker.projection."),
        (r"^adaln\.proj\.", "speaker.modulation."),
        (r"^plan_injector\.embeds\.\d+\.", "plan.bins."),
        (r"^plan_injector\.proj\.", "plan.projection."),
        (r"^depth_module\.depth_ssm\.(\d+)\.", r"heads.stack.layers.\1.mixer."),
        (r"^depth_module\.depth_norms\.(\d+)\.", r"heads.stack.layers.\1.norm."),
        (r"^depth_module\.norm\.", "heads.stack.norm."),
        (r"^depth_module\.heads\.", "heads.outputs."),
        (r"^depth_module\.", "heads."),
    )

    @classmethod
    def matches_config(cls, config: Mapping[str, Any]) -> bool:
        return "generator_flags" in config

    @classmethod
    def create_from_tensors(cls, directory: Path, tensors: Tensors) -> Self:
        """config.json has no sizes, so they are inferred from `tensors`."""
        upstream_config, arguments = read_json(directory / "config.json"), read_json(directory / "training_args.json")
        for name, required in _REQUIRED_ARGUMENTS.items():
            if arguments.get(name, required) != required:
                raise ValueError(f"{directory} has {name}={arguments[name]!r}, but only {required!r} is supported")
        levels = count_indexed_modules(tensors, "depth_module.heads")
        speaker_count, speaker_width = tensors["speaker_encoder.embedding.weight"].shape
        plan_matrix = tensors.get("plan_injector.proj.weight")
        retained_arguments = {name: arguments.get(name) for name in (*_TRAIN_OPTIONS, *_OTHER_ARGUMENTS)}
        config = AutoregressiveConfig(
            backbone=_infer_backbone_config(tensors, upstream_config),
            depth=_infer_depth_config(tensors),
            codebook_sizes=[len(tensors[f"depth_module.heads.{level}.weight"]) for level in range(levels)],
            speakers=list(range(speaker_count)),
            plan=plan_matrix is not None,
            text_on_frames=True,
            release={
                **{name: value for name, value in retained_arguments.items() if value is not None},
                "speaker_width": speaker_width,
                "plan_width": 0 if plan_matrix is None else plan_matrix.shape[1],
                "usual_speaker": _DEFAULT_SPEAKER if speaker_count > _DEFAULT_SPEAKER else 0,
            },
        )
        speaker_state = read_json(directory / VOICES_FILE) if (directory / VOICES_FILE).exists() else {}
        model = cls(config, _build_spec(config, upstream_config, arguments, speaker_state.get("rows", {})))
        model.statistics = SpeechStatistics(
            word_share=speaker_state.get("word_share", _WORD_SHARE),
            default_speaker=speaker_state.get("usual_speaker", config.release["usual_speaker"]),
            plan_dropout=model.recipe.get("plan_dropout", 0),
        )
        return model

    def _create_frame_heads(self) -> CodeHeads:
        return _MambaDepth(self.hidden_size, self.config.codebook_sizes, self.config.depth)

    def _create_plan_injection(self) -> PlanInjection:
        if not self.config.release["plan_width"]:
            raise ValueError("this pretrained model's format has no plan injection: use a cot_mode without a plan")
        dropout = self.recipe.get("plan_dropout", 0)
        return PlanInjection(self.hidden_size, dropout, self.config.release["plan_width"], bias=True)

    def _create_speaker_conditioning(self, speakers: list[int]) -> SpeakerConditioning:
        return SpeakerConditioning(self.hidden_size, speakers, self.config.release["speaker_width"], bias=True)

    def _embed_codes(self, codes: mx.array) -> mx.array:
        return super()._embed_codes(codes) * (codes[..., :1] >= 0)

    def _get_speaker_ids(self, batch: Mapping[str, mx.array]) -> mx.array:
        """The model was never trained without a speaker, so a row that has none gets the upstream default."""
        speaker_ids = batch.get("speaker_ids", mx.full(len(batch["input_ids"]), -1))
        return mx.where(speaker_ids < 0, self.config.release["usual_speaker"], speaker_ids)

    def normalize_hidden(self, hidden: mx.array) -> mx.array:
        return hidden

    @property
    def _text_head_dtype(self) -> mx.Dtype:
        return mx.float32  # Pythia's logits are near 1,000

    def _compute_code_loss(self, hidden: mx.array, heads: CodeHeads, batch: Mapping[str, mx.array]) -> Loss:
        release = self.config.release
        is_pause = (batch["codes"][..., :1] == mx.array(PAUSE_CODES)).any(axis=-1)
        is_pause_exit = mx.roll(is_pause, 1, axis=1) & ~is_pause
        is_first_level = mx.arange(batch["codes"].shape[-1]) == 0
        weights = mx.where(is_pause_exit[..., None] & is_first_level, release.get("pause_exit_weight", 1), 1)
        targets = batch["codes"], weight_rows(mask_label_weights(batch["codes"], weights), batch)
        states, codes, weights = shift_targets(hidden, *targets, positions=batch.get(CODE_POSITIONS))
        sums, counts = level_losses(states, heads, codes, weights)
        loss_weights = level_weights(
            len(sums), release.get("semantic_weight", 1.5), release.get("depth_level_decay", 0.85)
        )
        return Loss(sums * loss_weights, counts)

    @property
    def recipe(self) -> dict[str, Any]:
        release = self.config.release
        return {
            name: release[upstream_name] for upstream_name, name in _TRAIN_OPTIONS.items() if upstream_name in release
        }

    @property
    def generation_config(self) -> GenerationConfig:
        return GenerationConfig(
            temperature=(0.7, 0.8, 0.7),
            repetition_penalty=(1.2, 1.6, 1.2),
            repetition_window=16,
            resample_window=10,
            reasoning_top_k=50,
            reasoning_top_p=1.0,
            reasoning_budget=lambda word_count: max(120, 6 * word_count + 64) - 4 * word_count,  # less the plan
            stop_threshold=0.02,
            length_window=self._compute_length_window,
            loop_threshold=0.05,
            loop_distances=range(2, 9),
            loop_counts_pairs=True,
            pause_codes=PAUSE_CODES,
        )

    def _compute_length_window(self, text: str, pace: str | None, duration_bins: list[int]) -> tuple[int, int, int]:
        """Return the minimum, expected and maximum frame counts, by the upstream formula."""
        if duration_bins:
            expected = sum(_BIN_FRAMES[index] for index in duration_bins) / self.statistics.word_share
            min_frames = max(20, math.floor(0.8 * expected))
        else:
            expected = 0.019 + 1.624 * len(text.split()) + 1.227 * len(text) + _PACE_FRAMES.get(pace or "", 0)
            min_frames = math.floor(0.9 * expected)
        return min_frames, round(expected), max(min_frames + 5, math.floor(1.5 * expected))

    def write_upstream(self, directory: Path) -> None:
        super().write_upstream(directory)
        speaker_count = len(self.config.speakers)
        upstream_config = read_json(directory / "config.json") | _describe_weights(directory / "model.safetensors")
        flags = upstream_config["generator_flags"]
        if "--num_speakers" in flags:
            flags[flags.index("--num_speakers") + 1] = str(speaker_count)
        upstream_config |= {"speaker_table_rows": speaker_count, "bit_exact_vs_checkpoint": False}

        options = self.spec.options
        arguments = read_json(directory / "training_args.json") | {
            "num_speakers": speaker_count,
            "cot_mode": options["cot_mode"],
        }
        arguments |= {
            upstream_name: options[name]
            for upstream_name, name in _DATASET_OPTIONS.items()
            if options[name] is not None
        }
        arguments["plan_tier"] = options["cot_mode"] if self.spec.plan else "none"

        # The upstream code identifies a speaker by its embedding row, so added speakers are renumbered.
        rows_by_speaker = {speaker: row for row, speaker in enumerate(self.config.speakers)}
        speaker_state = {
            "rows": {name: rows_by_speaker[speaker] for speaker, name in self.spec.speakers.items() if name},
            "usual_speaker": rows_by_speaker.get(self.statistics.default_speaker or 0, 0),
            "word_share": self.statistics.word_share,
        }
        for name, fields in (
            ("config.json", upstream_config),
            ("training_args.json", arguments),
            (VOICES_FILE, speaker_state),
        ):
            (directory / name).write_text(json.dumps(fields, indent=2) + "\n")


class _MambaDepth(DepthHeads):
    """The depth module. Step 0 reads the hidden state, and step i the code of level i - 1, from a shared embedding."""

    def __init__(self, dims: int, codebook_sizes: list[int], config: dict[str, Any]) -> None:
        width = config["hidden_size"]
        super().__init__(width, codebook_sizes)
        self.h_proj = nn.Linear(dims, width, bias=False)
        self.shared_embed = nn.Embedding(max(codebook_sizes), width)
        self.level_embed = mx.zeros((len(codebook_sizes), width))
        self.stack = make_stack(config)

    def project_context(self, hidden: mx.array) -> mx.array:
        return self.h_proj(hidden)[:, None].astype(mx.float32)

    def make_first_input(self, context: mx.array) -> mx.array:
        return context + self.level_embed[0]

    def make_later_inputs(self, context: mx.array, codes: mx.array, first_level: int) -> mx.array:
        steps = self.level_embed[first_level + 1 :][: codes.shape[1]]
        return self.shared_embed(mx.maximum(codes, 0)).astype(mx.float32) + steps


def _infer_backbone_config(tensors: Tensors, upstream_config: Mapping[str, Any]) -> dict[str, Any]:
    vocab_size, width = tensors["backbone.lm_head.weight"].shape
    shared = {"vocab_size": vocab_size, "hidden_size": width, "tie_word_embeddings": False}
    if "backbone.backbone.neox.final_layer_norm.weight" in tensors:
        size = upstream_config["base_model"].rpartition("pythia-")[2].removesuffix("-deduped")
        if size not in _PYTHIA_HEADS:
            raise ValueError(f"base_model={upstream_config['base_model']!r} has an unknown number of attention heads")
        return shared | {
            "model_type": "gpt_neox",
            "num_hidden_layers": count_indexed_modules(tensors, "backbone.backbone.neox.layers"),
            "num_attention_heads": _PYTHIA_HEADS[size],
            "max_position_embeddings": 2048,
            "layer_norm_eps": 1e-5,
            "rotary_emb_base": 10_000,
            "rotary_pct": 0.25,
            "hidden_act": "gelu",
        }
    layers = range(count_indexed_modules(tensors, "backbone.backbone.layers"))
    return shared | {
        "model_type": "mamba2",
        "num_hidden_layers": len(layers),
        "num_heads": 2 * width // 64,
        "attention_layers": [
            index for index in layers if f"backbone.backbone.layers.{index}.mixer.A_log" not in tensors
        ],
    }


def _infer_depth_config(tensors: Tensors) -> dict[str, Any]:
    width = len(tensors["depth_module.norm.weight"])
    return {
        "model_type": "mamba2",
        "hidden_size": width,
        "num_hidden_layers": count_indexed_modules(tensors, "depth_module.depth_ssm"),
        "num_heads": 2 * width // 64,
        "layer_norm_epsilon": _TORCH_NORM_EPSILON,
        "block_norm_epsilon": _TORCH_NORM_EPSILON,
    }


def _build_spec(
    config: AutoregressiveConfig,
    upstream_config: Mapping[str, Any],
    arguments: Mapping[str, Any],
    names: dict[str, int],
) -> Spec:
    environment = upstream_config.get("env", {})
    vocab = Vocab(
        DEFAULT_TOKENIZER,
        num_speech_tokens=int(environment.get("MVC_NUM_SPEECH_TOKENS", 2048)),
        plan_tokens=environment.get("MVC_ENABLE_PLAN_TOKENS", "1") == "1",
    )
    if len(vocab) > config.backbone["vocab_size"]:
        raise ValueError(
            f"the model has vocab_size={config.backbone['vocab_size']}, but its tokenizer has {len(vocab)}"
        )
    options = {
        name: arguments[upstream_name]
        for upstream_name, name in _DATASET_OPTIONS.items()
        if arguments.get(upstream_name) is not None
    }
    stage = options.get("stage", arguments.get("stage", "auto"))
    tier = arguments.get("plan_tier") or "none"
    options |= {
        "stage": stage if stage == "auto" else int(stage),
        "cot_mode": (arguments.get("cot_mode") or "prose") if tier == "none" else tier,
        "levels": len(config.codebook_sizes),
    }
    speakers: dict[int, str | None] = dict.fromkeys(config.speakers)
    speakers |= {row: name for name, row in names.items()}
    sizes = tuple(config.codebook_sizes)
    return Spec.of("frames", vocab, codec="fish", codebook_sizes=sizes, speakers=speakers, options=options)


def _describe_weights(path: Path) -> dict[str, Any]:
    """Return the fields of config.json that describe the weights file `path`."""
    tensors = read_safetensors(path)
    sizes_by_dtype: Counter[str] = Counter()
    for tensor in tensors.values():
        sizes_by_dtype[str(tensor.dtype).replace("mlx.core", "torch")] += tensor.size
    with path.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    return {
        "n_tensors": len(tensors),
        "n_params": sizes_by_dtype.total(),
        "dtype_numel": dict(sizes_by_dtype),
        "weights_sha256": checksum,
        "weights_bytes": path.stat().st_size,
    }
