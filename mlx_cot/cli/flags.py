"""Command-line flags generated from `Options` classes, and the dataset, iterator and model flags that commands
share.
"""

import argparse
import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from mlx_cot.batching.options import BatchOptions
from mlx_cot.layouts.registry import DEFAULT_LAYOUT, find_layout, get_layout_options
from mlx_cot.options import NAMES, Options, list_alternatives

if TYPE_CHECKING:
    from mlx_cot.datasets.dataset import Dataset


NO_LENGTH_LIMIT: dict[str, Any] = {"max_seq_len": 2**31 - 1}


class StoreOnceAction(argparse.Action):
    """Store a flag's value, and reject a repetition with a different value, which would discard one of them."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._stored_in: argparse.Namespace | None = None  # distinguishes a provided value from a default

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        if self._stored_in is namespace and (previous := getattr(namespace, self.dest)) != values:
            raise argparse.ArgumentError(self, f"is given twice, as {previous!r} and {values!r}: give it once")
        self._stored_in = namespace
        setattr(namespace, self.dest, values)


class _BooleanAction(StoreOnceAction, argparse.BooleanOptionalAction):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        super().__call__(parser, namespace, not option_string.startswith("--no-"))


class _ExtendNamesAction(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, [*getattr(namespace, self.dest, ()), *values.split(",")])


def add_flags(parser: argparse.ArgumentParser, title: str, *classes: type[Options], omit: Collection[str] = ()) -> None:
    """Add one flag for each field of `classes`, in an argument group named `title`.

    Fields in `omit` get no flag. An absent flag stays out of the namespace, so the class's default applies.
    """
    group = parser.add_argument_group(title)
    variants: dict[str, list[dataclasses.Field]] = {}
    for options in classes:
        for field in dataclasses.fields(options):
            if field.metadata["flag"] and field.name not in omit:
                variants.setdefault(field.name, []).append(field)
    for name, fields in variants.items():
        help_text = fields[0].metadata["help"]
        defaults = {field.default for field in fields}
        if len(defaults) == 1 and fields[0].default not in (None, ()):
            help_text += f" (default: {fields[0].default})"
        group.add_argument(
            format_flag(name),
            default=argparse.SUPPRESS,
            help=help_text.replace("%", "%%"),
            **_get_argument_keywords(fields),
        )


def _get_argument_keywords(fields: list[dataclasses.Field]) -> dict[str, Any]:
    """Return the `add_argument` keywords for a field that one or more option classes declare."""
    if fields[0].type == NAMES:
        return {"action": _ExtendNamesAction, "metavar": "NAME,..."}
    allowed = list(dict.fromkeys(alternative for field in fields for alternative in list_alternatives(field.type)))
    if bool in allowed:
        return {"action": _BooleanAction}
    return {"action": StoreOnceAction, "type": _make_value_parser(allowed), "metavar": _format_metavar(allowed)}


def get_provided_options(arguments: argparse.Namespace | dict[str, Any], *classes: type[Options]) -> dict[str, Any]:
    """Return the flags of `classes` that the user provided, as keyword arguments."""
    names = {field.name for options in classes for field in dataclasses.fields(options)}
    flags = arguments if isinstance(arguments, dict) else vars(arguments)
    return {name: value for name, value in flags.items() if name in names}


def format_flag(name: str) -> str:
    """Return the flag for an option name: `max_seq_len` becomes `--max-seq-len`."""
    return "--" + name.replace("_", "-")


def _format_metavar(allowed: list[Any]) -> str:
    literals = [str(alternative) for alternative in allowed if not isinstance(alternative, type)]
    if literals:
        return "{" + ",".join(literals) + "}"
    if int in allowed:
        return "N"
    return "X" if float in allowed else "NAME"


def _make_value_parser(allowed: list[Any]) -> Callable[[str], Any]:
    literals = {str(alternative): alternative for alternative in allowed if not isinstance(alternative, type)}

    def parse_value(text: str) -> Any:
        if text in literals:
            return literals[text]
        if text.lower() == "none" and type(None) in allowed:
            return None
        if literals:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(literals)}")
        if int in allowed:
            return int(text)
        return float(text) if float in allowed else text

    return parse_value


def add_dataset_flags(parser: argparse.ArgumentParser, optional: bool = False, omit: Collection[str] = ()) -> None:
    """Add DATA, `--layout` and every dataset option not in `omit`. `arguments.layout` is None unless provided."""
    help_text = "JSONL or Parquet files, directories or globs"
    if optional:
        help_text += " (default: the bundled sample)"
    parser.add_argument("data", nargs="*" if optional else "+", metavar="DATA", help=help_text)
    layouts = get_layout_options()
    help_text = f"(default: {DEFAULT_LAYOUT}, or dialogue for rows with conversations; delay: with --no-aligned)"
    parser.add_argument("--layout", choices=list(layouts), help=help_text)
    add_flags(parser, "dataset", *layouts.values(), omit=omit)


def get_dataset_keywords(arguments: argparse.Namespace | dict[str, Any]) -> dict[str, Any]:
    """Return the provided dataset flags as keyword arguments."""
    return get_provided_options(arguments, *get_layout_options().values())


def check_dataset_keywords(layout_name: str | None, keywords: Mapping[str, Any]) -> None:
    """Raise ValueError, naming the flag, if the layout lacks or contradicts an option in `keywords`."""
    layout = find_layout(layout_name or DEFAULT_LAYOUT)
    supported = {field.name for field in dataclasses.fields(layout.options)}
    if unsupported := sorted(keywords.keys() - supported):
        raise ValueError(f"{format_flag(unsupported[0])} is not supported with --layout {layout.name}")
    for name, value in layout.implied_options.items():
        if keywords.get(name, value) != value:
            raise ValueError(f"{format_flag(name)} conflicts with --layout {layout.name}")


def open_dataset(source: list[str], layout_name: str | None = None, **keywords: Any) -> Dataset:
    """Open the files `source` in the layout `layout_name`, or if that is None, in the layout of their first row."""
    layout_name = layout_name or _detect_layout(source)
    check_dataset_keywords(layout_name, keywords)
    return find_layout(layout_name).open(source, **keywords)


def _detect_layout(source: list[str]) -> str:
    from mlx_cot.corpus.prompts import is_dialogue_file
    from mlx_cot.corpus.sources import find_files

    return "dialogue" if any(map(is_dialogue_file, find_files(source[:1])[:1])) else DEFAULT_LAYOUT


def add_iterator_flags(parser: argparse.ArgumentParser, omit: Collection[str] = ()) -> None:
    """Add a flag for each field of `BatchOptions` not in `omit`."""
    add_flags(parser, "batches", BatchOptions, omit=omit)


def get_iterator_keywords(arguments: argparse.Namespace | dict[str, Any]) -> dict[str, Any]:
    """Return the provided iterator flags as keyword arguments."""
    return get_provided_options(arguments, BatchOptions)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    """Add `--checkpoint` and `--base`, for commands that load a run."""
    parser.add_argument("--checkpoint", metavar="WHICH", help="checkpoint of a run: latest (default), best or a step")
    parser.add_argument("--base", metavar="NAME", help="location of a fine-tuned model's base weights, if moved")
