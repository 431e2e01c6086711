"""Training throughput and memory, compared with an earlier version and with the same model in PyTorch.

    python scripts/bench_training.py CORPUS.jsonl [--earlier CHECKOUT] [--torch] [--model small] [--steps 8]

The corpus must have Fish codes and plans. Each implementation runs in its own process, with the default tokenizer in
`full` mode. Both mlx-cot versions run `train` with the same flags, and results come from its metrics. Token counts
exclude padding. The first two steps compile kernels and are excluded; tracing later shapes is included.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

WARMUP_STEPS = 2


def run_training(checkout, backbone, arguments):
    """Run `train` from `checkout` and return the metrics of each step."""
    flags = ["--model", arguments.model, "--backbone", backbone, "--steps", str(WARMUP_STEPS + arguments.steps)]
    flags += ["--codec", "fish", "--cot-mode", "full", "--validation-fraction", "0", *arguments.flags.split()]
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "mlx_cot.train", str(arguments.corpus.resolve()), "--out", directory, *flags]
        subprocess.run(command, cwd=checkout, env=os.environ | {"PYTHONPATH": str(checkout)}, check=True)
        return [json.loads(line) for line in Path(directory, "metrics.jsonl").read_text().splitlines()]


def run_torch_training(backbone, arguments):
    script = Path(__file__).with_name("benchmarks") / "torch_training.py"
    flags = [str(arguments.corpus), arguments.model, backbone, str(WARMUP_STEPS + arguments.steps)]
    return [json.loads(line) for line in subprocess.check_output([sys.executable, script, *flags]).splitlines()]


def summarize_steps(steps):
    """Return tokens per second after the warm-up, and peak memory in GB."""
    timed = steps[WARMUP_STEPS:]
    seconds = sum(step["tokens"] / step["tokens_per_second"] for step in timed)
    return sum(step["tokens"] for step in timed) / seconds, max(step["peak_memory_bytes"] for step in steps) / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--earlier", type=Path, help="a checkout of another version")
    parser.add_argument("--torch", action="store_true", help="also time transformers' Llama and Mamba-2")
    parser.add_argument("--model", default="small")
    parser.add_argument("--backbones", nargs="+", default=["transformer", "mamba2"])
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--flags", default="", help="additional flags for train, in one string")
    arguments = parser.parse_args()

    for backbone in arguments.backbones:
        results = {"current": summarize_steps(run_training(Path(__file__).resolve().parents[1], backbone, arguments))}
        if arguments.earlier:
            results["earlier"] = summarize_steps(run_training(arguments.earlier.resolve(), backbone, arguments))
        if arguments.torch:
            results["torch"] = summarize_steps(run_torch_training(backbone, arguments))
        for implementation, (speed, peak) in results.items():
            ratio = results["current"][0] / speed
            print(
                f"{backbone:12} {implementation:8} {speed:8.0f} tokens/s {peak:6.2f} GB   speedup {ratio:.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
