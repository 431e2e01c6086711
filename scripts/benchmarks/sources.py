"""The first and second open of each kind of source, with the tokenizer already loaded."""

import gzip
import json
import math
import shutil
import statistics
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

import mlx_cot as cot
from benchmarks.harness import HELD_OUT_SEED, BenchmarkConfig, is_installed, measure_seconds, print_table

_SHARD_COUNT = 100


def run_section(config: BenchmarkConfig) -> None:
    vocab, results = cot.Vocab(), {}
    vocab.encode("warm")
    for size in (50, config.row_count):
        with tempfile.TemporaryDirectory(dir=config.work_directory) as directory:
            for name, source in _write_sources(
                config.get_corpus(rows=size, seed=HELD_OUT_SEED), Path(directory)
            ).items():
                timings = []
                for _ in range(3):
                    config.clear_cache()
                    timings.append(
                        [measure_seconds(lambda s=source: cot.FrameDataset(s, tokenizer=vocab)) for _ in range(2)]
                    )
                results.setdefault(name, []).extend(
                    1000 * statistics.median(durations) for durations in zip(*timings, strict=True)
                )
    headings = [f"{size:,} rows, {which}" for size in (50, config.row_count) for which in ("first", "second")]
    print_table("Opening each source, ms", ["", *headings], [(name, *elapsed) for name, elapsed in results.items()])


def _write_sources(path: Path, directory: Path) -> dict[str, Any]:
    lines = path.read_bytes().splitlines(keepends=True)
    sources: dict[str, Any] = {"JSONL": path, "JSONL with a bare NaN in every row": directory / "nan.jsonl"}
    (directory / "nan.jsonl").write_bytes(b"".join(b'{"f0": NaN, ' + line[1:] for line in lines))
    with path.open("rb") as plain, gzip.open(directory / "rows.jsonl.gz", "wb", 1) as compressed:
        shutil.copyfileobj(plain, compressed)
    sources["gzipped JSONL"] = directory / "rows.jsonl.gz"
    shards = sources[f"a directory of up to {_SHARD_COUNT} shards"] = directory / "shards"
    shards.mkdir()
    remaining_lines, size = iter(lines), math.ceil(len(lines) / _SHARD_COUNT)
    for index in range(math.ceil(len(lines) / size)):
        (shards / f"{index}.jsonl").write_bytes(b"".join(islice(remaining_lines, size)))
    rows = [json.loads(line) for line in lines]
    if is_installed("pyarrow"):
        import pyarrow
        import pyarrow.parquet

        codes = pyarrow.list_(pyarrow.int16())
        nested = published = pyarrow.Table.from_pylist(rows)
        replaced = {
            "speech_tokens": nested["speech_tokens"].cast(codes),
            "plan": [[json.dumps(r["plan"]) for r in rows]],
        }
        for name, column in (
            replaced | {"residual_codes": nested["residual_codes"].cast(pyarrow.list_(codes))}
        ).items():
            published = published.drop_columns(name).append_column(name, column)
        for name, content in (("nested", nested), ("published", published)):
            pyarrow.parquet.write_table(content, directory / f"{name}.parquet", compression="zstd")
            sources[f"Parquet, {name}"] = directory / f"{name}.parquet"
        if is_installed("datasets"):
            import datasets

            datasets.disable_progress_bars()
            datasets.Dataset(nested).save_to_disk(directory / "saved")
            saved = sources["a Hugging Face Dataset"] = datasets.load_from_disk(directory / "saved")
            sources["the same, shuffled"] = saved.shuffle(seed=0)
    return sources | {"a list of dicts (not cached)": rows}
