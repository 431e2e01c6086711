"""The flags that mix sources and weight rows, for `train` and `iterate`."""

import argparse
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from mlx_cot.cli.flags import format_flag

if TYPE_CHECKING:
    from mlx_cot.datasets.dataset import Dataset

_MIXTURE_FLAGS = ("mix_speakers", "weights_from", "epoch_size")
SAMPLING_FLAGS = ("weights", *_MIXTURE_FLAGS, "sampling_weights", "balance_speakers", "row_weights")


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    """Add `SAMPLING_FLAGS`, which `open_mixture` reads. Each is None unless provided."""
    add_flag = parser.add_argument_group("sampling").add_argument
    help_text = "mix the DATA arguments with these shares of rows, one for each"
    add_flag("--weights", action="extend", type=_parse_weights, metavar="X,...", help=help_text)
    help_text = "with --weights: other shares from this epoch on, such as 5:1,1; may be repeated"
    add_flag("--weights-from", action="append", type=_validate_schedule_entry, metavar="EPOCH:X,...", help=help_text)
    add_flag("--epoch-size", type=int, metavar="N", help="with --weights: rows per epoch (default: all sources' rows)")
    help_text = "with --weights: whether the sources' unnamed speaker ids are the same people, or are renumbered"
    add_flag("--mix-speakers", choices=["shared", "offset"], help=help_text)
    add_flag("--sampling-weights", metavar="COLUMN", help="draw each row in proportion to this column or field")
    help_text = "draw a speaker with n rows in proportion to n ** (1 / T): 1 changes nothing, inf gives equal shares"
    add_flag("--balance-speakers", type=float, metavar="T", help=help_text)
    add_flag("--row-weights", metavar="COLUMN", help="scale each row's loss by this column or field")


def _parse_weights(text: str) -> list[float]:
    try:
        return list(map(float, text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers such as 3,1") from None


def _parse_schedule_entry(text: str) -> tuple[int, list[float]]:
    epoch, _, weights = text.partition(":")
    if not epoch.isdecimal() or not int(epoch):
        raise argparse.ArgumentTypeError(f"{text!r} is not an epoch from 1 and its weights, such as 5:1,1")
    return int(epoch), _parse_weights(weights)


def _validate_schedule_entry(text: str) -> str:
    """Return `text` unparsed, the form in which checkpoints and config files store it."""
    _parse_schedule_entry(text)
    return text


def open_mixture(sources: list[str], flags: Mapping[str, Any], open_source: Callable[[list[str]], Dataset]) -> Dataset:
    """Open `sources` as one corpus, or with the flag `weights` as a mixture, and apply the other `SAMPLING_FLAGS`."""
    from mlx_cot.datasets.mixture import mix

    def open_weighted_source(files: list[str]) -> Dataset:
        data = open_source(files)
        if name := flags.get("row_weights"):
            data = data.with_row_weights(name)
        if name := flags.get("sampling_weights"):
            data = data.with_sampling_weights(name)
        temperature = flags.get("balance_speakers")
        return data if temperature is None else data.balance_speakers(temperature)

    weights = flags.get("weights")
    if weights is None:
        if provided := [name for name in _MIXTURE_FLAGS if flags.get(name) is not None]:
            raise ValueError(f"{format_flag(provided[0])} requires --weights")
        return open_weighted_source(sources)
    if len(weights) != len(sources):
        raise ValueError(f"--weights has {len(weights)} values, but there are {len(sources)} DATA arguments")
    entries = [(0, weights), *map(_parse_schedule_entry, flags.get("weights_from") or ())]
    if len(schedule := dict(entries)) < len(entries):
        raise ValueError("--weights-from names an epoch twice")
    datasets = [open_weighted_source([source]) for source in sources]
    return mix(datasets, schedule, speakers=flags.get("mix_speakers"), epoch_size=flags.get("epoch_size"))
