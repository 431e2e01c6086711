"""Write the rows that meet every condition to a new file, with all their fields. Without conditions, convert."""

import argparse
import operator
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from mlx_cot.cli.corpus_files import add_corpus_flags, open_all_rows, parse_output_path, write_subsets
from mlx_cot.cli.runner import create_parser, run_command

if TYPE_CHECKING:
    import numpy as np

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}
_CONDITION_PATTERN = re.compile(rf"\s*([^<>=!~]+?)\s*(!?~|{'|'.join(_COMPARISONS)})\s*(.*?)\s*", re.DOTALL)
_BOOLEANS = {"true": True, "false": False}


class _Condition(NamedTuple):
    column: str
    operator: str
    value: str


def main(argv: Sequence[str] | None = None) -> int:
    parser = create_parser("filter", __doc__)
    parser.epilog = "Example: mlx-cot filter all.jsonl --where 'duration < 20' --where 'speaker = ada' --out ada.jsonl"
    help_text = "a .jsonl, .jsonl.gz or .parquet file"
    parser.add_argument("--out", required=True, type=parse_output_path, metavar="FILE", help=help_text)
    help_text = "COLUMN, one of < <= > >= = != ~ (contains a regular expression) !~, and a value; may be repeated"
    parser.add_argument(
        "--where", action="append", type=_parse_condition, default=[], metavar="CONDITION", help=help_text
    )
    add_corpus_flags(parser)
    return run_command(parser, _run_filter, argv)


def _parse_condition(text: str) -> _Condition:
    if not (match := _CONDITION_PATTERN.fullmatch(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a condition such as 'duration < 20'")
    column, name, value = match.groups()
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        value = value[1:-1]
    if name.endswith("~"):
        try:
            re.compile(value)
        except re.PatternError as error:
            raise argparse.ArgumentTypeError(f"{value!r} is not a regular expression: {error}") from None
    return _Condition(column, name, value)


def _run_filter(arguments: argparse.Namespace) -> None:
    import numpy as np

    conditions: list[_Condition] = arguments.where
    data = open_all_rows(arguments, [arguments.out], any(condition.column == "length" for condition in conditions))
    columns, keep = data.columns, np.ones(len(data), bool)
    for condition in conditions:
        keep &= _evaluate_condition(condition, columns[condition.column])
        if not keep.any():
            raise ValueError(f"no row is left after {' '.join(condition)!r}, so {arguments.out} was not written")
    write_subsets({arguments.out: data.select(keep)}, len(data), arguments.overwrite)


def _evaluate_condition(condition: _Condition, column: np.ndarray) -> np.ndarray:
    import numpy as np

    if column.ndim > 1:
        raise ValueError(f"--where cannot compare {condition.column!r}, which is a list")
    if column.dtype == object:  # speaker names, or values of several types
        if condition.operator[0] in "<>":
            raise ValueError(f"--where cannot order {condition.column!r}, whose values are not all numbers or all text")
        column = np.array(["" if value is None else str(value) for value in column], np.dtypes.StringDType())
    if condition.operator.endswith("~"):
        pattern = re.compile(condition.value)
        matches = np.array([pattern.search(str(value)) is not None for value in column.tolist()])
        return matches if condition.operator == "~" else ~matches
    value: Any = condition.value
    if column.dtype.kind in "biuf":
        value = _parse_number(condition)
    elif condition.operator[0] in "<>" and re.fullmatch(r"-?[0-9.]+", value):
        raise ValueError(f"--where cannot compare {condition.column!r}, which is text, with the number {value}")
    return _COMPARISONS[condition.operator](column, value)


def _parse_number(condition: _Condition) -> float:
    text = condition.value.lower()
    try:
        return _BOOLEANS[text] if text in _BOOLEANS else int(text) if text.isdecimal() else float(text)
    except ValueError:
        raise ValueError(f"--where needs a number for {condition.column!r}, got {condition.value!r}") from None
