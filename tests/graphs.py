"""Checks on MLX computations for faults that MLX itself does not report."""

from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten


def enable_bounds_checks(monkeypatch):
    """Raise `IndexError` when an uncompiled gather has an index outside [0, size), which MLX would read anyway."""
    get_item, take_along_axis = mx.array.__getitem__, mx.take_along_axis

    def check_bounds(indices, size):
        try:
            values = np.array(indices.tolist())
        except ValueError:  # values cannot be read while a function is traced
            return
        if values.size and not 0 <= values.min() <= values.max() < size:
            raise IndexError(f"indices from {values.min()} to {values.max()} for an axis of size {size}")

    def get_item_checked(array, key):
        keys = [item for item in (key if isinstance(key, tuple) else (key,)) if item is not None]
        axis = 0
        for item in keys:
            if isinstance(item, mx.array):
                check_bounds(item, array.shape[axis])
            axis += array.ndim - len(keys) + 1 if item is Ellipsis else 1
        return get_item(array, key)

    def take_along_axis_checked(array, indices, axis):
        check_bounds(indices, array.shape[axis])
        return take_along_axis(array, indices, axis)

    monkeypatch.setattr(mx.array, "__getitem__", get_item_checked)
    monkeypatch.setattr(mx, "take_along_axis", take_along_axis_checked)


class InlinedCustomFunction:
    """A scalar `mx.custom_function` from ordinary primitives, since MLX cannot export the real one."""

    def __init__(self, forward):
        self._forward = forward

    def vjp(self, backward):
        self._backward = backward

    def __call__(self, *primals):
        constants = tuple(map(mx.stop_gradient, primals))
        output = self._forward(*constants)
        gradients = self._backward(constants, mx.ones_like(output), output)
        terms = zip(primals, constants, gradients, strict=True)
        return output + sum(((primal - constant) * gradient).sum() for primal, constant, gradient in terms)


def find_zero_size_primitives(model, batch):
    """The primitives that read or write a zero-size array in the loss and gradient graph that a GPU would run."""
    parameters, nodes = model.trainable_parameters(), []

    def compute_loss(arrays):
        return sum(loss.mean() for loss in model.losses(arrays, mx.random.key(0)).values())

    def compute_outputs(**arrays):
        loss, gradients = nn.value_and_grad(model, compute_loss)(arrays)
        return [loss, *dict(tree_flatten(gradients)).values()]

    model.train()
    with (
        patch.object(mx, "custom_function", InlinedCustomFunction),
        patch("mlx_cot.runtime.device.is_cpu_device", lambda: False),
    ):
        mx.export_function(nodes.append, compute_outputs, **model.prepare_batch(batch))
    model.update(parameters)  # tracing leaves placeholders in the model
    model.eval()
    primitives = [node for node in nodes if node["type"] == "primitive"]
    assert primitives
    return [node["name"] for node in primitives if any(0 in shape for _, shape, _ in node["inputs"] + node["outputs"])]
