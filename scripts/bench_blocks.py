"""Benchmark the forward and backward pass of one Mamba-2 block against mlx-lm's, compiled, with equal weights.

Each speedup is printed with its upper bound: the speedup of the two projections alone.

python scripts/bench_blocks.py [--widths 256 768 2048] [--lengths 128 512 2048]
"""

import argparse
import time

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models import mamba2

from mlx_cot.nn.mamba2 import Mamba2Block, Mamba2Config

MIN_SECONDS = 1  # each block runs for at least this long; the minimum time is reported


def make_blocks(width):
    config = Mamba2Config(hidden_size=width, num_hidden_layers=1, num_heads=width // 32, time_step_limit=(0, 100))
    extra_config = {"model_type": "mamba2", "vocab_size": 1, "intermediate_size": 2 * width, "time_step_rank": 1}
    upstream_block = mamba2.ResidualBlock(
        mamba2.ModelArgs.from_dict(vars(config) | extra_config | {"tie_word_embeddings": True}), 0
    )
    block = Mamba2Block(config, 0)
    upstream_block.update(block.parameters())
    return block, upstream_block


class Projections(nn.Module):
    """Only a block's two linear projections: a lower bound on its time."""

    def __init__(self, mixer):
        super().__init__()
        self.in_proj, self.out_proj = mixer.in_proj, mixer.out_proj

    def __call__(self, x, _):
        return self.out_proj(self.in_proj(x)[..., : self.out_proj.weight.shape[1]])


def measure_block(block, x, cotangent):
    """Return the minimum seconds, the peak bytes, and a dict of the output and all gradients."""

    def compute_loss(weights, x):
        block.update(weights)
        y = block(x, None)
        return (y * cotangent).sum(), y

    step, weights, durations = mx.compile(mx.value_and_grad(compute_loss, argnums=(0, 1))), block.parameters(), []
    mx.eval(weights, x, cotangent)
    mx.reset_peak_memory()
    baseline_bytes = mx.get_active_memory()
    while len(durations) < 2 or sum(durations[1:]) < MIN_SECONDS:
        results, start_time = None, time.perf_counter()
        mx.eval(results := step(weights, x))
        durations.append(time.perf_counter() - start_time)
    peak = mx.get_peak_memory() - baseline_bytes
    (_, y), gradients = results
    block.update(weights)
    return min(durations), peak, {"output": y, **dict(tree_flatten(gradients))}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--widths", type=int, nargs="+", default=[256, 768, 2048])
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 512, 2048])
    arguments = parser.parse_args()
    for width in arguments.widths:
        blocks = make_blocks(width)
        for length in arguments.lengths:
            inputs = mx.random.normal((2, 1, length, width))
            (seconds, peak_bytes, actual), (upstream_seconds, upstream_peak_bytes, expected) = (
                measure_block(block, *inputs) for block in blocks
            )
            error = max(float(abs(actual[name] - array).max() / abs(array).max()) for name, array in expected.items())
            projection_seconds, _, _ = measure_block(Projections(blocks[0].mixer), *inputs)
            speedup = f"{upstream_seconds / seconds:.2f}x of {upstream_seconds / projection_seconds:.2f}x"
            speed = f"{1000 * seconds:5.0f} ms vs. {1000 * upstream_seconds:5.0f}, {speedup}"
            memory = f"{peak_bytes / 1e6:5.0f} MB vs. {upstream_peak_bytes / 1e6:5.0f}"
            print(f"width {width:4} length {length:4}: {speed}, {memory}, max error {error:.0e}", flush=True)


if __name__ == "__main__":
    main()
