"""Peak resident memory of the commands in docs/your-voice.md, at the real model shapes with random weights.

    python scripts/bench_memory.py SHARED DIRECTORY RECORDINGS [COMMAND ...] [--model NAME] [--flags="..."]

SHARED has `make_checkpoint.py` and `data/checkpoints`, which give the models' small files and real shapes. The weights,
12 GB, are written once to DIRECTORY. RECORDINGS is a directory of speech without transcripts, so that `prepare` loads
the codec, Whisper and the aligner; its first file is also the reference voice.

Each command runs in its own process. Without Metal, that process gets the uncapped buffer cache and the recommended
working set of a 16 GB Mac. A CPU needs minutes for one batch, so each command gets a single full batch: `train` takes
one step, and generation stops after `--max-frames`. On Linux, `--skip-matmul` also replaces BLAS's matrix product
with one that writes zeros. MLX allocates the same buffers, in a fraction of the time.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import numpy as np
from benchmarks.random_models import write_codec, write_model

import mlx_cot as cot
from mlx_cot.corpus.rows import dialogue_row, speech_row

COMMANDS = ["prepare", "train", "export", "generate", "evaluate"]
TEXT = "The kettle is on, so come in and sit down."
LAUNCHER = """
import sys
import mlx.core as mx

if not mx.metal.is_available():
    mx.set_cache_limit(2**36)
    mx.metal.is_available = lambda: True
    mx.device_info = lambda *_: {"max_recommended_working_set_size": 2**35 // 3}
from mlx_cot.__main__ import main

status = main(sys.argv[1:])
print(f"MLX peak without its cache: {mx.get_peak_memory() / 1e9:.2f} GB", file=sys.stderr)
sys.exit(status)
"""
ZERO_MATMUL = """
void cblas_sgemm(int order, int transpose_a, int transpose_b, int m, int n, int k, float alpha,
                 float *a, int lda, float *b, int ldb, float beta, float *c, int ldc) {
    for (long row = 0; row < m; row++) __builtin_memset(c + row * ldc, 0, n * sizeof(float));
}
"""


def build_zero_matmul(directory):
    """Compile ZERO_MATMUL and return the path of the shared library."""
    library = directory / "zero_matmul.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, "-xc", "-"], input=ZERO_MATMUL, text=True, check=True)
    return str(library)


def write_corpus(path, model_directory, row_count, frame_count):
    """Write rows of `frame_count` random frames. A dialogue row has a reference voice of 8 seconds."""
    model, rng = cot.load_model(model_directory, lazy=True), np.random.default_rng(0)
    with path.open("w") as file:
        for index in range(row_count):
            codes, voice = (rng.integers(1024, size=(count, len(model.code_counts))) for count in (frame_count, 100))
            text = f"{TEXT} {index:02d}"
            if model.spec.plan is None:
                row = dialogue_row([("assistant", text, codes)], voice)
            else:
                plan = [{"pitch_bin": 8, "dur_bin": 8, "energy_bin": 3, "dur_frames": 8}] * len(text.split())
                row = speech_row(text, codes, reasoning="Warmly.", plan=plan)
            print(json.dumps(row), file=file)
    return path


def make_arguments(command, options, model, work_directory):
    run = options.directory / f"run-{options.model}"
    match command:
        case "prepare":
            return [options.recordings, "--speaker", "me", "--layout", "dialogue", "--out", work_directory / "o.jsonl"]
        case "train":
            shutil.rmtree(run, ignore_errors=True)
            corpus = write_corpus(work_directory / "rows.jsonl", model, options.train_rows, options.train_frames)
            return [corpus, "--model", model, "--steps", 1, "--out", run]
        case "export":
            return [run, "--out", work_directory / "export"]
        case "generate":
            output = ["--wav", work_directory / "speech.wav", "--out", work_directory / "speech.jsonl"]
            voice = min(options.recordings.iterdir())
            return [model, "--text", TEXT, "--voice", voice, "--max-frames", options.max_frames, *output]
        case "evaluate":
            corpus = write_corpus(work_directory / "rows.jsonl", model, row_count=16, frame_count=25)
            return [model, run, corpus, "--max-frames", options.max_frames, "--html", work_directory / "report.html"]


def measure_peak_rss(arguments, environment):
    """Run an mlx-cot command and return its peak resident bytes."""
    process = subprocess.Popen([sys.executable, "-c", LAUNCHER, *map(str, arguments)], env=os.environ | environment)
    _, status, usage = os.wait4(process.pid, 0)
    if exit_code := os.waitstatus_to_exitcode(status):
        raise SystemExit(f"{arguments[0]} exited with status {exit_code}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("shared", "directory", "recordings"):
        parser.add_argument(name, type=Path)
    parser.add_argument("commands", nargs="*", choices=COMMANDS, help="export and evaluate use the run of train")
    parser.add_argument("--model", default="moss-realtime", choices=["moss-realtime", "mamba-cot-pure"])
    parser.add_argument("--max-frames", type=int, default=2)
    parser.add_argument("--train-rows", type=int, default=6)
    parser.add_argument("--train-frames", type=int, default=125, help="the frame count of each training row")
    parser.add_argument("--skip-matmul", action="store_true")
    parser.add_argument("--flags", type=shlex.split, default=[], help="additional flags for the commands")
    options = parser.parse_args()

    commands = options.commands or COMMANDS
    model, codec = options.directory / options.model, options.directory / "codec"
    if not model.exists():
        write_model(options.shared, model, options.model)
    if not codec.exists() and not {"train", "export"}.issuperset(commands):
        write_codec(codec)
    mx.clear_cache()
    for command in commands:
        with tempfile.TemporaryDirectory(dir=options.directory) as work_directory:
            arguments = make_arguments(command, options, model, Path(work_directory))
            environment = {"MLX_COT_MOSS_WEIGHTS": str(codec), "MLX_COT_CACHE": f"{work_directory}/cache"}
            if options.skip_matmul:
                environment["LD_PRELOAD"] = build_zero_matmul(Path(work_directory))
            peak_bytes = measure_peak_rss([command, *arguments, *options.flags], environment)
        print(f"{command}: peak RSS {peak_bytes / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
