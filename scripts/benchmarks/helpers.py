"""Benchmark `mlx_cot.utils`, against the utils.py of f5-tts-mlx if its directory is given.

Both get the same inputs, and every result is evaluated. In the NumPy cases, mlx_cot gets NumPy lengths and the
reference, which does not accept them, a prebuilt mx.array. fetch_from_hub is skipped: it would time the network.
"""

import argparse
import importlib.util
import random
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_cot import utils

type Case = tuple[str, str, tuple[Any, ...]]  # helper, size, arguments

ENGLISH = "She sells sea shells by the shore, and the shells that she sells are surely worth a second look. "
CHINESE = "今天天气很好，我们一起去银行旁边的公园散步吧。"
ROUNDS, SECONDS_PER_ROUND = 7, 0.02


def make_chinese_rows(rows: int, words: int) -> list[str]:
    """Sample words by their frequency in jieba's dictionary, so that they repeat as in real text."""
    import jieba

    with jieba.get_dict_file() as file:
        entries = [line.decode().split() for line in file]
    sampled_words = random.Random(0).choices([e[0] for e in entries], [int(e[1]) for e in entries], k=rows * words)
    return ["".join(sampled_words[row::rows]) + "。" for row in range(rows)]


def iter_cases() -> Iterator[Case]:
    rng = np.random.default_rng(0)
    vocabulary = {character: index for index, character in enumerate(sorted(set(ENGLISH)))}
    yield "exists", "", (1,)
    yield "default", "", (None, 1)
    yield "divisible_by", "", (12, 4)
    for size, b, n, features in (("small", 4, 64, (4, 64, 16)), ("large", 256, 4096, (16, 512, 256))):
        numpy_lengths = rng.integers(n // 4, n, b, dtype=np.int32)
        lens = mx.array(numpy_lengths)
        texts = [(ENGLISH * 11)[: min(length, length // 4 + 32)] for length in numpy_lengths]
        yield "lens_to_mask", f"{size}, NumPy", (numpy_lengths, n)
        yield "lens_to_mask", size, (lens, n)
        yield "mask_from_start_end_indices", size, (lens, lens // 4, lens // 2, n)
        yield "mask_from_frac_lengths", size, (lens, mx.full(b, 0.7), n)
        yield "maybe_masked_mean", size, (mx.random.normal(features), mx.random.bernoulli(0.7, features[:2]))
        yield "pad_to_length", size, (mx.random.normal((b, n)), n + n // 4)
        yield "pad_sequence", size, ([mx.arange(length) for length in numpy_lengths.tolist()],)
        yield "list_str_to_tensor", size, (texts,)
        yield "list_str_to_idx", size, (texts, vocabulary)
        yield "convert_char_to_pinyin", f"{size}, English", (texts[:32],)
    if importlib.util.find_spec("jieba") and importlib.util.find_spec("pypinyin"):
        yield "convert_char_to_pinyin", "small, Chinese", ([CHINESE],)
        yield "convert_char_to_pinyin", "large, Chinese", (make_chinese_rows(256, 20),)


def load_reference(directory: Path) -> ModuleType:
    path = directory / "utils.py"
    module = ModuleType("reference_utils")
    exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    return module


def make_timed_call(helper: Callable[..., Any], arguments: tuple[Any, ...]) -> Callable[[], Any]:
    mx.eval(arguments)
    call = partial(helper, *arguments)
    return (lambda: mx.eval(call())) if isinstance(call(), mx.array) else call


def measure_min_seconds(calls: list[Callable[[], Any]]) -> list[float]:
    """Return the minimum seconds of each of `calls`. Calls alternate, to spread noise evenly."""
    counts = [max(1, int(SECONDS_PER_ROUND / timeit.timeit(call, number=1))) for call in calls]
    rounds = [[timeit.timeit(c, number=n) / n for c, n in zip(calls, counts, strict=True)] for _ in range(ROUNDS)]
    return np.min(rounds, axis=0).tolist()


def measure_helpers(reference_dir: Path | None) -> list[tuple[str, float, float | None]]:
    """Return each case's name, mlx_cot's seconds per call, and the reference's (None without `reference_dir`)."""
    reference = load_reference(reference_dir) if reference_dir else None
    results = []
    for helper, size, arguments in iter_cases():
        calls = [make_timed_call(getattr(utils, helper), arguments)]
        if reference:
            converted = tuple(mx.array(a) if isinstance(a, np.ndarray) else a for a in arguments)
            calls.append(make_timed_call(getattr(reference, helper), converted))
        seconds, *reference_seconds = measure_min_seconds(calls)
        results.append(
            (f"{helper} ({size})" if size else helper, seconds, reference_seconds[0] if reference_seconds else None)
        )
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "reference_dir", nargs="?", type=Path, help="the directory that contains the reference's utils.py"
    )
    for name, seconds, reference_seconds in measure_helpers(parser.parse_args().reference_dir):
        print(
            f"{name:44}{seconds * 1e6:12.2f} us"
            + (f"{reference_seconds * 1e6:12.2f} us{reference_seconds / seconds:8.2f}x" if reference_seconds else "")
        )
