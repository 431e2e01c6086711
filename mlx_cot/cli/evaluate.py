"""Generate the same sentences with each model, and report WER, CER, speaker similarity and plan adherence."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from mlx_cot.cli.flags import add_flags, add_model_flags, get_provided_options
from mlx_cot.cli.runner import create_parser, run_command
from mlx_cot.evaluation.options import EvaluateOptions
from mlx_cot.generation.options import SamplingOptions


def main(argv: Sequence[str] | None = None) -> int:
    parser = create_parser("evaluate", __doc__)
    parser.usage = "%(prog)s MODEL [MODEL ...] [DATA] [options]"
    help_text = "a run, a checkpoint, or a pretrained model's directory or hub name. "
    help_text += "DATA is a corpus, or a file with a text on each line (default: the held-out rows)"
    parser.add_argument("models", nargs="+", metavar="MODEL", help=help_text)
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every sentence")
    parser.add_argument(
        "--html", type=Path, metavar="FILE", help="also write a report with loss curves, metrics and audio"
    )
    add_model_flags(parser)
    add_flags(parser, "scoring", EvaluateOptions)
    add_flags(parser, "sampling", SamplingOptions)
    return run_command(parser, _run_evaluation, argv)


def _run_evaluation(arguments: argparse.Namespace) -> None:
    from mlx_cot.display import check_report_path, create_evaluation_view
    from mlx_cot.evaluation import evaluate

    if arguments.html:
        check_report_path(arguments.html.expanduser())
    models, data = _split_models_and_data(arguments.models)
    result = evaluate(
        models,
        data or None,
        checkpoint=arguments.checkpoint,
        base=arguments.base,
        sampling=get_provided_options(arguments, SamplingOptions),
        **get_provided_options(arguments, EvaluateOptions),
    )
    if arguments.json:
        print(json.dumps(result.to_json()))
    else:
        create_evaluation_view(result).print()
    if arguments.html:
        result.write_html(arguments.html)


def _split_models_and_data(names: list[str]) -> tuple[list[str], list[str]]:
    """Split positional arguments into models and trailing data paths, of which a shell glob may yield several."""
    model_count = len(names)
    while model_count and _is_data(names[model_count - 1]):
        model_count -= 1
    if not model_count:
        raise ValueError(f"{names[0]} is not a model: pass MODEL first, then DATA")
    return names[:model_count], names[model_count:]


def _is_data(name: str) -> bool:
    from mlx_cot.models.checkpoints import has_checkpoint

    path = Path(name).expanduser()
    if has_checkpoint(path) or (path / "config.json").exists():
        return False
    is_pattern = any(wildcard in name for wildcard in "*?[")
    return path.exists() or is_pattern or path.suffix.lower() in (".jsonl", ".ndjson", ".gz", ".parquet", ".txt")
