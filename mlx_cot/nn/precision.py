"""Mixed precision: bfloat16 weights and matrix products, and 4-bit or 8-bit quantization.

Trainable weights, norms and the residual stream stay float32, because bfloat16 would round away small updates.
This module replaces the classes of MLX's linear layers, which preserves their parameters and names.
"""

from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map_with_path

from mlx_cot.nn.ops import list_arrays
from mlx_cot.runtime import device

_GROUP_SIZE = 64
# Pythia's queries, keys and logits are so large that rounding changes their argmax.
_PRECISION_SENSITIVE_LAYERS = ("query_key_value", "backbone.head")


def cast_for_matmul(x: mx.array) -> mx.array:
    """Cast `x` to float32 on a CPU, where MLX multiplies other dtypes without BLAS, 20 to 45 times slower."""
    return x.astype(mx.float32) if device.is_cpu_device() else x


def multiply_in_bfloat16(model: nn.Module) -> None:
    """Make the linear layers of `model` compute in bfloat16, except the precision-sensitive ones."""
    for name, module in model.named_modules():
        if type(module) is nn.Linear and not _is_sensitive(name):
            module.__class__ = Bfloat16Linear


def cast_frozen_to_bfloat16(model: nn.Module) -> None:
    """Cast the frozen matrices of `model` to bfloat16, except the precision-sensitive ones."""
    _convert_matrices(model, mx.bfloat16, lambda name, trainable: not trainable and not _is_sensitive(name))
    match_layer_precision(model)


def cast_to_float32(model: nn.Module, only_trained: bool = False) -> None:
    """Cast the matrices of `model` to float32; with `only_trained`, only the trainable ones."""
    _convert_matrices(model, mx.float32, lambda _, trainable: trainable or not only_trained)
    for module in model.modules():
        if type(module) is Bfloat16Linear and module.weight.dtype == mx.float32:
            module.__class__ = nn.Linear  # type: ignore[assignment]


def quantize_frozen(stack: nn.Module, bits: int) -> None:
    """Quantize the frozen linear layers of `stack` to `bits`, if their input size is a multiple of the group size."""

    def should_convert(name: str, module: nn.Module) -> bool:
        if not isinstance(module, nn.Linear) or module.trainable_parameters() or _is_sensitive(name):
            return False
        return module.weight.shape[1] % _GROUP_SIZE == 0

    nn.quantize(stack, _GROUP_SIZE, bits, class_predicate=should_convert)
    match_layer_precision(stack)


def match_layer_precision(model: nn.Module) -> None:
    """Make each bfloat16 or quantized linear layer of `model` accept float32 inputs."""
    for module in model.modules():
        if type(module) is nn.QuantizedLinear:
            module.__class__ = QuantizedLinear
            module.freeze()
        elif type(module) is nn.Linear and module.weight.dtype == mx.bfloat16:
            module.__class__ = Bfloat16Linear


def evaluate_weights(model: nn.Module) -> None:
    """Evaluate the lazy weights of `model` one at a time, so that at most one is in memory in two dtypes."""
    for weight in list_arrays(model.parameters()):
        mx.eval(weight)


class Bfloat16Linear(nn.Linear):
    """A linear layer that rounds its weight to bfloat16 and accepts float32 inputs."""

    def __call__(self, x: mx.array) -> mx.array:
        weight = cast_for_matmul(_defer_until_input(self.weight, x).astype(mx.bfloat16))
        y = x.astype(weight.dtype) @ weight.T
        return y + self.bias.astype(y.dtype) if "bias" in self else y


class QuantizedLinear(nn.QuantizedLinear):
    """A quantized linear layer that accepts float32 inputs. On a CPU it dequantizes its weight to use BLAS."""

    def __call__(self, x: mx.array) -> mx.array:
        if not device.is_cpu_device():
            return super().__call__(x.astype(self.scales.dtype))
        quantization = {"group_size": self.group_size, "bits": self.bits, "mode": self.mode}
        weight = mx.dequantize(_defer_until_input(self.weight, x), self.scales, self.get("biases"), **quantization)
        y = cast_for_matmul(x) @ cast_for_matmul(weight).T
        return y + self.bias if "bias" in self else y


def _defer_until_input(weight: mx.array, x: mx.array) -> mx.array:
    """Schedule the conversion of `weight` after `x`. MLX would otherwise hold converted copies for all layers."""
    return mx.depends([weight], [mx.stop_gradient(x)])[0]


def _is_sensitive(name: str) -> bool:
    return any(part in name for part in _PRECISION_SENSITIVE_LAYERS)


def _convert_matrices(model: nn.Module, dtype: mx.Dtype, should_convert: Callable[[str, bool], bool]) -> None:
    """Lazily cast to `dtype` each matrix for which `should_convert(name, is_trainable)` is true."""
    trainable = dict(tree_flatten(model.trainable_parameters()))

    def convert_matrix(name: str, array: mx.array) -> mx.array:
        is_quantized = array.dtype == mx.uint32 or name.endswith((".scales", ".biases"))
        if array.ndim == 2 and not is_quantized and should_convert(name, name in trainable):
            return array.astype(dtype)
        return array

    model.update(tree_map_with_path(convert_matrix, model.parameters()))
