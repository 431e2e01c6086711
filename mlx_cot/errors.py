"""Public exception and warning types, and safe formatting of user text in their messages."""

import dis
import importlib
import math
import os
import reprlib
import warnings
from types import ModuleType
from typing import Any, Literal

type DownloadErrorKind = Literal["not_found", "gated", "offline", "network", "incomplete", "other"]

_BOUNDED_REPR = reprlib.Repr()
_BOUNDED_REPR.maxstring = _BOUNDED_REPR.maxother = 60
_BOUNDED_REPR.maxlevel = 2


def escape_control_characters(text: str) -> str:
    """Escape non-printable characters, so that `text` cannot inject terminal control sequences."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def format_value(value: Any) -> str:
    """Return a repr of `value` with bounded length and depth."""
    return _BOUNDED_REPR.repr(value)


class DataError(ValueError):
    """Invalid input data. An attribute that does not apply is None.

    Attributes:
        reason: The message, without the location.
        file: The source's path or name.
        line: The line number, from 1. In Parquet files and iterables, the row number.
        field: The invalid field's name.
        value: The invalid value.
        kind: A short identifier that errors with the same cause share.
    """

    def __init__(
        self,
        reason: str,
        *,
        file: str | None = None,
        line: int | None = None,
        field: str | None = None,
        value: Any = None,
        kind: str = "corpus",
    ) -> None:
        super().__init__(reason)
        self.reason, self.file, self.line, self.field, self.value, self.kind = reason, file, line, field, value, kind
        self.others: list[DataError] = []  # further errors detected before this one was raised

    def __str__(self) -> str:
        location = ", ".join(filter(None, (self.file, f"line {self.line}" if self.line else None, self.field)))
        return escape_control_characters(f"{location}: {self.reason}" if location else self.reason)

    def to_dict(self) -> dict[str, Any]:
        """Return the constructor's arguments as JSON-serializable values."""
        value = self.value if _is_json_scalar(self.value) else format_value(self.value)
        location = {"file": self.file, "line": self.line, "field": self.field}
        return {"kind": self.kind, **location, "value": value, "reason": self.reason}


class UnknownColumnError(KeyError, ValueError):
    """A dataset has no column of the requested name."""

    def __str__(self) -> str:
        return escape_control_characters(self.args[0])  # a KeyError would quote it


def _is_json_scalar(value: Any) -> bool:
    if isinstance(value, int):
        return abs(value) < 2**63
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, str):
        return len(value) <= 200 and value.isprintable()
    return value is None


class DataWarning(UserWarning):
    """Rows were skipped or truncated. The dataset's `report` has the counts."""


def warn_at_caller(message: str, category: type[Warning] = DataWarning) -> None:
    """Emit a warning attributed to the first stack frame outside this package."""
    warnings.warn(message, category, skip_file_prefixes=(os.path.dirname(__file__) + os.sep,))


class DownloadError(OSError):
    """The files of `source`, a hub name or a directory, are unavailable. The message is one line."""

    def __init__(self, message: str, source: str = "", kind: DownloadErrorKind = "other") -> None:
        super().__init__(escape_control_characters(message))
        self.source, self.kind = source, kind


class SourceNotFoundError(DownloadError, FileNotFoundError):
    """`source` is neither a directory nor an accessible repository."""


class UnverifiedCacheError(DownloadError):
    """A file is absent from the cache, and whether the repository has it is unknown."""


class MissingExtraError(ImportError):
    """A feature needs an optional dependency that is not installed."""


def is_user_error(error: BaseException) -> bool:
    """Return whether `error` reports bad input or a problem of the environment, as opposed to a bug.

    MLX and NumPy raise ValueError for bugs such as mismatched shapes. So a plain ValueError is a user error only if it
    originates at a `raise` statement of this package, and not inside a call to a library.
    """
    if isinstance(error, DataError | MissingExtraError | OSError | UnicodeError):
        return True
    origin = error.__traceback__
    if not isinstance(error, ValueError) or origin is None:
        return False
    while origin.tb_next:
        origin = origin.tb_next
    is_raise_statement = origin.tb_frame.f_code.co_code[origin.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return is_raise_statement and origin.tb_frame.f_globals.get("__name__", "").startswith(f"{__package__}.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import the optional dependency `module`, or raise MissingExtraError naming the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"this needs mlx-cot's '{extra}' extra ({error}): in the project directory, run pip install '.[{extra}]'"
        ) from error
