"""Migration of format 1 checkpoints to the current format. A migrated model computes the same outputs."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_cot.codecs import Codec
from mlx_cot.datasets.spec import Spec
from mlx_cot.tokenization.vocab import Vocab

_NON_OPTION_KEYS = ("layout", "rows", "contents", "vocabulary", "codec")


def rename_format_1_weights(arrays: dict[str, mx.array]) -> dict[str, mx.array]:
    """Return `arrays` under their current parameter names."""
    return {re.sub(r"^backbone\.(layers|norm)\.", r"backbone.stack.\1.", name): array for name, array in arrays.items()}


def migrate_format_1_state(state: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Convert `state`, the `state.json` of the checkpoint in `directory`, to the current format."""
    model, statistics = state["model"], state["habits"]
    backbone = model["backbone"]
    if backbone["model_type"] == "mamba2":
        backbone = backbone | {"gated_norm_epsilon": backbone["layer_norm_epsilon"]}
    model_state = {
        "family": "utterance",
        "config": {
            "backbone": backbone,
            "depth": {"width": model["depth_width"], "layers": model["depth_layers"]},
            "text_on_frames": True,
            **{name: model[name] for name in ("codebook_sizes", "speakers", "plan", "prosody")},
        },
        "spec": _build_spec(state, directory).to_json(),
        "statistics": {
            "word_share": statistics["word_share"],
            "usual_speaker": statistics["usual_speaker"],
            "plan_dropout": model["plan_dropout"],
        },
        "base": None,
        "tuning": None,
    }
    retained = {name: state[name] for name in ("step", "options", "batches_per_step", "iterator", "seed", "notes")}
    retained["options"] = retained["options"] | {"lora_rank": 0, "cooldown": 0, "adam_epsilon": 1e-8}
    return retained | {
        "model": model_state,
        "best": _find_best_checkpoint(directory.parent),
        "validation": None,
        "optimizer": "AdamW",
    }


def migrate_model_config(model_state: dict[str, Any]) -> dict[str, Any]:
    """Return the config of `model_state`, with `plan_leaks_stop` set if the weights descend from format 1.

    Release 0.2 resumed and fine-tuned such models, and wrote them in format 2 with only `text_on_frames` to mark them.
    """
    config = model_state["config"]
    if model_state["family"] == "utterance" and config.get("text_on_frames"):
        return {"plan_leaks_stop": True} | config
    return config


def _build_spec(state: dict[str, Any], directory: Path) -> Spec:
    model, statistics, data = state["model"], state["habits"], state["iterator"]["data"]
    # Of a mixture's sources, the model was made for the first with its think mode.
    source = next(source for source in data.get("sources", [data]) if source["cot_mode"] == statistics["cot_mode"])
    return Spec.of(
        {"aligned": "frames"}.get(model["layout"], model["layout"]),
        Vocab.load(directory / "vocab"),
        codec=statistics["codec"] and Codec.from_json(statistics["codec"]),
        codebook_sizes=tuple(model["codebook_sizes"]),
        speakers=dict.fromkeys(model["speakers"]),
        options={name: value for name, value in source.items() if name not in _NON_OPTION_KEYS},
        extra_keys=["prosody_vecs"] if model["prosody"] else [],
    )


def _find_best_checkpoint(run: Path) -> dict[str, Any] | None:
    """Return the step and loss of the remaining checkpoint of `run` with the lowest validation loss, if any."""
    losses = {}
    with suppress(OSError, ValueError), open(run / "metrics.jsonl") as lines:  # the last line may be truncated
        for record in map(json.loads, lines):
            if "validation_loss" in record and (run / f"checkpoint-{record['step']:06d}").exists():
                losses[record["step"]] = record["validation_loss"]
    if not losses:
        return None
    step = min(losses, key=losses.__getitem__)
    return {"step": step, "loss": losses[step]}
