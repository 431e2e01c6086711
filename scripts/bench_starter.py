"""Generation speed of a model, as multiples of real time, and its time to first audio.

    python scripts/bench_starter.py [MODEL]

The texts are the bundled sample's 32 sentences. Times include the text front end, the think block and the plan, in a
process that has generated other texts before. Each figure is the median of three passes.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import mlx_cot as cot


def measure_seconds(function: Callable[[], object]) -> float:
    durations = []
    for _ in range(3):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="starter")
    generator = cot.Generator.load(parser.parse_args().model)
    texts = [json.loads(line)["prompt"] for line in Path(cot.SAMPLE).read_bytes().splitlines()]
    assert len(generator("This loads the codec.").samples)
    audio_seconds = sum(len(speech.codes) for speech in generator(texts)) / generator.model.spec.frame_rate

    for label, function in {
        "codes, one text at a time": lambda: [generator(text) for text in texts],
        "codes, in batches of 16": lambda: generator(texts),
        "codes and audio, in batches of 16": lambda: [speech.samples for speech in generator(texts)],
    }.items():
        print(f"{label}: {audio_seconds / measure_seconds(function):.1f}x real time", flush=True)
    seconds = measure_seconds(lambda: [next(generator.stream(text)).samples for text in texts])
    print(f"mean time to first audio: {seconds / len(texts):.2f} s")


if __name__ == "__main__":
    main()
