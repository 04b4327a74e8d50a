"""Detection of a table's layout in delimited text or a sheet: its separator, header and preamble."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from statistics import median_high, mode

from stagewise.data.column_types import MISSING_AMONG_NUMBERS
from stagewise.tables.base import RawTable, TableFile
from stagewise.tables.messages import TableError, format_count, quote_value
from stagewise.tables.names import make_unique_names, normalize_name, validate_column_count
from stagewise.tables.options import ReadOptions

Row = list[str]

SAMPLE_ROWS = 200
_MAX_PREAMBLE_ROWS = 30
# The first wins a tie: commas occur inside fields far more often than the others do.
_SEPARATORS = "\t;|,"
# Approximately a number, date or time: enough to distinguish a value from a column name.
_VALUE_PATTERN = re.compile(r"[^\w]*\d[\d\WeETZ]*")
_QUOTED_OR_TAB = re.compile(r'((?<!\S)"(?:[^"]|"")*+")|\t')
# Two numbers with a space between them, or a run of spaces. `1 234` and `555 0100` are single values.
_JOINED_FIELDS = re.compile(
    r"(?!\+?\d+( \d{3,})+([.,]\d+)?$)"
    r"(([-+.\deE]*\d\.?|.* [-+]?\d*\.\d+) [-+]?\.?\d[-+.\deE]*( |$)|.*\S  +\S)"
)


@dataclass(frozen=True)
class ExpectedLayout:
    """What a model expects of a file. It determines the header of a file too short for detection.

    Attributes:
        names: The feature names.
        numeric_count: The number of numeric features.
        has_header: Whether training took `names` from a header.
        units_row: The fields of the training file's row of units. Any other row below the header is data.
            If None, a row of units is detected as in training.
    """

    names: tuple[str, ...]
    numeric_count: int
    has_header: bool
    units_row: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Layout:
    """The structure of a table, as detected from the file's first rows.

    Attributes:
        separator: The field separator. A space means any run of spaces and tabs.
        names: A column name for each field of a row.
        has_header: Whether `names` come from a header.
        padding: The generated names of the columns that have no header field, and no value in `sample`.
        skip_rows: The number of rows before the data: titles, blank rows and the header.
        skip_lines: The same count in lines, which is larger if a quoted field holds a line break.
        sample: The first data rows, each padded or truncated to the length of `names`.
        notes: Messages on what was skipped or assumed.
        units_row: The non-empty fields of the row that was skipped below the header, if any.
    """

    separator: str
    names: list[str]
    has_header: bool
    padding: frozenset[str]
    skip_rows: int
    skip_lines: int
    sample: list[Row]
    notes: list[str]
    units_row: tuple[str, ...] = ()


class LayoutFile(TableFile):
    """A file that stores a grid of fields, in which the table's `layout` has to be detected."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.names = [name for name in layout.names if name not in layout.padding]
        self.padded_names = layout.names
        self.notes = list(layout.notes)
        self.has_header = layout.has_header
        self.units_row = layout.units_row

    def _drop_padding(self, raw: RawTable) -> RawTable:
        """Return `raw` without the padding columns, unless they have values below the sampled rows."""
        empty = [name for name in self._layout.padding if raw.frame[name].null_count() == raw.frame.height]
        return replace(raw, frame=raw.frame.drop(empty))


def iter_records(data: bytes, separator: str, *, strict: bool = False) -> Iterator[Row]:
    """Return a lazy iterator over the rows of `data`, allowing spaces around quoted fields."""
    space_after_quote = re.compile(f'" +(?={re.escape(separator)}|$)')
    lines = (line.decode() for line in io.BytesIO(data))
    if separator == " ":
        lines = (_replace_tabs(line).strip() + "\n" for line in lines)
    lines = (space_after_quote.sub('"', line) for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _replace_tabs(line: str) -> str:
    """Replace each tab outside quotes by a space."""
    return _QUOTED_OR_TAB.sub(lambda match: match[1] or " ", line) if "\t" in line else line


def make_quote_error(row_number: int, error: csv.Error | None = None) -> TableError:
    """Return the error for a row whose end `iter_records` cannot find."""
    is_too_long = "limit" in str(error)  # the csv module has one exception type and no error codes
    other_cause = f", or a cell of more than {csv.field_size_limit():,} characters" if is_too_long else ""
    return TableError(
        f"Row {row_number} has a quote that is not closed where its cell ends{other_cause}. "
        'Close it, and double any quote inside the cell ("").'
    )


def is_word(field: str) -> bool:
    """Return whether `field` is anything other than a number, a date or a missing-value marker."""
    return not _VALUE_PATTERN.fullmatch(field) and field.lower() not in MISSING_AMONG_NUMBERS


def detect_text_layout(data: bytes, options: ReadOptions, expected: ExpectedLayout | None) -> Layout:
    """Detect the separator and the layout from the first rows of the delimited text `data`."""
    separator = options.separator or _find_separator(data)
    rows, error = _read_sample(data, separator)
    if error and sum(map(any, rows)) < 2:  # otherwise the full read succeeds or names the row
        raise make_quote_error(len(rows) + 1, error) from error
    return detect_layout(rows, separator, options, expected)


def detect_layout(
    records: list[Row], separator: str, options: ReadOptions, expected: ExpectedLayout | None
) -> Layout:
    """Detect the layout from `records`, a file's first rows including blank ones."""
    record_indices = [index for index, row in enumerate(records) if _count_values(row)]
    if not record_indices:
        raise TableError("The file is empty.")
    rows = [[field.strip() for field in records[index]] for index in record_indices]
    validate_column_count(max_width := max(map(len, rows)))
    if max_width < 2 and not (expected and len(expected.names) == 1):
        raise TableError(
            "The file has one column, and a model needs a target and a feature. "
            "If its separator is an unusual character, name it with --separator."
        )

    header_index, data_index = (
        _find_expected_header(rows, options, expected) if expected else _find_header(rows, options)
    )
    if data_index == len(rows) and not expected:
        raise TableError("The file has a header but no rows of data.")
    body = rows[data_index:]
    header = [""] * mode(map(len, body)) if header_index is None else _repair_header(rows[header_index], body)
    names = make_unique_names(header)
    sample = [(row + [""] * len(names))[: len(names)] for row in body]
    columns = zip(names, header, *sample, strict=True)
    padding = frozenset(name for name, *fields in columns if not any(fields))

    notes = []
    if skipped := [row for index, row in enumerate(rows[:data_index]) if index != header_index]:
        first_field = quote_value(next(filter(None, skipped[0])))
        notes.append(f"Skipped {format_count(len(skipped), 'row')} above the data, starting {first_field}.")
    if header_index is None and options.header is None and not expected:
        notes.append(
            f"Found no header, so the columns are {names[0]} to {names[-1]}. "
            "If the first row names them, pass --header."
        )
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        notes.append(
            f"The header repeats {quote_value(repeated[0])}; later columns of one name are numbered."
        )
    units_row = tuple(filter(None, rows[data_index - 1])) if header_index == data_index - 2 else ()
    skip_rows = record_indices[data_index - 1] + 1 if data_index else 0
    skip_lines = skip_rows + sum(field.count("\n") for row in records[:skip_rows] for field in row)
    has_header = header_index is not None
    return Layout(separator, names, has_header, padding, skip_rows, skip_lines, sample, notes, units_row)


def _read_sample(data: bytes, separator: str) -> tuple[list[Row], csv.Error | None]:
    """Return up to `SAMPLE_ROWS` rows of `data`, and the error that stopped the parser, if any."""
    rows: list[Row] = []
    try:
        rows.extend(islice(iter_records(data, separator), SAMPLE_ROWS))
    except csv.Error as error:
        return rows, error
    return rows, None


def _count_values(row: Row) -> int:
    return sum(1 for field in row if field.strip())


def _find_separator(data: bytes) -> str:
    """Return the separator that splits the most rows of `data`, into the most consistent field count."""

    def score_separator(separator: str) -> float:
        widths = [len(row) for row in _read_sample(data, separator)[0] if row and not row[0].startswith("#")]
        split_widths = [width for width in widths if width > 1]
        if not split_widths:
            return 0.0
        return (len(split_widths) + split_widths.count(mode(split_widths))) / (2 * len(widths))

    scores = {separator: score_separator(separator) for separator in _SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    if (best == "\t" or scores[best] < 0.25) and _mixes_spaces_and_tabs(data):
        return " "
    return " " if scores[best] < 0.25 and score_separator(" ") > 0.9 else best


def _mixes_spaces_and_tabs(data: bytes) -> bool:
    """Return whether splitting at all whitespace gives rows of one width, and splitting at tabs is wrong."""
    pairs = [
        (by_tab, by_space)
        for by_tab, by_space in zip(_read_sample(data, "\t")[0], _read_sample(data, " ")[0], strict=False)
        if _count_values(by_tab) and not by_tab[0].startswith("#")
    ]
    if not (tab_indices := [index for index, (by_tab, _) in enumerate(pairs) if _count_values(by_tab) > 1]):
        return False
    # A line of words above or below every tab is a title or a footer.
    pairs = [
        (by_tab, by_space)
        for index, (by_tab, by_space) in enumerate(pairs)
        if tab_indices[0] <= index <= tab_indices[-1] or 2 * sum(map(is_word, by_space)) <= len(by_space)
    ]
    if len({len(by_space) for _, by_space in pairs}) > 1:
        return False
    rows = [by_tab for by_tab, _ in pairs]
    trimmed_widths = {"\t".join(row).rstrip().count("\t") for row in rows}
    is_ragged = len(set(map(len, rows))) > 1 and len(trimmed_widths) > 1
    joined_count = sum(any(_JOINED_FIELDS.match(field.strip()) for field in row) for row in rows)
    return is_ragged or 2 * joined_count > len(rows)


def _find_expected_header(
    rows: list[Row], options: ReadOptions, expected: ExpectedLayout
) -> tuple[int | None, int]:
    """Return the same indices as `_find_header`, preferring the row that holds the model's names."""
    names = set(map(normalize_name, expected.names))
    match_counts = [len(names.intersection(map(normalize_name, row))) for row in rows[:_MAX_PREAMBLE_ROWS]]
    header_index: int | None
    if options.header is not False and 2 * max(match_counts) > len(names):
        header_index = match_counts.index(max(match_counts))
        data_index = header_index + _find_header(rows[header_index:], replace(options, header=True))[1]
    else:
        # In a longer file, `_find_header` can detect a header such as 0, 1, 2.
        is_data = len(rows) < 4 and 0 < expected.numeric_count <= sum(not is_word(field) for field in rows[0])
        if options.header is None and (is_data or not (expected.numeric_count or expected.has_header)):
            options = replace(options, header=False)
        header_index, data_index = _find_header(rows, options)
    if header_index is None:
        # Without a header, a row of full width is data however few values it has.
        width = mode(map(len, rows))
        return None, next((index for index in range(data_index) if len(rows[index]) == width), data_index)

    # The next row is skipped only if it holds units, because skipping data would shift every prediction.
    fields = {field for row in rows[header_index + 1 : header_index + 2] for field in row if field}
    if expected.units_row is None:
        has_units_row = data_index > header_index + 1 and fields.isdisjoint(options.missing)
    else:
        has_units_row = bool(fields) and fields <= set(expected.units_row)
    return header_index, header_index + 1 + has_units_row


def _find_header(rows: list[Row], options: ReadOptions) -> tuple[int | None, int]:
    """Return the indices in `rows` of the header, or None if there is none, and of the first data row."""
    width = mode(len(row) for row in rows[len(rows) // 2 :])
    median_value_count = median_high(map(_count_values, rows))
    are_titles = (_is_title(rows[index : index + 2], width, median_value_count) for index in range(len(rows)))
    top_index = next((index for index, is_title in enumerate(are_titles) if not is_title), 0)
    top_row, below = rows[top_index], rows[top_index + 1 :]
    numeric_indices = [index for index in range(width) if _is_value_column(_get_column_values(below, index))]
    if not (_is_header(top_row, below, numeric_indices) if options.header is None else options.header):
        # With no header to mark where the table starts, a sparse row of full width is data.
        are_data = [len(row) == width and _count_values(row) > 1 for row in rows[:top_index]]
        return None, are_data.index(True) if any(are_data) else top_index

    words = [field for index in numeric_indices for field in _get_column_values(below[:1], index)]
    if len(words) < 2 or not all(map(is_word, words)):
        return top_index, top_index + 1
    # Two rows of words: codes or groups above the names, or units below them.
    if options.target and normalize_name(options.target) in map(normalize_name, top_row):
        return top_index, top_index + 2
    return top_index + (len(set(filter(None, below[0]))) >= _count_values(top_row)), top_index + 2


def _is_title(pair: list[Row], width: int, median_value_count: int) -> bool:
    """Return whether the first row of `pair`, two adjacent rows, is a title or a comment.

    A typical data row has `width` fields, of which `median_value_count` are not empty.
    """
    row, following = pair[0], pair[-1]
    if (value_count := _count_values(row)) == 1:
        return median_value_count > 1
    if row[0].startswith("#") and (len(row) != width or following[0].startswith("#")):
        return True
    precedes_header = _count_values(following) > value_count and all(map(is_word, filter(None, following)))
    is_sparse = 2 * value_count <= median_value_count or (precedes_header and len(row) < width - 1)
    return is_sparse and is_word(next(filter(None, row)))


def _get_column_values(rows: list[Row], index: int) -> list[str]:
    """Return the field at `index` of each row, omitting missing values."""
    fields = (row[index] for row in rows if index < len(row))
    return [field for field in fields if field.lower() not in MISSING_AMONG_NUMBERS]


def _is_value_column(fields: list[str]) -> bool:
    """Return whether at least 90% of `fields` are numbers or dates."""
    word_count = sum(map(is_word, fields[1:]))  # the first may be a second header row
    return len(fields) > 1 and word_count <= 0.1 * len(fields)


def _is_header(row: Row, below: list[Row], numeric_indices: list[int]) -> bool:
    """Return whether `row` is the header of the rows `below`, whose numeric columns are `numeric_indices`.

    It is if it has words above numbers, or text unlike any below it, or consecutive positions or years.
    """
    headings = [field for index in numeric_indices for field in _get_column_values([row], index)]
    if any(map(is_word, headings)):
        return True
    text_indices = set(range(len(row))).difference(numeric_indices)
    if any(row[index] in _get_column_values(below, index) for index in text_indices):
        return False
    if not headings:
        return True
    if len(headings) < 3 or not all(field.isdecimal() and len(field) < 20 for field in headings):
        return False
    first_number = int(headings[0])  # the columns may be named by position or by year
    is_consecutive = all(int(field) == first_number + offset for offset, field in enumerate(headings))
    return is_consecutive and (first_number == 0 or first_number >= 1900)


def _repair_header(header: Row, body: list[Row]) -> Row:
    """Remove NumPy's comment prefix from `header`, and insert the field that R omits above row names."""
    header = [header[0].removeprefix("# "), *header[1:]]
    is_body_wider = all(len(row) == len(header) + 1 for row in body) and any(row[-1] for row in body)
    has_row_names = is_body_wider and len({row[0] for row in body}) == len(body)
    return ["", *header] if has_row_names else header
