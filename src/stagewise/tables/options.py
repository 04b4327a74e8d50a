"""The options that override detection, or resolve what a file leaves ambiguous."""

from dataclasses import dataclass
from typing import Literal, get_args

from stagewise.tables.messages import TableError

Task = Literal["classification", "regression"]
DecimalMark = Literal["point", "comma"]
DateOrder = Literal["day-first", "month-first"]
LabelCase = Literal["merge", "keep"]

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_CHOICES = {"task": Task, "decimal": DecimalMark, "dates": DateOrder, "label_case": LabelCase}


def parse_separator(value: str) -> str:
    """Return the character that `value` is or names."""
    character = _SEPARATOR_NAMES.get(value, value)
    if len(character) != 1 or not character.isascii() or character in '"\r\n':
        raise TableError(f"{value!r} is not 'tab', 'space' or one ASCII character other than a quote.")
    return character


@dataclass(frozen=True)
class ReadOptions:
    """Options for reading a file. Each field but `free_text` is the command-line option of that name.

    A field that is None is detected from the file.

    Attributes:
        target: The column to predict. The default is the last column.
        task: Whether the target holds classes or regression values.
        weight: The column of sample weights.
        offset: The column of offsets to add to the raw score.
        drop: Columns to exclude.
        keep: Columns to use even if they look like row identifiers.
        text: Columns to read as categories, exactly as written.
        missing: Additional missing-value markers.
        encoding: The text encoding. The default is UTF-8.
        separator: The field separator: one character, "tab" or "space".
        header: Whether the table has a row of column names.
        decimal: The decimal mark.
        dates: The order of the day and the month in dates.
        label_case: Whether to merge labels that differ only in letter case, or keep them distinct.
        free_text: Whether to keep a column of nearly unique free text, for a model that uses its words.
    """

    target: str | None = None
    task: Task | None = None
    drop: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    text: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    encoding: str | None = None
    separator: str | None = None
    header: bool | None = None
    decimal: DecimalMark | None = None
    dates: DateOrder | None = None
    label_case: LabelCase | None = None
    free_text: bool = False
    weight: str | None = None
    offset: str | None = None

    def __post_init__(self) -> None:
        if self.separator is not None:
            object.__setattr__(self, "separator", parse_separator(self.separator))
        for name in "drop", "keep", "text", "missing":
            values = getattr(self, name)
            object.__setattr__(self, name, (values,) if isinstance(values, str) else tuple(values))
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *get_args(choices)):
                raise TableError(f"{name} must be one of {get_args(choices)} or None, got {value!r}.")
