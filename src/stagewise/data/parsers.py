"""Parsers from text to float64: formatted numbers, dates, times of day and durations."""

import polars as pl

_MARKS = {"point": (".", ","), "comma": (",", ".")}
_GROUPING = r"\s'\x{2019}"
_SYMBOL = r"\s*[\p{Sc}%]\s*"
_CLOCK = (
    r"^(?<hour>[01]?[0-9]|2[0-4])[:.](?<minute>[0-5][0-9])(?:[:.](?<second>[0-6][0-9](?:\.[0-9]+)?))?"
    r"\s*(?<half>[AP]M)?\s*(?:Z|UTC|GMT)?(?:(?<sign>[-+])(?<zone_hour>[0-9]{2}):?(?<zone_minute>[0-9]{2})?)?$"
)
_DATE = (
    r"^(?<first>[0-9]{1,4}|[A-Z]{3,9})[-/.年 ]+(?<second>[0-9]{1,2}|[A-Z]{3,9})"
    r"(?:[-/.月, ]+(?<third>[0-9]{1,4})日?(?:[T, ]+(?<clock>.+))?)?$"
)
_MONTHS = ("JANUARY", "FEBRUARY", "MARCH", "APRIL", "MAY", "JUNE", "JULY", "AUGUST", "SEPTEMBER", "OCTOBER")
_MONTH_NUMBERS = {
    name[:length]: str(month)
    for month, name in enumerate((*_MONTHS, "NOVEMBER", "DECEMBER"), 1)
    for length in (3, 4, len(name))
}
_DURATION = r"^(?<days>-?[0-9]+) days?(?:,? \+?(?<clock>[0-9]{1,2}:[0-9]{2}:[0-9]{2}(?:\.[0-9]+)?))?$"
_SECONDS_PER_DAY = 86_400


def parse_numbers(text: pl.Series, decimal: str) -> pl.Series:
    """Parse `text` as float64 with a `decimal` "point" or "comma". Invalid values become null."""
    mark, thousands = _MARKS[decimal]
    if decimal == "point" or not text.str.contains(thousands, literal=True).any():
        with_point = text if decimal == "point" else text.str.replace(mark, ".", literal=True)
        values = with_point.cast(pl.Float64, strict=False)
        if values.null_count() == text.null_count() and values.is_finite().all():
            return values

    group = f"[{thousands}{_GROUPING}]"
    digits = rf"[0-9]*|[1-9][0-9]{{0,2}}({group}[0-9]{{3}})+|[1-9][0-9]?(,[0-9]{{2}})+{group}[0-9]{{3}}"
    normalized = pl.first().str.normalize("NFKC")
    stripped = (
        normalized.str.replace(rf"^(\(?[-+\x{{2212}}]?){_SYMBOL}", "${1}")
        .str.replace(f"{_SYMBOL}$", "")
        .str.replace(r"^\((.*)\)$|^\x{2212}(.*)$|^(.*[0-9])-$", "-${1}${2}${3}")
    )
    is_well_formed = stripped.str.contains(rf"^[-+]?({digits})([{mark}][0-9]*)?([eE][-+]?[0-9]+)?$")
    value = (
        stripped.str.replace_all(group, "")
        .str.replace(mark, ".", literal=True)
        .cast(pl.Float64, strict=False)
    )
    scaled = pl.when(normalized.str.ends_with("%")).then(value / 100).otherwise(value)
    parsed = pl.when(is_well_formed & value.is_finite()).then(scaled)
    return text.to_frame().select(parsed.alias(text.name)).to_series()


def has_leading_zeros(text: pl.Series) -> bool:
    """Return whether `text` holds digit strings whose leading zeros are significant, as in `007`."""
    return bool(text.str.contains(r"^0[0-9]+$").any() and not text.str.contains(r"[0-9][.,][0-9]").any())


def parse_times(text: pl.Series) -> pl.Series:
    """Parse `text` as times of day, in seconds since midnight. Invalid values become null."""
    parts = text.str.to_uppercase().str.extract_groups(_CLOCK).struct.unnest()

    def get_number(name: str) -> pl.Expr:
        return pl.col(name).cast(pl.Float64)

    half = pl.col("half")
    hour = (
        pl.when(half.is_null())
        .then(get_number("hour"))
        .otherwise(get_number("hour") % 12 + 12 * (half == "PM"))
    )
    zone = (60 * get_number("zone_hour") + get_number("zone_minute").fill_null(0)).fill_null(0)
    minutes = 60 * hour + get_number("minute") - pl.when(pl.col("sign") == "-").then(-zone).otherwise(zone)
    return parts.select((60 * minutes + get_number("second").fill_null(0)).alias(text.name)).to_series()


def parse_dates(text: pl.Series, order: str) -> pl.Series:
    """Parse `text` as dates, in seconds since 1970 in UTC. Invalid values become null.

    `order`, `"day-first"` or `"month-first"`, determines how `01/02/2024` is read. A leading year or a
    month's name is unambiguous, and under any other `order` only such dates are parsed.
    """
    parts = text.str.to_uppercase().str.extract_groups(_DATE).struct.unnest()
    first, second, third = pl.col("first"), pl.col("second"), pl.col("third")

    def format_iso_date(year: pl.Expr, month: pl.Expr, day: pl.Expr) -> pl.Expr:
        century = pl.when(year.str.len_chars() != 2).then(pl.lit("")).when(year < "69").then(pl.lit("20"))
        full_year = century.otherwise(pl.lit("19")) + year
        date = pl.concat_str(full_year, month.replace(_MONTH_NUMBERS), day, separator="-")
        # Databases use the years 1 and 9999 for an unbounded date range.
        return pl.when(full_year.str.contains("^([12][0-9]{3}|0001|9999)$")).then(date)

    date = (
        pl.when(first.str.contains("^[0-9]{4}$"))
        .then(format_iso_date(first, second, third.fill_null("1")))
        .when(first.is_in(list(_MONTH_NUMBERS)))
        .then(format_iso_date(third, first, second))
        .when(second.is_in(list(_MONTH_NUMBERS)) | (first == second) | pl.lit(order == "day-first"))
        .then(format_iso_date(third, second, first))
        .when(pl.lit(order == "month-first"))
        .then(format_iso_date(third, first, second))
    )
    days = (
        parts.select(date).to_series().str.to_date("%Y-%m-%d", strict=False).cast(pl.Int32).cast(pl.Float64)
    )
    return (days * _SECONDS_PER_DAY + parse_times(parts["clock"].fill_null("0:00"))).alias(text.name)


def parse_durations(text: pl.Series) -> pl.Series:
    """Parse pandas' duration format, such as `2 days 03:00:00`, as seconds. Invalid values become null."""
    parts = text.str.extract_groups(_DURATION).struct.unnest()
    seconds = parse_times(parts["clock"].fill_null("0:00"))
    return (parts["days"].cast(pl.Float64) * _SECONDS_PER_DAY + seconds).alias(text.name)
