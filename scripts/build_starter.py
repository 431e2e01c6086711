"""Rebuild the bundled model, mlx_cot/data/starter, from a text file with one English sentence on each line.

    pip install -e '.[all]' onnx onnxruntime
    python scripts/build_starter.py sentences.txt --work starter-build

It synthesizes those sentences and starter/sentences.txt with Piper, trains on them, and exports float16 weights. Both
long stages keep their progress in --work, so the same command resumes. Flags after `--` are passed to `train`.
"""

import argparse
import dataclasses
import os
import random
import shutil
import tempfile
from pathlib import Path

import mlx.core as mx
import tokenizers
from starter import corpus

import mlx_cot as cot
from mlx_cot import train
from mlx_cot.models.checkpoints import Checkpoint, write_model
from mlx_cot.models.loading import STARTER_DIRECTORY
from mlx_cot.tokenization.documents import read_lines

EVERYDAY_SENTENCES = Path(__file__).parent / "starter" / "sentences.txt"
VOCABULARY_SIZE = 1024
DEFAULT_SPEAKER_ID = 0


def train_tokenizer(rows_path: Path, directory: Path) -> None:
    """Write a small byte-level BPE tokenizer, which the think block needs. The model reads the text as phonemes."""
    data = cot.FrameDataset(rows_path, tokenizer="bytes")
    rows = [data.decode(data[index]) for index in range(min(len(data), 2000))]
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    texts = (f"{row.prompt} {row.think}" for row in rows)
    tokenizer.train_from_iterator(texts, VOCABULARY_SIZE, show_progress=False)
    directory.mkdir()
    tokenizer.save(str(directory / "tokenizer.json"))


def export_starter(run: Path, output_directory: Path) -> None:
    """Write the latest checkpoint of `run` as float16, replacing all in `output_directory` but the model card."""
    model = cot.load_model(run)
    model.set_dtype(mx.float16)
    model.statistics = dataclasses.replace(model.statistics, default_speaker=DEFAULT_SPEAKER_ID)
    with tempfile.TemporaryDirectory() as directory:
        write_model(Path(directory), model, {"step": Checkpoint(run).state["step"]})
        shutil.copytree(directory, output_directory, dirs_exist_ok=True)
    output_directory.chmod(0o755)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("texts", type=Path)
    parser.add_argument("train_flags", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--work", type=Path, required=True, help="the directory for the corpus and the run")
    parser.add_argument("--out", type=Path, default=STARTER_DIRECTORY)
    parser.add_argument("--rows", action="append", default=[], help="further rows to train on; may be repeated")
    parser.add_argument("--workers", type=int, default=os.process_cpu_count(), help="processes for the synthesis")
    arguments = parser.parse_args()
    shards, rows, tokenizer, run = (arguments.work / name for name in ("shards", "rows.jsonl", "tokenizer", "run"))

    if not tokenizer.exists():
        texts = [*read_lines(arguments.texts), *read_lines(EVERYDAY_SENTENCES)]
        random.Random(0).shuffle(texts)
        corpus.write_shards(corpus.list_jobs(texts), shards, arguments.workers)
        corpus.write_rows(shards, rows)
        train_tokenizer(rows, tokenizer)
    flags = ["--resume"] if any(run.glob("checkpoint-*")) else ["--tokenizer", str(tokenizer), "--phonemes", "en-us"]
    if status := train.main([str(rows), *arguments.rows, "--out", str(run), *flags, *arguments.train_flags]):
        return status
    export_starter(run, arguments.out)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
