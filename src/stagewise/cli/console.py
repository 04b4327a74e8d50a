"""What the command writes to standard error: error messages and progress spinners."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import click


class InputError(click.ClickException):
    """Invalid options or input data. The command prints one message and exits with status 2."""

    exit_code = 2

    def __init__(self, message: str) -> None:
        super().__init__(sanitize_text(message))


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Convert a `ValueError`, which the library raises for invalid input, to a `InputError` with `prefix`."""
    try:
        yield
    except ValueError as error:
        raise InputError(f"{prefix}: {error}") from error


def sanitize_text(text: str) -> str:
    """Replace unprintable characters with spaces, so that a file cannot inject terminal escape sequences."""
    return "".join(character if character.isprintable() else " " for character in text)


def is_stderr_terminal() -> bool:
    """Return whether standard error is a terminal. Progress is shown only if it is."""
    return sys.stderr is not None and sys.stderr.isatty()


def show_spinner(description: str) -> AbstractContextManager[Any]:
    """Return a context manager that shows a spinner beside `description`, for a step of unknown duration."""
    if not is_stderr_terminal():
        return nullcontext()
    from rich.console import Console
    from rich.text import Text

    return Console(stderr=True).status(Text(sanitize_text(description)), spinner="line")
