"""`mlx-cot COMMAND` is `python -m mlx_cot.COMMAND`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from mlx_cot.cli.runner import add_version_flag

COMMANDS = {
    "prepare": "build a corpus from audio and transcripts",
    "check": "validate a corpus and print its statistics",
    "filter": "write the rows of a corpus that meet conditions",
    "split": "write a corpus as training and validation files",
    "iterate": "iterate over one epoch and report padding and throughput",
    "train": "train a model",
    "generate": "generate speech with a trained model",
    "evaluate": "measure WER, speaker similarity and plan adherence, and compare models",
    "export": "export a run's model as merged weights",
    "cache": "list or clear the cache",
    "bench": "verify GPU results and benchmark this machine",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="mlx-cot", description="Chain-of-thought text-to-speech on MLX.")
    add_version_flag(parser)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1]).command
    return importlib.import_module(f"mlx_cot.cli.{command}").main(arguments[1:])


if __name__ == "__main__":
    sys.exit(main())
