"""Training options: the keywords of `Trainer` and the flags of `train`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from mlx_cot.options import Options, option

DEFAULT_STEPS = 1000


@dataclass(frozen=True, kw_only=True)
class TrainOptions(Options):
    """An option left as None is resolved from the model, the data or the machine, or inherited by a resumed run."""

    model: str | None = option(
        None,
        "tiny, small (the default), base or large from scratch (also as scratch:SIZE); starter; a language model; a "
        "pretrained TTS model; or a run",
    )
    backbone: Literal["duration", "mamba2", "transformer"] | None = option(
        None, "for a model from scratch (default: duration if the rows have word times, else transformer)"
    )
    phonemes: str | None = option(
        None, "duration backbone: an espeak-ng language, or none to read letters (default: en-us for English text)"
    )
    lora_rank: int | None = option(None, "LoRA rank; 0 trains all weights (default: 16 for a pretrained TTS model)")
    freeze: Sequence[str] = option((), "modules of the base model to freeze, such as backbone")
    quantize: Literal[4, 8] | None = option(None, "quantize the frozen layers to this many bits")
    steps: int | None = option(
        None, f"total optimizer steps (default: {DEFAULT_STEPS}; duration: from the corpus size)", low=1
    )
    epochs: int | None = option(None, "total passes over the data, instead of steps", low=1)
    accumulate: int = option(1, "gradient accumulation: batches per rank in each step", low=1)
    learning_rate: float | None = option(None, "peak rate (default: from the model's width or its training recipe)")
    backbone_learning_rate: float | None = option(None, "peak rate of the backbone (default: --learning-rate)")
    warmup: int | None = option(None, "linear warmup steps (default: 5% of the steps, from 10 to 1000)")
    cooldown: float | None = option(None, "final fraction of the steps, with linear decay to 0 (default: 0.4)", high=1)
    weight_decay: float | None = option(None, "AdamW weight decay, of matrices only (default: 0.01, or the recipe's)")
    adam_epsilon: float | None = option(None, "AdamW epsilon (default: 1e-8, or the recipe's)", low=1e-30)
    clip: float = option(1.0, "maximum gradient norm; 0 disables clipping")
    plan_dropout: float | None = option(
        None, "fraction of rows whose frames get no plan bins (default: 0.3; duration: 0)", high=1
    )
    prosody: bool = option(False, "condition on prosody_vec, which generation then requires")
    dtype: Literal["float32", "bfloat16"] | None = option(
        None, "dtype of matrix products and frozen weights (default: bfloat16 if any are frozen, else float32)"
    )
    memory: float | None = option(
        None, "limit in GB (default: 90% of a Mac's working set, or of free memory)", low=0.01
    )
    gradient_checkpointing: bool | None = option(None, "recompute activations to save memory (default: if needed)")
    compile: bool | None = option(None, "compile the step for as many batch shapes as fit (default: on a GPU)")
    validation_fraction: float | None = option(
        None, "fraction of rows held out (default: 2%, at most 500 rows; 0 for fewer than 200 rows)", high=0.99
    )
    validate_every: int | None = option(None, "steps between validations (default: --save-every)", low=1)
    save_every: int | None = option(None, "steps between checkpoints (default: 10% of the run, from 20 to 1000)", low=1)
    keep: int = option(2, "number of latest checkpoints to keep, in addition to the best", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps and self.epochs:
            raise ValueError(f"pass steps or epochs, not both: got steps={self.steps} and epochs={self.epochs}")
