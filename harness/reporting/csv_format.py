"""Format CSV text in which a spreadsheet evaluates no label as a formula."""

import re

import pandas as pd

_FORMULA_START = re.compile(r"^(?=[=+\-@\t\r])")
_NEEDS_QUOTES = re.compile(r'[",\r\n]')


def format_csv(frame: pd.DataFrame) -> str:
    escaped = {
        name: frame[name].astype(str).str.replace(_FORMULA_START.pattern, "'", regex=True)
        for name in frame.select_dtypes(exclude="number")
    }
    return frame.assign(**escaped).to_csv(index=False, lineterminator="\n")


def format_csv_field(value: object) -> str:
    """Format one field as `format_csv` does."""
    text = _FORMULA_START.sub("'", value) if isinstance(value, str) else str(value)
    return '"{}"'.format(text.replace('"', '""')) if _NEEDS_QUOTES.search(text) else text
