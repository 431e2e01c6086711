"""What `filter` and `split` share: opening a corpus with all its rows, and writing subsets of it."""

import argparse
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlx_cot.cli.flags import NO_LENGTH_LIMIT, add_dataset_flags, get_dataset_keywords, open_dataset
from mlx_cot.errors import escape_control_characters

if TYPE_CHECKING:
    from mlx_cot.datasets.dataset import Dataset


def add_corpus_flags(parser: argparse.ArgumentParser) -> None:
    """Add DATA, the dataset options and `--overwrite`."""
    parser.add_argument("--overwrite", action="store_true", help="replace existing output files")
    add_dataset_flags(parser, omit=["overlong", "max_seq_len"])


def open_all_rows(arguments: argparse.Namespace, output_paths: Sequence[Path], needs_lengths: bool = False) -> Dataset:
    """Validate `output_paths`, and open DATA without a length limit. Only `needs_lengths` loads a tokenizer."""
    from mlx_cot.corpus.sources import find_files
    from mlx_cot.corpus.writing import validate_corpus_suffix
    from mlx_cot.runtime.files import validate_output_paths

    for path in output_paths:
        validate_corpus_suffix(path)
    validate_output_paths(output_paths, find_files(arguments.data), arguments.overwrite)
    defaults: dict[str, Any] = NO_LENGTH_LIMIT | ({} if needs_lengths else {"tokenizer": "bytes"})
    return open_dataset(arguments.data, arguments.layout, **defaults | get_dataset_keywords(arguments))


def write_subsets(subsets: Mapping[Path, Dataset], row_count: int, overwrite: bool) -> None:
    """Write each dataset of `subsets` to its path; no file changes unless all were written. Print the row counts."""
    from mlx_cot.datasets.saving import write_dataset
    from mlx_cot.runtime.files import open_atomic

    with ExitStack() as stack:
        for path, data in subsets.items():
            write_dataset(data, stack.enter_context(open_atomic(path, overwrite=overwrite)), path.suffix)
    for path, data in subsets.items():
        print(escape_control_characters(f"{path}: {len(data):,} of {row_count:,} rows"))


def parse_output_path(text: str) -> Path:
    return Path(text).expanduser()
