"""A table of text and numbers, rendered as Markdown or terminal text with all content escaped."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tabulate import tabulate

from harness.reporting.table_values import TableValue
from harness.utils.formatting import escape_control_characters

_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
TableCell = str | TableValue


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    body: Sequence[Sequence[TableCell]]
    label_count: int  # the number of leading columns that identify a row
    note: str = ""

    def to_markdown(self) -> str:
        """Return a section with the title as its heading."""
        table = _format_rows(self._escape_rows(escape_markdown), "pipe")
        blocks = f"## {escape_markdown(self.title)}", table, escape_markdown(self.note)
        return "\n\n".join(filter(None, blocks))

    def to_text(self, width: int) -> str:
        """Return text without the title. Columns beyond `width` continue in another block."""
        rows = self._escape_rows(escape_control_characters)
        widths = [max(map(len, column)) + 4 for column in zip(*rows, strict=True)]
        blocks = split_columns(widths, self.label_count, width)
        tables = ([[row[i] for i in block] for row in rows] for block in blocks)
        text = "\n\n".join(_format_rows(table, "simple") for table in tables)
        return "\n".join(filter(None, [text, escape_control_characters(self.note)]))

    def _escape_rows(self, escape: Callable[[str], str]) -> list[list[str]]:
        return [[escape(str(cell)) for cell in row] for row in [self.header, *self.body]]


def split_columns(widths: Sequence[float], label_count: int, max_width: float) -> list[list[int]]:
    """Return blocks of column indices that fit `max_width`. Each block repeats the labels."""
    labels = list(range(label_count))
    blocks = [labels.copy()]
    for column in range(label_count, len(widths)):
        if blocks[-1] != labels and sum(widths[i] for i in [*blocks[-1], column]) > max_width:
            blocks.append(labels.copy())
        blocks[-1].append(column)
    return blocks


def _format_rows(rows: list[list[str]], style: str) -> str:
    return tabulate(rows[1:], rows[0], tablefmt=style, disable_numparse=True)


def escape_markdown(text: str) -> str:
    """An underscore inside a word is not escaped: it is not markup, and labels often have one."""
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", escape_control_characters(text))
