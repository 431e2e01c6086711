"""Option resolution: validating a Trainer's keywords, and applying the defaults that depend on the model and data."""

import dataclasses
import math
from typing import Any

import mlx.nn as nn
import mlx.optimizers as optimizers

from mlx_cot.batching.iterator import BatchIterator
from mlx_cot.datasets.dataset import Dataset
from mlx_cot.models.base import SpeechModel
from mlx_cot.models.checkpoints import needs_base
from mlx_cot.nn.ops import list_arrays
from mlx_cot.runtime.device import is_cpu_device
from mlx_cot.training.options import DEFAULT_STEPS, TrainOptions

DEFAULT_LORA_RANK = 16
DEFAULT_MAX_TOKENS = 2048
# The default learning rate is one of these, divided by the model's `hidden_size`.
_SCRATCH_RATE, _FINE_TUNING_RATE, _LANGUAGE_MODEL_RATE, _LORA_RATE = 0.64, 0.2, 0.1, 0.4

_BUILT_IN_MODEL_OPTIONS = (
    "backbone",
    "phonemes",
    "lora_rank",
    "freeze",
    "quantize",
    "plan_dropout",
    "prosody",
    "gradient_checkpointing",
    "memory",
)
_DEFAULT_OPTIMIZER_OPTIONS = (
    "learning_rate",
    "backbone_learning_rate",
    "warmup",
    "cooldown",
    "weight_decay",
    "adam_epsilon",
)


def parse_options(
    keywords: dict[str, Any], batch_options: dict[str, Any], model: Any, optimizer: optimizers.Optimizer | None
) -> TrainOptions:
    """Return `keywords` as options, raising for any that cannot apply to `model` or `optimizer`.

    Moves `epochs` from `batch_options` to `keywords`, in place.
    """
    if reserved := sorted(batch_options.keys() & {"rank", "world_size"}):
        raise ValueError(f"batches cannot set {reserved[0]}: the trainer takes it from mx.distributed")
    epochs = batch_options.pop("epochs", None)
    if epochs is not None and keywords.setdefault("epochs", epochs) != epochs:
        raise ValueError(f"epochs={keywords['epochs']} conflicts with batches={{'epochs': {epochs}}}: pass only one")
    options = TrainOptions.from_keywords(keywords)

    def reject_options(names: tuple[str, ...], reason: str) -> None:
        for name in names:
            if (value := getattr(options, name)) != getattr(TrainOptions, name):
                raise ValueError(f"{name}={value!r} {reason}")

    if optimizer is not None:
        reject_options(_DEFAULT_OPTIMIZER_OPTIONS, "applies only to the default optimizer: configure yours directly")
    if isinstance(model, nn.Module) and not isinstance(model, SpeechModel):
        if not callable(getattr(model, "losses", None)):
            raise TypeError(f"{type(model).__name__} needs a method losses(batch) that returns {{name: Loss}}")
        reject_options(_BUILT_IN_MODEL_OPTIONS, "applies only to the built-in models: omit it for a custom model")
    return options


def resolve_batch_options(data: Dataset, keywords: dict[str, Any], epochs: int | None) -> dict[str, Any]:
    """Return the keywords for `iterate_batches`. Every rank reads the same stream and takes its own batches from it."""
    keywords = keywords | {"epochs": epochs, "rank": 0, "world_size": 1}
    if not keywords.get("batch_size") and not keywords.get("max_tokens"):
        keywords["max_tokens"] = max(DEFAULT_MAX_TOKENS, int(data.lengths.max()))
    return keywords


def count_total_steps(options: TrainOptions, batches: BatchIterator, step: int, batches_per_step: int) -> int:
    """Return the run's last step, from `options.steps` or `options.epochs`. `batches` is positioned after `step`."""
    if options.epochs:
        batch_counts = [len(batches.schedule.plan(epoch).starts) for epoch in range(batches.epoch, options.epochs)]
        remaining_batches = sum(batch_counts) - batches.state_dict()["batch"] if batch_counts else 0
        return step + math.ceil(remaining_batches / batches_per_step)
    total_steps = options.steps or DEFAULT_STEPS
    if step > total_steps:
        raise ValueError(f"the run is already at step {step}, past steps={total_steps}: pass a larger --steps")
    return total_steps


def apply_defaults(options: TrainOptions, model: nn.Module, total_steps: int) -> TrainOptions:
    """Return `options` with the defaults that depend on `model` and on the run's length."""
    if isinstance(model, SpeechModel):
        options = _apply_model_defaults(options, model, total_steps)
    save_every = options.save_every or min(max(total_steps // 10, 20), 1000)
    return fill_missing_options(
        options,
        learning_rate=1e-3,
        warmup=min(max(total_steps // 20, 10), 1000),
        cooldown=0.4,
        weight_decay=0.01,
        adam_epsilon=1e-8,
        plan_dropout=0.3,
        dtype="float32",
        compile=not is_cpu_device(),  # on a CPU, it costs a minute of C++ compilation and gains about 10%
        save_every=save_every,
        validate_every=save_every,
    )


def fill_missing_options(options: TrainOptions, **defaults: Any) -> TrainOptions:
    """Return `options` with `defaults` for those that are None or empty."""
    missing = {name: value for name, value in defaults.items() if getattr(options, name) in (None, ())}
    return dataclasses.replace(options, **missing)


def validate_backbone_learning_rate(model: nn.Module, backbone_learning_rate: float) -> None:
    """Raise unless `model.backbone` has trainable parameters."""
    if not list_arrays(model.trainable_parameters().get("backbone", {})):
        raise ValueError(
            f"backbone_learning_rate={backbone_learning_rate} has no effect: "
            f"{type(model).__name__} has no trainable weights under the attribute `backbone`"
        )


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(module, nn.QuantizedLinear) for module in model.modules())


def _apply_model_defaults(options: TrainOptions, model: SpeechModel, total_steps: int) -> TrainOptions:
    if model.tuning and needs_base(model):
        options = fill_missing_options(options, **dataclasses.asdict(model.tuning))
    needs_adapters = is_quantized(model) or (options.quantize and not options.freeze)
    options = fill_missing_options(
        options, lora_rank=DEFAULT_LORA_RANK if needs_adapters or model.has_upstream_format else 0
    )
    if options.lora_rank or options.freeze:
        options = fill_missing_options(options, dtype="bfloat16")

    recipe = dict(model.recipe)
    if options.lora_rank or options.learning_rate is not None:
        # The recipe's two learning rates are for full fine-tuning, and are valid only as a pair.
        recipe.pop("learning_rate", None)
        recipe.pop("backbone_learning_rate", None)
    options = fill_missing_options(options, **recipe)

    if options.lora_rank:
        rate = _LORA_RATE
    elif model.base is None:
        rate = _SCRATCH_RATE
    else:
        rate = _LANGUAGE_MODEL_RATE if model.base.is_language_model else _FINE_TUNING_RATE
    rate *= model.get_learning_rate_factor(total_steps)
    options = dataclasses.replace(options, prosody=options.prosody or model.config.prosody)
    return fill_missing_options(
        options, learning_rate=rate / model.hidden_size, plan_dropout=model.statistics.plan_dropout
    )
