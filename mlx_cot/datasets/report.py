"""Exact counts of what a dataset read, kept, dropped and shortened."""

from collections.abc import Callable, Mapping, Sequence
from enum import IntFlag
from typing import Any

import numpy as np

from mlx_cot.corpus.plan_schema import PlanStatus
from mlx_cot.datasets.spec import Spec
from mlx_cot.errors import DataError

_MAX_LISTED_ERRORS = 5


class RowFlag(IntFlag):
    """How a kept row was modified. The lowercase names are the report's keys."""

    PROSE_CUT = 1
    TAGS_CUT = 2
    PROSE_SHED = 4
    TAGS_SHED = 8
    PLAN_WORDS_WITHOUT_FRAMES = 16
    TRUNCATED = 32
    NO_THINK_BLOCK = 64


REASONS = {
    "invalid": "invalid",
    "max_frames": "longer than max_frames",
    "overlong": "longer than max_seq_len",
    "prose_cut": "prose cut to max_reasoning_tokens",
    "tags_cut": "tags cut to max_reasoning_tokens",
    "prose_shed": "prose shed to fit max_seq_len",
    "tags_shed": "tags shed to fit max_seq_len",
    "plan_words_without_frames": "last plan words left out for want of frames",
    "truncated": "truncated to max_seq_len",
}


class Report(dict[str, Any]):
    """A JSON-serializable dict of counts whose `str` is a text table."""

    def __str__(self) -> str:
        lines = {"rows": f"{self['rows_kept']:,} kept of {self['rows_read']:,} read"}
        for change in ("dropped", "shortened"):
            lines[change] = format_counts(self[change]) or "none"
        if lengths := self["lengths"]:
            lines["lengths"] = "{min:,} to {max:,}, median {median:,.0f}, {total:,} positions in all".format(**lengths)
        lines["audio"] = f"{self['frames']:,} frames" + (f", {self['hours']:.3g} hours" if self["hours"] else "")
        plans = self["plans"]
        if plans["missing"] < self["rows_kept"]:
            other_counts = [
                f"{plans[status]:,} {status}" for status in ("rejected", "missing", "faulty") if plans[status]
            ]
            lines["plans"] = ", ".join([f"{plans['usable']:,} usable ({plans['coverage']:.1%})", *other_counts])
        if self["no_think_block"] is not None:
            lines["think"] = f"{self['rows_kept'] - self['no_think_block']:,} rows have a think block"
        if self["speakers"]:
            lines["speakers"] = f"{self['speakers']:,}"
        text = [f"{name:<10} {value}" for name, value in lines.items()]
        text += [f"{'skipped':<10} {DataError(**problem)}" for problem in self["skipped"][:_MAX_LISTED_ERRORS]]
        if len(self["skipped"]) > _MAX_LISTED_ERRORS:
            text.append(
                f"{'skipped':<10} and {len(self['skipped']) - _MAX_LISTED_ERRORS:,} more, which mlx-cot check lists"
            )
        return "\n".join(text)


def format_counts(counts: Mapping[str, int]) -> str:
    """Format row counts by reason, such as "3 invalid, 1 longer than max_seq_len"."""
    return ", ".join(f"{count:,} {REASONS[reason]}" for reason, count in counts.items())


def count_shortened(flags: np.ndarray) -> dict[str, int]:
    """Count the rows of each kind of shortening in `flags`, an array of `RowFlag` bits."""
    counts = {str(flag.name).lower(): np.count_nonzero(flags & flag.value) for flag in RowFlag}
    return {name: int(count) for name, count in counts.items() if count and name in REASONS}


def set_row_flag(flags: np.ndarray, flag: RowFlag, rows: np.ndarray) -> None:
    """Set `flag` in place for `rows`, a mask or indices."""
    flags[rows] |= flag.value


def make_report(
    spec: Spec,
    get_column: Callable[[str], np.ndarray],
    dropped: Mapping[str, int],
    skipped: Sequence[DataError],
) -> Report:
    """Build a dataset's report.

    Args:
        spec: The dataset's spec.
        get_column: Returns a metadata column of the kept rows.
        dropped: The number of dropped rows, by reason.
        skipped: The errors of invalid rows.
    """
    lengths, flags, speakers = get_column("length"), get_column("flags"), get_column("speaker")
    kept_count, frames = len(lengths), int(get_column("frames").sum())
    statuses = np.bincount(get_column("plan_status"), minlength=len(PlanStatus)).tolist()
    plans = {status.name.lower(): statuses[status] for status in PlanStatus}
    length_statistics = {}
    if kept_count:
        median, p95 = np.percentile(lengths, [50, 95]).tolist()
        length_statistics = {"min": int(lengths.min()), "median": median, "p95": p95, "max": int(lengths.max())}
        length_statistics |= {"mean": float(lengths.mean()), "total": int(lengths.sum())}
    return Report(
        layout=spec.layout.name,
        rows_read=kept_count + sum(dropped.values()),
        rows_kept=kept_count,
        dropped=dict(dropped),
        shortened=count_shortened(flags),
        no_think_block=int(np.count_nonzero(flags & RowFlag.NO_THINK_BLOCK.value))
        if spec.layout.has_think_block
        else None,
        plans=plans | {"coverage": plans["usable"] / max(1, kept_count), "words": int(get_column("words").sum())},
        lengths=length_statistics,
        frames=frames,
        hours=frames / spec.codec.frame_rate / 3600 if spec.codec else None,
        speakers=len(np.unique(speakers[speakers >= 0])),
        skipped=[problem.to_dict() for problem in skipped],
    )
