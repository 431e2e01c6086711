"""Benchmark generation with the version of the package on the import path. See `bench_generation.py`.

python speaking.py SIZE BACKBONE
"""

import json
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import mlx_cot as cot
from mlx_cot.plan import PlanWord
from mlx_cot.training.trainer import Trainer

LEVELS = 10  # as the pretrained models have
FRAMES, MAX_SEQ_LEN = 33, 200  # a think block that never ends still leaves room for the frames
TEXT = "Come in and sit by the fire."
GENERATION_OPTIONS = {"plan": [PlanWord(8, 10, 4)] * len(TEXT.split()), "stop_threshold": 1}


def make_generator(size, backbone):
    rows = [json.loads(line) for line in Path(cot.SAMPLE).read_bytes().splitlines()]
    for row in rows:
        row["residual_codes"] = (row["residual_codes"] * 2)[: LEVELS - 1]
    data = cot.FrameDataset(rows, cot_mode="plan", max_seq_len=MAX_SEQ_LEN)
    with tempfile.TemporaryDirectory() as run_directory:
        Trainer(
            data, run_directory, model=size, backbone=backbone, steps=1, compile=False, batches={"batch_size": 1}
        ).run()
        return cot.Generator.load(run_directory)


def measure_call(function):
    """Call `function` for two seconds. Return its minimum seconds and its last result."""
    durations = []
    while sum(durations) < 2:
        started = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - started)
    return min(durations), result


def measure_frame_rate(generate, texts):
    """Return frames per second, subtracting a one-frame run, since the think block has an arbitrary length."""
    generate(texts, **GENERATION_OPTIONS, max_frames=2)  # builds the kernels
    (short, _), (long, speeches) = (
        measure_call(partial(generate, texts, **GENERATION_OPTIONS, max_frames=max_frames))
        for max_frames in (1, FRAMES)
    )
    return sum(len(speech.codes) - 1 for speech in speeches) / (long - short)


def main(size, backbone):
    warnings.simplefilter("ignore")  # generation stops at max_frames
    generate = make_generator(size, backbone)
    metrics = {"1": measure_frame_rate(lambda text, **options: [generate(text, **options)], TEXT)}
    if hasattr(generate, "stream"):
        metrics["16"] = measure_frame_rate(generate, [TEXT] * 16)
        assert len(next(generate.stream(TEXT, **GENERATION_OPTIONS)).samples)  # loads the codec
        metrics["first codes"], _ = measure_call(lambda: next(generate.stream(TEXT, **GENERATION_OPTIONS)))
        metrics["first sound"], _ = measure_call(lambda: next(generate.stream(TEXT, **GENERATION_OPTIONS)).samples)
    print(json.dumps(metrics))


if __name__ == "__main__":
    main(*sys.argv[1:])
