"""Parsing and validation of the values of command-line options."""

import math
from collections.abc import Callable
from typing import Any

import click

from stagewise.cli.algorithms import (
    format_flags,
    list_choices,
)

type Decorator = Callable[[Any], Any]


def parse_separator(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    """Return the character that `--separator` names. The parser is imported only if the option is given."""
    if value is None:
        return None
    from stagewise.tables.messages import TableError
    from stagewise.tables.options import parse_separator

    try:
        return parse_separator(value)
    except TableError as error:
        raise click.BadParameter(str(error)) from None


def _require_finite(context: click.Context, parameter: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):  # `click.FloatRange` accepts NaN
        raise click.BadParameter(f"{value} is not a finite number.")
    return value


def parse_threshold(
    context: click.Context, parameter: click.Parameter, value: str | None
) -> tuple[str | None, float] | None:
    """Split `[CLASS=]P` into the class label, or None if it is omitted, and the probability."""
    if value is None:
        return None
    label, separator, number = value.rpartition("=")  # a label may contain "=", as in "<=50K"
    probability: float = click.FloatRange(0, 1)(number, parameter, context)
    _require_finite(context, parameter, probability)
    return label if separator else None, probability


def create_float_option(flag: str, bounds: click.FloatRange, text: str, metavar: str = "X") -> Decorator:
    return click.option(flag, type=bounds, callback=_require_finite, metavar=metavar, help=text)


def create_choice_option(option: str, text: str) -> Decorator:
    choice = click.Choice(list_choices(option), case_sensitive=False)
    return click.option(format_flags([option]), type=choice, help=text)


def parse_loss(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    """Validate `value` against the loss registry, which is imported only if the option is given."""
    if value is None:
        return None
    return click.Choice(list_choices("loss"), case_sensitive=False).convert(value, parameter, context)


def parse_derive(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    """Return "all", "none", or the distinct kinds in `value`, in lowercase and separated by commas."""
    if value is None:
        return None
    from stagewise.data.derived import KINDS

    kinds = list(dict.fromkeys(kind.strip() for kind in value.lower().split(",")))
    if kinds not in (["all"], ["none"]) and not set(kinds) <= set(KINDS):
        raise click.BadParameter(
            f"{value!r} is not all, none, or a comma-separated list of any of {', '.join(KINDS)}."
        )
    return ",".join(kinds)


def parse_interactions(
    context: click.Context, parameter: click.Parameter, value: str | None
) -> str | int | None:
    """Return "auto", or the number of pairs in `value`."""
    if value is None or value.lower() == "auto":
        return value and "auto"
    if not value.isdecimal():
        raise click.BadParameter(f"{value!r} is not auto, or an integer of 0 or more.")
    return int(value)
