"""What a checkpoint says about its training: its settings, its seed and the audio that it saw."""

from typing import Any, NamedTuple

from mlx_cot.models.base import SpeechModel
from mlx_cot.models.checkpoints import Checkpoint
from mlx_cot.runtime.hashing import compute_digest

# These change how a run is executed or recorded, and not what it learns.
_OPERATIONAL_OPTIONS = ("memory", "compile", "gradient_checkpointing", "save_every", "validate_every", "keep")
_DATA_HASHES = ("contents", "speakers", "vocabulary")


class RunDescription(NamedTuple):
    """How a model was trained.

    Attributes:
        settings: Its step, options and data, without the seed. Empty for a model that is not a run's checkpoint.
        audio_hours: The audio in all its batches, repetitions included.
        loss_key: Equal for models whose losses on the same rows compare.
    """

    settings: dict[str, Any]
    seed: int | None
    audio_hours: float | None
    loss_key: str


def describe_run(model: SpeechModel, checkpoint: Checkpoint | None) -> RunDescription:
    spec, state = model.spec, checkpoint.state if checkpoint else {}
    options = {name: value for name, value in spec.options.items() if name not in ("cfg_dropout", "min_plan_coverage")}
    loss_key = compute_digest(model.family, spec.vocab.fingerprint, spec.codec_name, spec.codebook_sizes, options)
    if "iterator" not in state or "options" not in state:
        return RunDescription({}, None, None, loss_key)
    iterator = state["iterator"]
    settings = {"step": state["step"], **state["options"], **iterator["data"], **iterator["options"]}
    settings["batches_per_step"] = state.get("batches_per_step")
    for name in (*_OPERATIONAL_OPTIONS, "seed"):
        settings.pop(name, None)
    frames = state.get("trained_frames")
    hours = frames / spec.frame_rate / 3600 if frames is not None and spec.frame_rate else None
    return RunDescription(settings, iterator["options"].get("seed"), hours, loss_key)


def list_differing_settings(runs: list[RunDescription]) -> list[str]:
    """Return the names of the settings in which `runs` differ. Hashes are listed only if nothing else explains them."""
    known = [run.settings for run in runs if run.settings]
    names = dict.fromkeys(name for settings in known for name in settings)
    differing = [name for name in names if any(settings.get(name) != known[0].get(name) for settings in known)]
    return [name for name in differing if name not in _DATA_HASHES] or differing
