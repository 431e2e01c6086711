"""Options as frozen dataclasses: one field defines a keyword argument, its validation, its flag and its help text.

A decorator exposes the fields of a callable's `**options` to `help`, `inspect.signature` and editors:

    @document_function_options(BatchOptions)    def iterate(data, **options)
    @document_method_options(FrameOptions)      def __init__(self, source, **options)
    @document_options(TrainOptions)             any other signature

The first two also give type checkers the dataclass's signature, after the leading argument. Python's type system
cannot merge two sets of keywords, so with the third a type checker still sees `**options`.
"""

import dataclasses
import difflib
import inspect
import math
import numbers
import os
import typing
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Concatenate, Literal, Self

NAMES = Sequence[str]


def option(default: Any, help: str, *, low: float = 0, high: float = math.inf, flag: bool = True) -> Any:
    """Declare a field of an `Options` class. A field of type `Sequence[str]` takes a list of names.

    Args:
        default: The default value.
        help: The text for `--help` and for docstrings.
        low: The inclusive minimum of a numeric value.
        high: The inclusive maximum of a numeric value, which must also be finite.
        flag: Whether commands expose the option as a flag.
    """
    return dataclasses.field(default=default, metadata={"help": help, "low": low, "high": high, "flag": flag})


def list_alternatives(annotation: Any) -> Iterator[Any]:
    """Yield the types and literal values that `annotation` allows."""
    if typing.get_origin(annotation) in (Literal, typing.Union):
        for argument in typing.get_args(annotation):
            yield from list_alternatives(argument)
    else:
        yield annotation


@cache
def _get_alternatives(field: dataclasses.Field) -> tuple[Any, ...]:
    return tuple(list_alternatives(field.type))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Base class that validates each field against its annotation and range."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _validate_value(field, getattr(self, field.name)))

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Construct from `keywords`. An unknown name raises TypeError, suggesting the closest option."""
        names = [field.name for field in dataclasses.fields(cls)]
        for name in keywords:
            if name not in names:
                matches = difflib.get_close_matches(name, names, n=1)
                hint = f"did you mean {matches[0]!r}?" if matches else f"the options are {', '.join(names)}"
                raise TypeError(f"unknown option {name!r}: {hint}")
        return cls(**keywords)


def document_options[Function: Callable[..., Any]](options: Any) -> Callable[[Function], Function]:
    """Add the fields of the dataclass `options` to a function's signature, replacing `**options`, and docstring."""

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        variadic_kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        declared = {
            name: parameter for name, parameter in signature.parameters.items() if parameter.kind not in variadic_kinds
        }
        fields = dataclasses.fields(options)
        added = [
            inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
            for field in fields
            if field.name not in declared
        ]
        function.__signature__ = signature.replace(parameters=[*declared.values(), *added])
        help_lines = "".join(f"\n    {field.name}: {field.metadata['help']}" for field in fields)
        function.__doc__ = f"{inspect.cleandoc(function.__doc__ or '')}\n\nOptions:{help_lines}".lstrip()
        return function

    return decorate


def document_function_options[First, Result, **Keywords](
    options: Callable[Keywords, Options],
) -> Callable[[Callable[Concatenate[First, ...], Result]], Callable[Concatenate[First, Keywords], Result]]:
    """`document_options` for a function of one argument and the options, typed so that editors list them too."""
    return document_options(options)


def document_method_options[Owner, First, Result, **Keywords](
    options: Callable[Keywords, Options],
) -> Callable[
    [Callable[Concatenate[Owner, First, ...], Result]], Callable[Concatenate[Owner, First, Keywords], Result]
]:
    """`document_function_options` for a method."""
    return document_options(options)


def _validate_value(field: dataclasses.Field, value: Any) -> Any:
    if field.type == NAMES:
        return _validate_names(field.name, value)
    allowed = _get_alternatives(field)
    low, high = field.metadata["low"], field.metadata["high"]
    for alternative in allowed:
        if alternative is Any:
            return value
        if alternative in (int, float):
            is_number = isinstance(value, numbers.Integral if alternative is int else numbers.Real)
            if is_number and not isinstance(value, bool) and low <= value <= high and abs(value) != math.inf:
                return alternative(value)
        elif alternative is str and isinstance(value, os.PathLike):
            return os.fspath(value)
        elif isinstance(alternative, type):
            if isinstance(value, alternative):
                return value
        elif value == alternative:
            return alternative
    expected = " or ".join(_format_alternative(alternative, low, high) for alternative in allowed)
    raise ValueError(f"{field.name} must be {expected}, got {value!r}")


def _validate_names(name: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) and item for item in value):
        raise ValueError(f"{name} must be a list of names, got {value!r}")
    return tuple(dict.fromkeys(value))


def _format_alternative(alternative: Any, low: float, high: float) -> str:
    if not isinstance(alternative, type):
        return repr(alternative)
    bounds = f"from {low:g} to {high:.10g}" if high < math.inf else f">= {low:g}"
    descriptions = {int: f"an integer {bounds}", float: f"a number {bounds}", bool: "True or False", type(None): "None"}
    return descriptions.get(alternative, f"a {alternative.__name__}")
