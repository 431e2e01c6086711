"""Validate a corpus: list errors, flag suspicious rows and print statistics. Exits with 1 if there are errors."""

import argparse
import json
import logging
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, cast

from mlx_cot.cli.flags import NO_LENGTH_LIMIT, add_dataset_flags, get_dataset_keywords, open_dataset
from mlx_cot.cli.runner import create_parser, run_command
from mlx_cot.errors import DataError, DataWarning

_MAX_WARNINGS_SHOWN = 10


def main(argv: Sequence[str] | None = None) -> int:
    parser = create_parser("check", __doc__)
    add_dataset_flags(parser, omit=["on_error"])
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return run_command(parser, _run_check, argv)


def _run_check(arguments: argparse.Namespace) -> int:
    warnings.simplefilter("ignore", DataWarning)  # the report includes every warning
    logging.getLogger("mlx_cot").setLevel(logging.ERROR)
    result = _inspect_corpus(arguments.data, arguments.layout, get_dataset_keywords(arguments))
    print(json.dumps(result) if arguments.json else "\n".join(_format_report(result)))
    return 0 if result["ok"] else 1


def _inspect_corpus(source: list[str], layout: str | None, keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the JSON report. The corpus is opened without a length limit for statistics, then with `max_seq_len`."""
    from mlx_cot.datasets import inspection
    from mlx_cot.datasets.corpus_dataset import CorpusDataset

    try:
        full_dataset = cast(CorpusDataset, open_dataset(source, layout, **keywords | NO_LENGTH_LIMIT, on_error="skip"))
    except DataError as error:
        return {"ok": False, "errors": _group_by_kind([error, *error.others]), "suspicious": {}, "corpus": None}
    errors = [*full_dataset.problems, *full_dataset.find_plan_mismatches()]
    corpus = {key: value for key, value in full_dataset.report.items() if key != "skipped"}
    corpus |= {"files": len(full_dataset.corpus.files), "frame_rate": full_dataset.spec.frame_rate}
    corpus["codebooks"] = inspection.compute_codebook_usage(full_dataset)
    corpus["word_timing"] = inspection.summarize_word_timing(full_dataset)
    max_seq_len = keywords.get("max_seq_len", type(full_dataset.options).max_seq_len)
    try:
        report = open_dataset(source, layout, **keywords, on_error="skip").report
        fit = {"kept": report["rows_kept"], "dropped": report["dropped"], "shortened": report["shortened"]}
        fit["dropped"].pop("invalid", None)
    except DataError as error:
        errors.append(error)
        fit = {"kept": 0, "dropped": {"overlong": int((full_dataset.lengths > max_seq_len).sum())}, "shortened": {}}
    return {
        "ok": not errors,
        "errors": _group_by_kind(errors),
        "suspicious": _group_by_kind(inspection.find_warnings(full_dataset)),
        "corpus": corpus,
        "fit": {"max_seq_len": max_seq_len, **fit},
    }


def _group_by_kind(problems: Iterable[DataError]) -> dict[str, list[dict[str, Any]]]:
    groups: dict[str, list[dict[str, Any]]] = {}
    for problem in problems:
        groups.setdefault(problem.kind, []).append(problem.to_dict())
    return groups


def _format_report(result: dict[str, Any]) -> Iterable[str]:
    from mlx_cot.datasets.report import Report, format_counts

    for title, key, limit in (("error", "errors", None), ("suspicious", "suspicious", _MAX_WARNINGS_SHOWN)):
        for kind, problems in result[key].items():
            max_shown = 1 if kind == "other layout" else limit  # one flag corrects them all
            yield f"{title}: {kind} ({len(problems):,})"
            yield from (f"  {DataError(**problem)}" for problem in problems[:max_shown])
            if max_shown and len(problems) > max_shown:
                yield f"  and {len(problems) - max_shown:,} more, which --json lists"
            yield ""
    if corpus := result["corpus"]:
        yield str(Report(corpus, skipped=[]))
        for level, usage in enumerate(corpus["codebooks"]):
            yield "level {:<4} {used:,} of {size:,} codes used, commonest {commonest:.1%}".format(level, **usage)
        if timing := corpus["word_timing"]:
            scope = f"in the {timing['rows']:,} rows whose words have a start_frame"
            yield f"{'timing':<10} {timing['share']:.0%} of spoken frames get their own word's plan, {scope}"
        fit = result["fit"]
        changes = [f"{change}: {format_counts(fit[change])}" for change in ("dropped", "shortened") if fit[change]]
        yield "; ".join([f"{'fit':<10} max_seq_len {fit['max_seq_len']:,} keeps {fit['kept']:,} rows", *changes])
        if not corpus["frame_rate"]:
            yield f"{'note':<10} hours, words per second and code ranges need a frame rate or a codec: pass --codec"
    errors, suspicious = (sum(map(len, result[key].values())) for key in ("errors", "suspicious"))
    yield f"{'result':<10} {errors:,} error(s), {suspicious:,} suspicious"
