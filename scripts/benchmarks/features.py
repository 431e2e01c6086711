"""Extra columns, training, fine-tuning, export, generation, `prepare` and `evaluate`, from Python and the CLI.

Models are `tiny`, so that the overhead around them dominates. A command is timed from launch to exit. A Python call
is timed in this process, after a warm-up call on the small input.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import mlx_cot as cot
from benchmarks.harness import (
    HELD_OUT_SEED,
    BenchmarkConfig,
    evaluate_batches,
    is_installed,
    measure_seconds,
    print_table,
)
from mlx_cot.models.export import export_model

_SMALL_ROWS = 50
_TEXT_COUNTS = (1, 64)
_RECORDING_COUNTS = (2, 24)
_ASR = "openai/whisper-tiny"


def run_section(config: BenchmarkConfig) -> None:
    corpora = [config.get_corpus(rows=size, seed=HELD_OUT_SEED) for size in (_SMALL_ROWS, config.large_row_count)]
    small, large = (dict(_measure_datasets(path)) for path in corpora)
    headings = ["", f"{_SMALL_ROWS} rows", f"{config.large_row_count:,} rows"]
    print_table("Datasets, ms", headings, [(name, 1000 * small[name], 1000 * large[name]) for name in small])

    with tempfile.TemporaryDirectory(dir=config.work_directory) as directory:
        paths = (Path(directory, str(number)) for number in count())
        rows = _measure_models(corpora, paths)
        print_table(
            "Models and audio, s", ["", "Python, small", "Python, large", "command, small", "command, large"], rows
        )


def _measure_datasets(path: Path) -> Iterator[tuple[str, float]]:
    open_rows = partial(cot.FrameDataset, path, codec="fish")
    data = open_rows()
    yield "an epoch", measure_seconds(lambda: evaluate_batches(cot.iterate_batches(data, 32)))
    yield (
        "an epoch through map",
        measure_seconds(lambda: evaluate_batches(cot.iterate_batches(data.map(lambda batch, _: batch), 32))),
    )
    yield "filter", measure_seconds(lambda: data.filter(lambda columns: columns["frames"] < 200))
    yield "split", measure_seconds(lambda: data.split(0.1))
    yield "split by speaker", measure_seconds(lambda: data.split(0.1, by="speaker_id"))
    yield "without_recordings_of", measure_seconds(lambda: data.without_recordings_of(data.select(range(9))))
    yield "with_speakers", measure_seconds(lambda: data.with_speakers({0: "ada"}))
    with tempfile.TemporaryDirectory(dir=path.parent) as cache:
        yield "first open", measure_seconds(lambda: open_rows(tokenizer=data.vocab, cache_dir=cache))
        with_extras = partial(open_rows, tokenizer=data.vocab, cache_dir=cache, extra_columns=["speaker_id"])
        yield "first open with an extra column", measure_seconds(with_extras)
        yield "an epoch with it", measure_seconds(lambda: evaluate_batches(cot.iterate_batches(with_extras(), 32)))


def _measure_models(corpora: list[Path], paths: Iterator[Path]) -> Iterator[list[object]]:
    def train(path: Path, out: Path, **options: Any) -> None:
        data = cot.FrameDataset(path, codec="fish")
        cot.Trainer(data, out, steps=1, validation_fraction=0, **options).run()

    def make_train_arguments(path: Path, *flags: object) -> list[object]:
        return [
            "train",
            path,
            "--codec",
            "fish",
            "--steps",
            1,
            "--validation-fraction",
            0,
            *flags,
            "--out",
            next(paths),
        ]

    base, fine_tuned, sample_run = next(paths), next(paths), next(paths)
    yield _measure_call_and_command(
        "train, to the end of step 1",
        corpora,
        lambda path: train(path, next(paths), model="tiny"),
        lambda path: make_train_arguments(path, "--model", "tiny"),
    )
    train(corpora[0], base, model="tiny")
    yield _measure_call_and_command(
        "the same with LoRA",
        corpora,
        lambda path: train(path, next(paths), model=base, lora_rank=4),
        lambda path: make_train_arguments(path, "--model", base, "--lora-rank", 4),
    )
    train(corpora[1], fine_tuned, model=base, lora_rank=4)
    yield _measure_call_and_command(
        "export, of a run and of a fine-tuned one",
        [base, fine_tuned],
        lambda run: export_model(run, next(paths)),
        lambda run: ["export", run, "--out", next(paths)],
    )

    cot.Trainer(cot.FrameDataset(cot.SAMPLE, cot_mode="plan"), sample_run, model="tiny", steps=60).run()
    rows = [json.loads(command) for command in Path(cot.SAMPLE).read_bytes().splitlines()]
    words = " ".join(row["prompt"] for row in rows).split()
    text_files = [next(paths).with_suffix(".txt") for _ in _TEXT_COUNTS]
    for file, size in zip(text_files, _TEXT_COUNTS, strict=True):
        file.write_text("".join(" ".join(words[2 * command :][:6]) + "\n" for command in range(size)))
    yield _measure_call_and_command(
        f"generate {_TEXT_COUNTS[0]} and {_TEXT_COUNTS[1]} texts",
        text_files,
        lambda file: cot.Generator.load(sample_run)(file.read_text().splitlines()),
        lambda file: ["generate", sample_run, "--texts", file],
    )
    if is_installed("mlx_audio"):
        yield from _measure_audio(sample_run, paths)


def _measure_audio(sample_run: Path, paths: Iterator[Path]) -> Iterator[list[object]]:
    from mlx_cot.audio.listening import wav_bytes
    from mlx_cot.audio.pipeline import prepare
    from mlx_cot.evaluation import evaluate

    sample, directories = cot.FrameDataset(cot.SAMPLE), [next(paths) for _ in _RECORDING_COUNTS]
    for directory, size in zip(directories, _RECORDING_COUNTS, strict=True):
        directory.mkdir()
        for index in range(size):
            row = sample.decode(sample[index])
            (directory / f"{index}.wav").write_bytes(wav_bytes(row.codes, sample.codec))
            (directory / f"{index}.txt").write_text(row.prompt)
    sizes = f"{_RECORDING_COUNTS[0]} and {_RECORDING_COUNTS[1]}"
    yield _measure_call_and_command(
        f"prepare {sizes} sentences",
        directories,
        lambda directory: prepare(directory, next(paths).with_suffix(".jsonl"), asr=_ASR),
        lambda directory: ["prepare", directory, "--asr", _ASR, "--out", next(paths).with_suffix(".jsonl")],
    )
    yield _measure_call_and_command(
        f"evaluate {sizes} sentences",
        list(_RECORDING_COUNTS),
        lambda limit: evaluate(sample_run, cot.SAMPLE, asr=_ASR, limit=limit, cache_dir=next(paths)),
        lambda limit: ["evaluate", sample_run, cot.SAMPLE, "--asr", _ASR, "--limit", limit, "--cache-dir", next(paths)],
    )


def _measure_call_and_command(
    name: str, inputs: list[Any], call: Callable[[Any], object], make_arguments: Callable[[Any], list]
) -> list[object]:
    def run_command(value: Any) -> None:
        command = [sys.executable, "-m", "mlx_cot", *map(str, make_arguments(value))]
        subprocess.run(command, check=True, capture_output=True)

    call(inputs[0])
    return [name, *(measure_seconds(partial(function, value)) for function in (call, run_command) for value in inputs)]
