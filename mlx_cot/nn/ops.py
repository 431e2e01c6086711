"""Array helpers, and exponentials in their fastest form for each device.

On a CPU, exponentials cost a small model more time than its matrix products.
"""

import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_cot.runtime import device


def exp(x: mx.array) -> mx.array:
    return _exp_by_power(x) if device.is_cpu_device() else mx.exp(x)


def silu(x: mx.array) -> mx.array:
    return x * _sigmoid_by_power(x) if device.is_cpu_device() else nn.silu(x)


def _compute_power_of_e(x: mx.array) -> mx.array:
    return mx.power(math.e, x)  # on a CPU, over twice as fast as mx.exp


# Each gradient reuses the output, whereas MLX's built-in VJP would evaluate the power again.
_exp_by_power: Any = mx.custom_function(_compute_power_of_e)
_exp_by_power.vjp(lambda _, gradient, output: gradient * output)

_sigmoid_by_power: Any = mx.custom_function(lambda x: 1 / (1 + _compute_power_of_e(-x)))
_sigmoid_by_power.vjp(lambda _, gradient, output: gradient * output * (1 - output))


def list_arrays(tree: Any) -> list[mx.array]:
    """Return the leaves of a `tree` of parameters, gradients or optimizer state."""
    return list(dict(tree_flatten(tree)).values())
