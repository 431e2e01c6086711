"""The dialogue layout, against building and padding the same turns with the original processor."""

import json
from itertools import islice
from typing import Any

import numpy as np

import mlx_cot as cot
from benchmarks.harness import (
    BenchmarkConfig,
    evaluate_batches,
    format_ratio,
    measure_alternating,
    measure_seconds,
    print_table,
)
from benchmarks.torch_original import import_reference
from mlx_cot.runtime.hub import download_files

_SAMPLE_COUNT = 128


def load_substitute_tokenizer() -> Any:
    """Load a small tokenizer of the same family as the model's."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(
        download_files("HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "*.txt"])
    )
    tokenizer.add_tokens(["<|audio_pad|>", "<|text_pad|>"])
    return tokenizer


def run_section(config: BenchmarkConfig) -> None:
    tokenizer, path = (
        load_substitute_tokenizer(),
        config.get_corpus("dialogue", max(_SAMPLE_COUNT, config.row_count // 10)),
    )
    config.clear_cache()
    first, second = (measure_seconds(lambda: cot.DialogueDataset(path, tokenizer=tokenizer)) for _ in range(2))
    data, processor = cot.DialogueDataset(path, tokenizer=tokenizer), cot.RealtimeProcessor(tokenizer)
    with path.open() as file:
        rows = [json.loads(line) for line in islice(file, _SAMPLE_COUNT)]
    turns = [(turn["text"], np.array(turn["audio_codes"])[:, :16]) for row in rows for turn in row["conversations"]]
    cases = {
        "later epochs, batches of 8, rows/s": (
            len(data),
            _SAMPLE_COUNT,
            lambda: evaluate_batches(cot.iterate_batches(data, 8)),
        ),
        "data[i], rows/s": (
            _SAMPLE_COUNT,
            _SAMPLE_COUNT,
            lambda: evaluate_batches(data[index] for index in range(_SAMPLE_COUNT)),
        ),
        "make_user_prompt, calls/s": (
            len(turns),
            len(turns),
            lambda: [processor.make_user_prompt(*t, 0) for t in turns],
        ),
        "make_ensemble, calls/s": (len(turns), len(turns), lambda: [processor.make_ensemble(t[1], 0) for t in turns]),
    }
    reference_calls: list[Any] = [None] * 4
    if config.reference_directory:
        reference = import_reference(config.reference_directory, "processing_mossttsrealtime").MossTTSRealtimeProcessor(
            tokenizer
        )
        reference_calls = [
            lambda: [
                _build_reference_batch(reference, rows[start : start + 8]) for start in range(0, _SAMPLE_COUNT, 8)
            ],
            lambda: [_build_reference_batch(reference, [row]) for row in rows],
            lambda: [reference.make_user_prompt(*turn) for turn in turns],
            lambda: [reference.make_ensemble(turn[1]) for turn in turns],
        ]
    get_table_rows: list[tuple] = [("first open, s", None, first, None), ("second open, s", None, second, None)]
    for (name, (count, reference_count, call)), reference_call in zip(cases.items(), reference_calls, strict=True):
        elapsed = measure_alternating({"mlx_cot": call} | ({"reference": reference_call} if reference_call else {}))
        rate, reference_rate = count / elapsed["mlx_cot"], reference_call and reference_count / elapsed["reference"]
        get_table_rows.append((name, reference_rate, rate, format_ratio(rate, reference_rate)))
    title = f"Dialogue: {len(data):,} conversations, {data.lengths.mean():.0f} rows long on average"
    print_table(title, ["", "original", "mlx_cot", "speedup"], get_table_rows)


def _build_reference_batch(processor: Any, rows: list[dict[str, Any]]) -> np.ndarray:
    """Build only the inputs, from parsed `rows`: the original has no code for labels or loss weights."""
    grids = []
    for row in rows:
        blocks = [processor.make_ensemble(np.array(row["ref_audio_codes"])[:, :16])]
        for turn in row["conversations"]:
            blocks.append(processor.make_user_prompt(turn["text"], np.array(turn["audio_codes"])[:, :16]))
        grids.append(np.concatenate(blocks))
    batch = np.full((len(grids), max(map(len, grids)), 17), 1024)
    for target, grid in zip(batch, grids, strict=True):
        target[: len(grid)] = grid
    return batch
