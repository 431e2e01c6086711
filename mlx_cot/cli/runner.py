"""Parser creation and exit handling: a user error prints one line, and any other exception prints a traceback."""

import argparse
import io
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import NoReturn

from mlx_cot.cli.config import check_flag_names, merge_config
from mlx_cot.cli.flags import StoreOnceAction
from mlx_cot.errors import DataError, escape_control_characters, is_user_error
from mlx_cot.runtime.version import __version__


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Exit with `message` alone. The usage text, with about fifty flags, would obscure it."""
        self.exit(2, f"error: {escape_control_characters(message)} (see {self.prog} --help)\n")


def create_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """Return the parser of `mlx-cot NAME`, with `--version`, `--config` and `--traceback`."""
    parser = _Parser(prog=f"mlx-cot {name}", description=description, allow_abbrev=False)
    parser.register("action", None, StoreOnceAction)  # the default action
    add_version_flag(parser)
    parser.add_argument("--config", metavar="FILE", help="a TOML file with flags as keys; flags take precedence")
    parser.add_argument("--traceback", action="store_true", help="print the traceback of a user error too")
    return parser


def add_version_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--version", action="version", version=f"mlx-cot {__version__}")


def run_command(
    parser: argparse.ArgumentParser, handler: Callable[[argparse.Namespace], int | None], argv: Sequence[str] | None
) -> int:
    """Parse `argv`, call `handler` with the arguments, and return the exit status.

    The status is the handler's result (0 for None), 1 for a user error, 130 for an interrupt or 141 for a broken
    pipe.
    """
    argv = sys.argv[1:] if argv is None else argv
    check_flag_names(parser, argv)
    try:
        argv, config_version = merge_config(parser, argv)
    except DataError as error:
        parser.error(str(error))
    arguments = parser.parse_args(argv)
    if config_version not in (None, __version__):
        _print_message("warning", f"{arguments.config} is from mlx-cot {config_version}, and this is {__version__}")
    del arguments.config
    shows_traceback = vars(arguments).pop("traceback")  # commands store their arguments, as train does in checkpoints
    from mlx_cot.runtime.memory import bounded_cache  # after parsing, so that --help does not import MLX

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # silences the notice that torch is missing
    logging.basicConfig(format="warning: %(message)s")
    try:
        with warnings.catch_warnings(), bounded_cache():
            warnings.showwarning = lambda message, *_, **__: _print_message("warning", message)
            status = handler(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit raises again
        return 141
    except Exception as error:
        if not is_user_error(error):
            raise
        if shows_traceback:
            _print_traceback(error)
        _print_message("error", error)
        return 1
    except KeyboardInterrupt as interrupt:
        if shows_traceback:
            _print_traceback(interrupt)
        return 130
    return status or 0


def _print_traceback(error: BaseException) -> None:
    print(
        *map(escape_control_characters, "".join(traceback.format_exception(error)).splitlines()),
        sep="\n",
        file=sys.stderr,
    )


def _print_message(level: str, message: object) -> None:
    print(f"{level}:", "\n".join(map(escape_control_characters, str(message).split("\n"))), file=sys.stderr)
