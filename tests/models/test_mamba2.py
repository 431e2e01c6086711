import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx.utils import tree_flatten
from support import require_module

from mlx_cot.nn.mamba2 import Mamba2Block, Mamba2Config, scan_sequence, scan_step


@settings(max_examples=25)
@given(st.integers(1, 200), st.integers(1, 2), st.sampled_from([0.01, 1, 100]), st.integers(0, 99))
def test_chunked_scan_matches_recurrence(length, groups, decay, seed):
    mx.random.seed(seed)
    x, B, C = (mx.random.normal((2, length, groups, *shape)) for shape in ((3, 4), (5,), (5,)))
    inputs = x, -decay * mx.random.uniform(shape=(2, length, groups, 3)), B, C
    state, outputs = mx.zeros((2, groups, 3, 4, 5)), []
    for position in range(length):
        y, state = scan_step(*(array[:, position : position + 1] for array in inputs), state)
        outputs.append(y)
    for actual, expected in zip(scan_sequence(*inputs), (mx.concatenate(outputs, axis=1), state), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize("length", [1, 10, 64, 300])
def test_block_matches_mlx_lm_values_and_gradients(length):
    family = require_module("mlx_lm.models.mamba2")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_heads": 4, "head_dim": 16, "state_size": 32}
    config = Mamba2Config(**sizes, time_step_limit=(0, 100))
    extra_config = {"model_type": "mamba2", "vocab_size": 1, "intermediate_size": 64, "time_step_rank": 1}
    upstream = family.ResidualBlock(
        family.ModelArgs.from_dict(vars(config) | extra_config | {"tie_word_embeddings": True}), 0
    )
    mx.random.seed(0)
    module, (x, cotangent) = Mamba2Block(config, 0), mx.random.normal((2, 2, length, 32))
    upstream.update(module.parameters())

    def compute_gradients(block):
        def compute_loss(weights, x):
            block.update(weights)
            return (block(x, None) * cotangent).sum()

        return dict(tree_flatten(mx.value_and_grad(compute_loss, argnums=(0, 1))(block.parameters(), x)))

    expected = compute_gradients(upstream)
    for name, actual in compute_gradients(module).items():
        np.testing.assert_allclose(actual, expected[name], atol=1e-4 * mx.abs(expected[name]).max().item() + 1e-6)


def test_depth_stack_matches_mlx_transformer_encoder():
    from mlx_cot.nn.heads import DepthModule

    module, upstream = DepthModule(8, [4, 4], width=128).stack, nn.TransformerEncoder(2, 128, 2, 256)
    upstream.load_weights(tree_flatten(module.parameters()))
    x = mx.random.normal((3, 5, 128))
    np.testing.assert_allclose(module(None, None, x), upstream(x, "causal"), atol=1e-5)
