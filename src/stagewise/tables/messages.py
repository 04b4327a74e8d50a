"""The reader's exception, and formatting helpers for its errors and notes."""

import json
from collections.abc import Iterable

_MAX_QUOTED_LENGTH = 60


class TableError(ValueError):
    """A file cannot be read with the given options. The message names the cause and the remedy."""


def quote_value(text: str) -> str:
    """Return `text` quoted and escaped on one line, truncated to `_MAX_QUOTED_LENGTH` characters."""
    abbreviated = text if len(text) <= _MAX_QUOTED_LENGTH else text[:_MAX_QUOTED_LENGTH] + "..."
    return json.dumps(abbreviated, ensure_ascii=False)


def format_list(texts: Iterable[str], limit: int = 6) -> str:
    """Return the first `limit` of `texts`, quoted, followed by the count of the rest."""
    items = list(texts)
    abbreviated = ", ".join(map(quote_value, items[:limit]))
    return abbreviated if len(items) <= limit else f"{abbreviated} and {len(items) - limit:,} more"


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun` in the singular or plural: `1 row`, `2,000 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
