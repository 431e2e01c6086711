"""The CPU kernels match MLX's layers."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from mlx_cot.codecs import cpu_kernels as kernels


def sample_normal(*shape):
    return mx.array(np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32))


@pytest.mark.parametrize(("kernel", "reference"), [(kernels.elu, nn.elu), (kernels.gelu, nn.gelu)])
def test_activations(kernel, reference):
    x = mx.concatenate([mx.linspace(-30, 30, 6001), mx.array([-1e30, -1e4, 1e4, 1e30])])
    np.testing.assert_allclose(kernel(x), reference(x), atol=3e-6, rtol=1e-6)


def test_layer_norm():
    module, x = nn.LayerNorm(64), 5 + sample_normal(7, 64)
    module.weight, module.bias = sample_normal(64), sample_normal(1, 64)[0]
    expected = module(x)
    kernels.optimize_for_cpu(module)
    np.testing.assert_allclose(module(x), expected, atol=1e-5)


@pytest.mark.parametrize("is_cpu", [True, False])
def test_only_the_provided_model_is_optimized_and_only_on_a_cpu(monkeypatch, is_cpu):
    monkeypatch.setattr(kernels, "is_cpu_device", lambda: is_cpu)
    model = nn.Sequential(nn.LayerNorm(4))
    kernels.optimize_for_cpu(model)
    assert (type(model.layers[0]).__call__ is not nn.LayerNorm.__call__) == is_cpu


@pytest.mark.parametrize("length", [9, 500])
def test_attention(length):
    queries, keys, values = (
        10 * sample_normal(2, length, 8),
        sample_normal(2, length + 1, 8),
        sample_normal(3, length + 1, 8)[:2],
    )
    expected = mx.fast.scaled_dot_product_attention(queries[None], keys[None], values[None], scale=8**-0.5)[0]
    actual = kernels.compute_attention(queries, keys, values)
    np.testing.assert_allclose(kernels.split_heads(actual, 2), expected, atol=2e-5)


@pytest.mark.parametrize(("taps", "stride", "inputs"), [(1, 1, 3), (3, 1, 3), (3, 2, 3), (8, 4, 2), (10, 5, 1)])
@pytest.mark.parametrize("length", [20, 21, 23])
def test_convolutions(taps, stride, inputs, length):
    x, weight, bias = sample_normal(length, inputs), sample_normal(4, taps, inputs), sample_normal(4)
    expected = mx.conv1d(x[None], weight, stride)[0] + bias
    np.testing.assert_allclose(kernels.Convolution(weight, bias, stride)(x), expected, atol=1e-5)
