"""Column names: making a header's unique, and resolving a name that the user gives."""

import difflib
import unicodedata
from collections.abc import Sequence

from stagewise.tables.messages import TableError, format_list, quote_value

_MAX_COLUMNS = 100_000


def is_regex_name(name: str) -> bool:
    """Return whether polars would interpret the column `name` as a regular expression."""
    return name.startswith("^") and name.endswith("$")


def validate_column_count(column_count: int) -> None:
    """Raise if `column_count` exceeds the limit. Each column has a fixed cost, whatever the row count."""
    if column_count > _MAX_COLUMNS:
        raise TableError(
            f"The table has {column_count:,} columns, and the limit is {_MAX_COLUMNS:,}. "
            "Use fewer, or pass an array or a sparse matrix in Python."
        )


def make_unique_names(header: Sequence[str]) -> list[str]:
    """Return `header` with empty names replaced by `column_<position>`, and duplicates numbered."""
    validate_column_count(len(header))
    names: dict[str, None] = {}
    occurrence_counts: dict[str, int] = {}
    for position, field in enumerate(header, 1):
        stem = " ".join(field.split()) or f"column_{position}"
        name = stem = f"{stem}_" if is_regex_name(stem) else stem  # `normalize_name` ignores the underscore
        while name in names:
            occurrence_counts[stem] = occurrence_counts.get(stem, 1) + 1
            name = f"{stem} ({occurrence_counts[stem]})"
        names[name] = None
    return list(names)


def normalize_name(name: str) -> str:
    """Return `name` with its letter case, whitespace, underscores and Unicode form normalised."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def find_target_column(target: str | None, names: Sequence[str]) -> str:
    """Return the element of `names` that `target` refers to, or the last if `target` is None."""
    return names[-1] if target is None else find_column(target, names, "--target")


def find_column(requested: str, names: Sequence[str], purpose: str) -> str:
    """Return the element of `names` that equals `requested`, exactly or else after `normalize_name`.

    `purpose`, such as "--target", says in an error message where `requested` came from.
    """
    if requested in names:
        return requested
    matches = [name for name in names if normalize_name(name) == normalize_name(requested)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise TableError(
            f"{quote_value(requested)} ({purpose}) could be any of {format_list(matches)}. Spell it exactly."
        )
    suggestions = difflib.get_close_matches(requested, names, n=1, cutoff=0.75)
    hint = f"Did you mean {quote_value(suggestions[0])}? " if suggestions else ""
    raise TableError(
        f"There is no column {quote_value(requested)} ({purpose}). {hint}"
        f"The columns are {format_list(names, 20)}."
    )
