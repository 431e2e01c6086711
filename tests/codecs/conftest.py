import gc

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten


@pytest.fixture(scope="session")
def random_weights():
    """Build a model from a fixed seed, and return its weights perturbed so that every layer affects the output."""

    def create_weights(build, scales):
        mx.random.seed(0)
        weights = {}
        for name, value in tree_flatten(build().parameters()):
            if name.endswith(scales):
                value = mx.random.uniform(0.5, 1, value.shape)
            elif name.endswith("bias"):  # small, or the codes would hardly depend on the audio
                value = 0.001 * mx.random.normal(value.shape)
            elif name.endswith(("weight_g", "original0")):
                value = mx.ones_like(value)
            elif not name.endswith("freqs_cis"):
                value = value + 0.02 * mx.random.normal(value.shape)
            weights[name] = value
        return weights

    return create_weights


@pytest.fixture(scope="session")
def measure_round_trip_peak():
    """Measure the peak bytes of encoding and decoding, excluding the weights."""

    def measure_peak(codec, samples):
        codec.encode(samples[:4000], 2)
        gc.collect()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        codec.decode(codec.encode(samples, 2))
        return mx.get_peak_memory() - before

    return measure_peak
