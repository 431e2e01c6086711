"""Parameter-efficient fine-tuning: LoRA, freezing, and bfloat16 or quantized base weights.

Loading a checkpoint repeats the same steps to rebuild the model.
"""

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from mlx_cot.errors import import_extra
from mlx_cot.models.base import SpeechModel
from mlx_cot.models.config import FineTuningConfig, ModelConfig
from mlx_cot.nn import precision
from mlx_cot.nn.embeddings import ResizableEmbedding, merge_added_rows

LORA_SCALE = 2.0


def apply_fine_tuning(model: SpeechModel, tuning: FineTuningConfig, config: ModelConfig) -> None:
    """Freeze and adapt `model` as `tuning` specifies, and extend it to `config`. New parameters are trainable."""
    if tuning.has_frozen_weights and not (model.tuning and model.tuning.has_frozen_weights):
        _freeze_base(model, tuning)
    model.resize_to_config(config)
    model.tuning = tuning
    for table in model.modules():
        if isinstance(table, ResizableEmbedding) and "weight" in table.trainable_parameters():
            table.merge_added_rows()
    precision.cast_to_float32(model, only_trained=tuning.dtype == "bfloat16")


def merge_adapters(model: SpeechModel) -> None:
    """Merge LoRA adapters and added embedding rows into the weights of `model`, then dequantize and unfreeze it."""
    adapters = [(name, layer.fuse(dequantize=True)) for name, layer in model.named_modules() if "lora_a" in layer]
    if adapters:
        model.update_modules(tree_unflatten(adapters))
    dequantized = [(name, _dequantize_layer(layer)) for name, layer in model.named_modules() if "scales" in layer]
    if dequantized:
        model.update_modules(tree_unflatten(dequantized))
    merge_added_rows(model)
    model.unfreeze()
    model.tuning = None


def _freeze_base(model: SpeechModel, tuning: FineTuningConfig) -> None:
    assert model.base
    prefix = "backbone" if model.base.is_language_model else ""
    base_modules = {name: module for name, module in model.named_modules() if _is_under_prefix(name, prefix)}
    for name in tuning.freeze:
        if not name or name not in base_modules:
            module_names = ", ".join(sorted(part for part in base_modules if part and part.count(".") < 2))
            raise ValueError(
                f"cannot freeze {name!r}: expected one of the base model's modules ({module_names}) or a submodule"
            )
    for name in (prefix,) if tuning.lora_rank else tuning.freeze:
        base_modules[name].freeze()
    model.unfreeze(keys="added")

    if tuning.dtype == "bfloat16":
        precision.cast_frozen_to_bfloat16(model)
    for stack_name, stack in model.stacks.items():
        if tuning.quantize:
            precision.quantize_frozen(stack, tuning.quantize)
        if tuning.lora_rank and stack_name in base_modules:
            _add_adapters(stack, stack_name, tuning)
    if not tree_flatten(model.trainable_parameters()):
        raise ValueError(f"freeze={list(tuning.freeze)} leaves no trainable parameters")


def _add_adapters(stack: nn.Module, stack_name: str, tuning: FineTuningConfig) -> None:
    lora = import_extra("mlx_lm.tuner.lora", "train").LoRALinear
    adapters = [
        (name, lora.from_base(layer, r=tuning.lora_rank, scale=LORA_SCALE))
        for name, layer in stack.named_modules()
        if isinstance(layer, nn.Linear | nn.QuantizedLinear)
        and not any(_is_under_prefix(f"{stack_name}.{name}", frozen) for frozen in tuning.freeze)
    ]
    if adapters:
        stack.update_modules(tree_unflatten(adapters))


def _dequantize_layer(layer: nn.QuantizedLinear) -> nn.Linear:
    quantization = {"group_size": layer.group_size, "bits": layer.bits, "mode": layer.mode}
    weight = mx.dequantize(layer.weight, layer.scales, layer.get("biases"), **quantization)
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias="bias" in layer)
    linear.update({"weight": weight} | ({"bias": layer.bias} if "bias" in layer else {}))
    return linear


def _is_under_prefix(name: str, prefix: str) -> bool:
    return not prefix or name == prefix or name.startswith(f"{prefix}.")
