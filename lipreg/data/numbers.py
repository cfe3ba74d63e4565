"""Numbers and dates as spreadsheets write them. Each function reads a Series of texts, and gives NaN where it fails."""

import pandas as pd

from lipreg.data.currencies import CURRENCY, OTHER_CURRENCY
from lipreg.data.examples import Notation

_SPACERS = " '\N{RIGHT SINGLE QUOTATION MARK}"
_YEAR_LAST = r"^([0-9]{1,2})[./-]([0-9]{1,2})[./-]([0-9]{4}|[0-9]{2})"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_NAMED = rf"[0-9]{{1,2}}[ ./-]*{_MONTH}[ ,/-]*[0-9]{{2,4}}|{_MONTH}[ -](?:[0-9]{{1,2}},? )?[0-9]{{4}}"
_YEAR_FIRST = r"[0-9]{4}[./-][0-9]{1,2}[./-][0-9]{1,2}|[12][0-9]{3}-(?:0[1-9]|1[0-2])"
_TIME = r"[0-9]{1,2}:[0-9]{2}(?::[0-9.]+)?(?: ?[ap]m)?"
DATE = rf"(?i)(?:{_YEAR_LAST}|{_YEAR_FIRST}|{_NAMED})(?:[T ,]+[0-9].*)?|{_TIME}"
# Such as 5 ft 11, 2024-Q1, Jan-24 or ZAR 50. Some currencies' codes are also words or brands: TOP 10, AMD 5600.
MAY_BE_AMOUNT = rf"^\W*(?:(?:{OTHER_CURRENCY}) ?-?)?[0-9]|[0-9][.,][0-9]|(?i:\b{_MONTH}[ -][0-9])"


def parse_numbers(text: pd.Series, decimal: str) -> tuple[pd.Series, pd.Series]:
    """Return each text's number and its unit. The number is signed, grouped, in brackets if negative, or in percent.

    Examples:
        >>> numbers, units = parse_numbers(pd.Series(["1.234,5", "12 %", "(€7)", "50 kg", "1.5"]), ",")
        >>> numbers.tolist(), units.tolist()
        ([1234.5, 0.12, -7.0, 50.0, nan], ['', '%', '€', 'kg', ''])
    """
    grouping, mark = f"[{_SPACERS}{',' if decimal == '.' else '.'}]", f"[{decimal}]"
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{grouping}[0-9]{{3}})+)"
    bare = text.str.replace("\N{MINUS SIGN}", "-").str.replace(r"^([^0-9]*)\((.*)\)$", r"-\1\2", regex=True)
    units = bare.str.replace(f"[0-9][eE][+-]?[0-9]|[-+0-9.,{_SPACERS}]", "", regex=True)
    bare = bare.str.replace(f"^([+-]?)(?:{CURRENCY}|%) ?", r"\1", regex=True)
    bare = bare.str.replace(f"([0-9]) ?[^-+0-9.,:(){_SPACERS}][^0-9]{{0,11}}$", r"\1", regex=True)
    bare = bare[bare.str.fullmatch(f"[+-]?(?:{whole}(?:{mark}[0-9]*)?|{mark}[0-9]+)(?:[eE][+-]?[0-9]+)?")]
    numbers = bare.str.replace(grouping, "", regex=True).str.replace(",", ".").astype(float).reindex(text.index)
    return numbers.mask(units == "%", numbers / 100), units


def parse_dates(text: pd.Series, known: Notation) -> tuple[pd.Series, Notation]:
    """Return the days since 1970. ``01/02/2024`` takes the order that the other texts show, or else the known one."""
    first, second, year = (part for _, part in text.str.extract(_YEAR_LAST).astype(float).items())
    days_first, days_second = (first > 12).sum(), (second > 12).sum()
    may_start_with_year = year.max() <= 31 and first.nunique() < year.nunique()
    shown = days_first != days_second and not may_start_with_year
    day_first = bool(days_first > days_second) if shown else known.get("day_first")
    unsure = first.notna() & (first != second) if day_first is None else (second if day_first else first) > 12
    written = text.str.replace(_YEAR_LAST, r"\2/\1/\3" if day_first else r"\1/\2/\3", regex=True)
    written = written.mask(text.str.fullmatch(_TIME, case=False), "1970-01-01 " + text)
    dates = pd.to_datetime(written.where(text.str.fullmatch(DATE) & ~unsure), format="mixed", utc=True, errors="coerce")
    return days(dates), Notation(dates=True, day_first=day_first)


def days(times: pd.Series) -> pd.Series:
    """Count durations in days, and dates in days since 1970."""
    spans = times if times.dtype.kind == "m" else pd.to_datetime(times, utc=True) - pd.Timestamp("1970", tz="UTC")
    return spans.dt.total_seconds().astype(float) / 86_400
