"""Generation throughput, compared with an earlier version and with mlx-lm decoding the backbone alone.

    python scripts/bench_generation.py [--earlier CHECKOUT] [--models small base]

Each version builds its own model from the same flags, trains it for one step on the bundled sample (as 10 Mimi levels,
default tokenizer), and generates from a fixed plan with default sampling up to the frame limit. Throughput excludes the
text and the think block; the latencies include them. A version without batching has one throughput for both sizes.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import mlx.core as mx
from mlx_lm.models import cache, llama, mamba2

from mlx_cot.nn.backbone import SIZES, make_backbone_config

SCRIPTS_DIRECTORY = Path(__file__).resolve().parent
MAMBA_DEFAULTS = {"intermediate_size": 0, "layer_norm_epsilon": 1e-5, "conv_kernel": 4, "n_groups": 1}
MAMBA_DEFAULTS |= {"use_bias": False, "use_conv_bias": True, "time_step_limit": (0, 1e9), "time_step_rank": 1}


def measure_generation(checkout, size, backbone):
    command = [sys.executable, SCRIPTS_DIRECTORY / "benchmarks" / "speaking.py", size, backbone]
    return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(checkout)}))


def measure_backbone(size, backbone, batch_size, steps=16):
    """Return positions per second for a batch of `batch_size`, with a minimal head and greedy decoding."""
    config = make_backbone_config(backbone, SIZES[size], vocab_size=8)
    family, config = (llama, config) if backbone == "transformer" else (mamba2, MAMBA_DEFAULTS | config)
    model = family.Model(family.ModelArgs.from_dict(config))
    prompt_cache = cache.make_prompt_cache(model)
    tokens = model(mx.zeros((batch_size, 32), mx.int32), cache=prompt_cache)[:, -1:].argmax(-1)
    mx.eval(model(tokens, cache=prompt_cache))
    start_time = time.perf_counter()
    for _ in range(steps):
        tokens = model(tokens, cache=prompt_cache).argmax(-1)
        mx.async_eval(tokens)
    mx.eval(tokens)
    return batch_size * steps / (time.perf_counter() - start_time)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--earlier", type=Path, help="a checkout of another version")
    parser.add_argument("--models", nargs="+", default=["small", "base"])
    parser.add_argument("--backbones", nargs="+", default=["transformer", "mamba2"])
    arguments = parser.parse_args()

    for size in arguments.models:
        for backbone in arguments.backbones:
            current = measure_generation(SCRIPTS_DIRECTORY.parent, size, backbone)
            earlier = arguments.earlier and measure_generation(arguments.earlier.resolve(), size, backbone)["1"]
            for batch_size in (1, 16):
                line = f"{size:6} {backbone:12} {batch_size:2} texts: {current[str(batch_size)]:7.1f} frames/s"
                line += f", earlier {earlier:6.1f} ({current[str(batch_size)] / earlier:.1f}x)" if earlier else ""
                print(f"{line}, backbone only {measure_backbone(size, backbone, batch_size):7.1f}")
            print(
                f"  time to first codes {current['first codes']:.2f} s, to first audio {current['first sound']:.2f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
