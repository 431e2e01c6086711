"""Turn recordings, with or without transcripts, into a corpus of codes and prosody plans."""

import argparse
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mlx_cot.audio.options import PrepareOptions
from mlx_cot.cli.flags import add_flags, get_provided_options
from mlx_cot.cli.runner import create_parser, run_command
from mlx_cot.errors import escape_control_characters

if TYPE_CHECKING:
    from mlx_cot.audio.pipeline import Summary

MAX_PRINTED_SPEAKERS = 8


def main(argv: Sequence[str] | None = None) -> int:
    parser = create_parser("prepare", __doc__)
    parser.add_argument(
        "source", help="a directory of recordings, one audio or video file, or a manifest in CSV, TSV, JSONL or Parquet"
    )
    parser.add_argument("--out", required=True, metavar="FILE.jsonl", help="the corpus; FILE.bins.json goes beside it")
    add_flags(parser, "preparing", PrepareOptions)
    return run_command(parser, _run_prepare, argv)


def _run_prepare(arguments: argparse.Namespace) -> None:
    from tqdm import tqdm

    from mlx_cot.audio.pipeline import prepare

    keywords = get_provided_options(arguments, PrepareOptions)
    summary = prepare(arguments.source, arguments.out, tell=lambda line: tqdm.write(line, sys.stderr), **keywords)
    for label, value in _format_summary(summary, PrepareOptions(**keywords)).items():
        print(escape_control_characters(f"{label + ':':12}{value}"))


def _format_summary(summary: Summary, options: PrepareOptions) -> dict[str, str]:
    names = ", ".join(summary.speaker_names[:MAX_PRINTED_SPEAKERS])
    if summary.speakers > MAX_PRINTED_SPEAKERS:
        names += ", ..."
    lines = {
        "rows": f"{summary.rows} in {summary.rows_path}",
        "audio": f"{summary.seconds:.1f} s",
        "speakers": f"{summary.speakers} ({names or 'none named'}), with their bin edges in {summary.bins_path}",
    }
    if summary.mixed_speakers:
        counts = ", ".join(f"{name} ({len(voices)})" for name, voices in summary.mixed_speakers.items())
        lines["voices"] = f"several people share a speaker's name: {counts}. Give each person a name"
    if summary.languages:
        counts = ", ".join(f"{code} ({count})" for code, count in summary.languages.most_common())
        lines["languages"] = f"{counts}, among the rows that ASR processed"
    if summary.sentences:
        lines["segmented"] = f"{summary.sentences} rows are sentences of long recordings"
    if summary.transcribed:
        lines["ASR"] = f"{summary.transcribed} transcripts are from {options.asr}, and are marked as model-labelled"
    rejected = len(summary.rejected)
    if options.plan and not options.writes_plans:
        lines["alignment"] = f"{summary.rows - rejected} confirmed, {rejected} unconfirmed"
    elif options.plan:
        lines["plans"] = f"{summary.rows - rejected} accepted, {rejected} rejected"
    if summary.left_out:
        lines["skipped"] = str(len(summary.left_out))
    if summary.reviewed:
        lines["reviewed"] = f"{summary.reviewed} rows were kept or corrected in {summary.review_path}"
    if summary.pending_review or summary.transcribed:
        counts = (
            f"{summary.pending_review} clips are pending review, and {summary.transcribed} rows have ASR transcripts"
        )
        lines["review"] = f"{counts}: edit {summary.review_path} and run again with --overwrite"
    if summary.reused:
        lines["reused"] = f"{summary.reused} clips from the cache"
    lines["memory"] = f"{summary.peak_bytes / 1e9:.1f} GB peak, including MLX's buffer cache"
    lines["cache"] = f"{summary.work_path} lets a run with --overwrite process only new or modified recordings"
    return lines
