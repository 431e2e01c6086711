"""Export a run's model as merged weights. A fine-tuned pretrained model is written in its upstream format."""

import argparse
from collections.abc import Sequence

from mlx_cot.cli.flags import add_model_flags
from mlx_cot.cli.runner import create_parser, run_command
from mlx_cot.errors import escape_control_characters


def main(argv: Sequence[str] | None = None) -> int:
    parser = create_parser("export", __doc__)
    parser.add_argument("run", metavar="RUN", help="a run directory, or one of its checkpoints")
    parser.add_argument("--out", required=True, metavar="DIRECTORY", help="a new or empty directory")
    add_model_flags(parser)
    return run_command(parser, _run_export, argv)


def _run_export(arguments: argparse.Namespace) -> None:
    from mlx_cot.models.export import export_model

    source = export_model(arguments.run, arguments.out, checkpoint=arguments.checkpoint, base=arguments.base)
    print(escape_control_characters(f"{source} is exported to {arguments.out}"))
