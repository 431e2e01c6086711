"""Write a corpus as a training file and a validation file that share no recording, with all the rows' fields."""

import argparse
from collections.abc import Sequence

from mlx_cot.cli.corpus_files import add_corpus_flags, open_all_rows, parse_output_path, write_subsets
from mlx_cot.cli.runner import create_parser, run_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = create_parser("split", __doc__)
    parser.epilog = "Example: mlx-cot split all.jsonl --fraction 0.05 --out train.jsonl --validation validation.jsonl"
    for flag, side in (("--out", "training"), ("--validation", "validation")):
        help_text = f"the {side} rows: a .jsonl, .jsonl.gz or .parquet file"
        parser.add_argument(flag, required=True, type=parse_output_path, metavar="FILE", help=help_text)
    help_text = "the expected fraction of rows, or of speakers, in validation"
    parser.add_argument("--fraction", required=True, type=float, metavar="X", help=help_text)
    parser.add_argument("--by", choices=["row", "speaker_id"], default="row", help="what to hold out (default: row)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="the seed of the assignment (default: 0)")
    add_corpus_flags(parser)
    return run_command(parser, _run_split, argv)


def _run_split(arguments: argparse.Namespace) -> None:
    paths = [arguments.out, arguments.validation]
    data = open_all_rows(arguments, paths)
    sides = data.split(arguments.fraction, seed=arguments.seed, by=arguments.by)
    write_subsets(dict(zip(paths, sides, strict=True)), len(data), arguments.overwrite)
    if omitted_count := len(data) - sum(map(len, sides)):
        print(f"{omitted_count:,} rows are in neither file, because their reference voice is a validation recording")
