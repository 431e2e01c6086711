"""`--config FILE.toml`: a command's flags as TOML keys, and suggestions for unknown flags and keys."""

import argparse
import difflib
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlx_cot.errors import DataError, format_value
from mlx_cot.runtime.files import read_text

VERSION_KEY = "version"

# A flag on the command line also replaces the file's keys that conflict with it.
_ALTERNATIVES = (
    {"steps", "epochs"},
    {"batch_size", "max_tokens"},
    {"validation", "validation_fraction"},
    {"text", "texts", "document"},
    {"json", "show"},
)
_MLX_LM_NAMES = {
    "--iters": "--steps",
    "--adapter-path": "--out",
    "--save-path": "--out",
    "--resume-adapter-file": "--resume",
    "--fine-tune-type": "--lora-rank",
    "--lora-parameters": "--lora-rank",
    "--num-layers": "--freeze",
    "--max-seq-length": "--max-seq-len",
    "--steps-per-eval": "--validate-every",
    "--val-batches": "--validation-fraction",
    "--grad-checkpoint": "--gradient-checkpointing",
    "--grad-accumulation-steps": "--accumulate",
    "--lr": "--learning-rate",
    "--wandb": "--report-to",
    "--prompt": "--text",
    "--temp": "--temperature",
    "--max-tokens": "--max-frames",
    "--q-bits": "--quantize",
    "-c": "--config",
}


def check_flag_names(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    """Exit for an unknown flag, with a suggestion. argparse would first report a required flag that it replaces."""
    for flag in _list_flags(argv):
        if flag not in _get_actions(parser):
            parser.error(f"unknown flag {format_value(flag)}{_suggest_name(parser, flag)}")


def merge_config(parser: argparse.ArgumentParser, argv: Sequence[str]) -> tuple[list[str], str | None]:
    """Return `argv` with the arguments of its `--config` file that it does not override, and the file's version."""
    if "--config" not in _list_flags(argv):
        return list(argv), None
    provided = _parse_leniently(parser, argv)
    file, actions = provided.config, _get_actions(parser)
    try:
        config = tomllib.loads(read_text(Path(file).expanduser()))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise DataError(f"is not valid TOML: {error}", file=file, kind="config") from error

    overridden = {actions[flag].dest for flag in _list_flags(argv)}
    overridden = overridden.union(*(names for names in _ALTERNATIVES if names & overridden))
    positionals = {action.dest: action for action in parser._actions if not action.option_strings}
    if any(getattr(provided, name) for name in positionals):
        overridden |= {*positionals, "weights", "weights_from"}  # they belong to the file's DATA
    version = config.pop(VERSION_KEY, None)
    config = {key.replace("_", "-"): value for key, value in config.items()}
    arguments = []
    for key in [*(name for name in positionals if name in config), *(key for key in config if key not in positionals)]:
        action = positionals.get(key) or actions.get(f"--{key}")
        if action is None or action.dest in ("config", "help"):
            raise DataError(f"is not a key{_suggest_name(parser, f'--{key}', '')}", file=file, field=key, kind="config")
        if action.dest not in overridden:
            arguments += _format_arguments(action, key, config[key], file)
    return [*arguments, *argv], version


def _format_arguments(action: argparse.Action, key: str, value: Any, file: str) -> list[str]:
    def make_error(reason: str) -> DataError:
        return DataError(f"{reason}, got {format_value(value)}", file=file, field=key, value=value, kind="config")

    if action.nargs == 0:
        if not isinstance(value, bool):
            raise make_error("must be true or false")
        opposites = [flag for flag in action.option_strings if flag != f"--{key}"]
        return [f"--{key}"] if value else opposites
    items = value if isinstance(value, list) else [value]
    if not all(type(item) in (str, int, float) for item in items):
        raise make_error("must be a string, a number or a list of those")
    texts = list(map(str, items))
    try:
        for text in texts:
            if callable(action.type):
                action.type(text)
    except (ValueError, argparse.ArgumentTypeError) as error:
        raise make_error(f"is not valid for --{key} {action.metavar or ''}".rstrip()) from error
    if not action.option_strings:
        return texts
    return [f"--{key}", *texts] if isinstance(action.nargs, int) else [f"--{key}={text}" for text in texts]


def _parse_leniently(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """Parse `argv` to strings, with nothing required."""
    lenient = type(parser)(prog=parser.prog, add_help=False, allow_abbrev=False)
    for action in parser._actions:
        if not action.option_strings:
            lenient.add_argument(action.dest, nargs="*" if action.nargs in ("+", "*") else "?")
        elif action.nargs == 0:
            lenient.add_argument(*action.option_strings, action="store_true")
        else:
            lenient.add_argument(*action.option_strings, nargs=action.nargs)
    return lenient.parse_intermixed_args(argv)


def _list_flags(argv: Sequence[str]) -> list[str]:
    arguments = argv[: argv.index("--")] if "--" in argv else argv
    names = [argument.partition("=")[0] for argument in arguments]
    return [name for name in names if (name.startswith("--") and " " not in name) or name in _MLX_LM_NAMES]


def _get_actions(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    return {flag: action for action in parser._actions for flag in action.option_strings}


def _suggest_name(parser: argparse.ArgumentParser, flag: str, prefix: str = "--") -> str:
    flags, flag = _get_actions(parser), flag.replace("_", "-")
    if _MLX_LM_NAMES.get(flag) in flags:
        return f": did you mean {prefix}{_MLX_LM_NAMES[flag][2:]}?"
    for action in parser._actions:
        if not action.option_strings and action.dest.startswith(flag[2:]):
            return (
                f": pass {action.metavar or action.dest} without a flag" if prefix else f": did you mean {action.dest}?"
            )
    names = [name[2:] for name in flags if name.startswith("--")]
    matches = difflib.get_close_matches(flag[2:], names, n=1)
    return f": did you mean {prefix}{matches[0]}?" if matches else ""
