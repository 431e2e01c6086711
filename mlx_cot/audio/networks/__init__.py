"""mlx-audio's Whisper and wav2vec2, loaded from checkpoints in transformers' format."""

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten


def load_float32_weights(model: nn.Module, weights: dict[str, mx.array]) -> None:
    """Move the parameters of `model` out of `weights`, as float32. Tensors that `model` does not use are ignored.

    Raises KeyError for a missing tensor and ValueError for a wrong shape.
    """
    parameters = []
    for name in list(dict(tree_flatten(model.parameters()))):
        parameters.append((name, weights.pop(name).astype(mx.float32)))
        mx.eval(parameters[-1][1])  # one at a time, so that a half-precision file is never held twice
    model.load_weights(parameters)
    model.eval()
