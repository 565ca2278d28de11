"""Typeset tables as papers print them. The output requires only the package booktabs."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from harness.reporting.grouping import group_by
from harness.reporting.table import Table, TableCell, split_columns
from harness.reporting.table_values import TableValue
from harness.storage.schemas import CERTIFIED, WORST_CASE
from harness.utils.formatting import escape_control_characters

_ESCAPES = {
    **{char: f"\\{char}" for char in "#$%&_{}"},
    **{char: f"{{{char}}}" for char in "[]*`"},  # a line break or a ligature would consume them
    **{char: f"${char}$" for char in "<>|"},
    **{"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"},
    **{"±": r"$\pm$", "≤": r"$\leq$", "≥": r"$\geq$", '"': r'\texttt{"}'},
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))
_GREEK_NAMES = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi"
_GREEK_NAMES += " o pi rho varsigma sigma tau upsilon phi chi psi omega"
_ESCAPES |= {chr(0x3B1 + n): f"$\\{s}$" for n, s in enumerate(_GREEK_NAMES.split()) if s != "o"}
_MARKUP = re.compile(r"\\text\w+|[\\{}$^_]")
_CONDITION_LABELS = "attack", "budget", "slice"  # rows compete only if these are equal
_MAX_WIDTH, _CHARACTER_WIDTH, _COLUMN_GAP = 465, 4.6, 8  # points; a page with margins of 1 inch
_MAX_CELL_WIDTH = 160
_MAX_LINES, _MAX_PENDING_FLOATS = 40, 16  # LaTeX cannot break a float, and queues only a few

_Body = list[list[TableCell]]


def format_latex(tables: Iterable[Table]) -> str:
    blocks = [r"% Needs \usepackage{booktabs}"]
    for number, text in enumerate(chain.from_iterable(map(_format_floats, tables)), 1):
        blocks.extend([text] if number % _MAX_PENDING_FLOATS else [text, r"\clearpage"])
    return "\n\n".join(blocks) + "\n"


def escape_latex(text: str) -> str:
    escaped = "".join(map(_escape_character, escape_control_characters(text)))
    return re.sub(r"-(?=-)", "-{}", escaped)


def _escape_character(char: str) -> str:
    if char.isascii() or char in _ESCAPES:
        return _ESCAPES.get(char, char)
    letter, *marks = list(unicodedata.normalize("NFD", char))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return rf"\{_ACCENTS[marks[0]]}{{{letter}}}"
    # pdfTeX would stop at it. Only XeTeX and LuaTeX define \Uchar.
    return rf"\ifdefined\Uchar{{}}{char}\else{{[U+{ord(char):04X}]}}\fi{{}}"


def _format_floats(table: Table) -> Iterator[str]:
    """Yield several floats if the table exceeds the width or the height of a page."""
    table = _convert_to_percent(table)
    body = [list(row) for row in table.body]
    _keep_best_signs(table, body)
    body = _merge_duplicate_rows(table, body)
    caption, count = _format_caption(table, body), table.label_count
    widths = [max(map(_estimate_width, column)) for column in zip(table.header, *body, strict=True)]
    row_count = max(1, _MAX_LINES // math.ceil(max(widths) / _MAX_CELL_WIDTH))
    widths = [min(width, _MAX_CELL_WIDTH) + _COLUMN_GAP for width in widths]
    for columns in split_columns(widths, count, _MAX_WIDTH):
        for start in range(0, len(body), row_count):
            header: list[TableCell] = [table.header[n] for n in columns]
            rows = [[row[n] for n in columns] for row in body[start : start + row_count]]
            lines = [
                *(r"\begin{table}[tbp]", r"\centering", rf"\caption{{{caption}}}"),
                r"\smallskip\small\setlength{\tabcolsep}{4pt}",
                rf"\begin{{tabular}}{{{'l' * count}{'c' * (len(columns) - count)}}}",
                *(r"\toprule", _format_row(header), *_format_body(header, rows, count)),
                *(r"\bottomrule", r"\end{tabular}", r"\end{table}"),
            ]
            yield "\n".join(lines)
            caption = f"{escape_latex(table.title)}, continued."


def _list_values(cells: Iterable[TableCell]) -> list[TableValue]:
    return [c for c in cells if isinstance(c, TableValue) and not math.isnan(c.value)]


def _convert_to_percent(table: Table) -> Table:
    """Convert each column of fractions. The title says so if all are, and otherwise the header."""
    columns = [_list_values(column) for column in zip(*table.body, strict=True)]
    numeric = {n for n, values in enumerate(columns) if values}
    indices = {n for n in numeric if all(v.is_fraction and not v.unit for v in columns[n])}
    body = [
        [
            c.to_percent() if n in indices and isinstance(c, TableValue) else c
            for n, c in enumerate(r)
        ]
        for r in table.body
    ]
    if indices and indices == numeric:
        unit = "percentage points" if columns[min(indices)][0].is_difference else "%"
        return replace(table, title=f"{table.title}, in {unit}", body=body)
    header = [f"{name} (%)" if n in indices else name for n, name in enumerate(table.header)]
    return replace(table, header=header, body=body)


def _keep_best_signs(table: Table, body: _Body) -> None:
    """Clear `sign` of each value but the best of its column and condition, as they are printed."""
    labels = table.header[: table.label_count]
    for column in range(table.label_count, len(table.header)):
        ignored = "attack" if table.header[column] == "clean" else ""
        keys = [n for n, name in enumerate(labels) if name in _CONDITION_LABELS and name != ignored]
        others = [n for n, name in enumerate(labels) if name not in _CONDITION_LABELS]
        for rows in group_by(body, lambda row: tuple(row[n] for n in keys)).values():  # noqa: B023
            values = [value for value in _list_values(row[column] for row in rows) if value.sign]
            best = max(map(_get_score, values), default=None)
            has_competitors = len({tuple(row[n] for n in others) for row in rows}) > 1
            is_comparable = has_competitors and len({value.attacks for value in values}) == 1
            for row in rows:
                cell = row[column]
                if isinstance(cell, TableValue) and not (
                    is_comparable and _get_score(cell) == best
                ):
                    row[column] = replace(cell, sign=0)


def _get_score(value: TableValue) -> float:
    return value.sign * round(value.value, value.digits)


def _merge_duplicate_rows(table: Table, body: _Body) -> _Body:
    """A row that equals the worst case or the certified row becomes a label of that row."""
    if "attack" not in table.header[: table.label_count]:
        return body
    column = table.header.index("attack")

    def get_content(row: list[TableCell]) -> tuple[str, ...]:
        cells = row[:column] + row[column + 1 :]
        return tuple(
            str(replace(c, flag_suffix="")) if isinstance(c, TableValue) else c for c in cells
        )

    duplicates: list[list[TableCell]] = []
    for rows in group_by(body, get_content).values():
        parts: list[list[TableCell]] = []  # each combined row follows the rows that it combines
        for row in rows:
            if row[column] not in (WORST_CASE, CERTIFIED):
                parts.append(row)
            elif parts:
                row[column] = f"{row[column]} ({', '.join(str(part[column]) for part in parts)})"
                duplicates, parts = duplicates + parts, []
    duplicate_ids = set(map(id, duplicates))
    return [row for row in body if id(row) not in duplicate_ids]


def _format_caption(table: Table, body: _Body) -> str:
    values = _list_values(cell for row in body for cell in row)
    estimates = [value for value in values if value.format_half_widths()]
    notes = {
        "± spans the 95% confidence interval": any(
            not (value.has_seeds or value.is_difference) for value in estimates
        ),
        "± is the standard deviation over seeds": any(value.has_seeds for value in estimates),
        "brackets give the 95% confidence interval": any(v.is_difference for v in estimates),
        "the best value under each condition is bold": any(value.sign for value in values),
        "superscript letters are reliability flags": any(value.flag_suffix for value in values),
        "≤ and ≥ mark the bound of an unranked entry": any(value.prefix for value in values),
    }
    legend = "; ".join(note for note, applies in notes.items() if applies)
    sentences = f"{table.title}.", legend and f"{legend[0].upper()}{legend[1:]}.", table.note
    return escape_latex(" ".join(filter(None, sentences)))


def _format_body(header: list[TableCell], rows: _Body, label_count: int) -> Iterator[str]:
    """Separate the rows of each model and defense, and print their labels and clean value once."""
    names = header[:label_count]
    count = next((n for n, name in enumerate(names) if name in _CONDITION_LABELS), 0)
    groups = group_by(rows, lambda row: tuple(row[:count]))
    previous: list[TableCell] = []
    for group in groups.values() if count and len(groups) < len(rows) else [rows]:
        yield r"\midrule"
        for row in group:
            is_repeated = [
                bool(count) and row[: n + 1] == previous[: n + 1] for n in range(label_count)
            ]
            has_clean_value = "attack" in names and is_repeated[names.index("attack") - 1]
            is_repeated += [has_clean_value and name == "clean" for name in header[label_count:]]
            yield _format_row(["" if r else c for c, r in zip(row, is_repeated, strict=True)])
            previous = row
        previous = []


def _format_row(cells: list[TableCell]) -> str:
    texts = (_format_text(c) if isinstance(c, str) else _format_value(c) for c in cells)
    return " & ".join(texts) + r" \\"


def _format_text(text: str) -> str:
    """Wrap a long text, also within the options of a label such as name(a=1,b=2)."""
    if _estimate_width(text) <= _MAX_CELL_WIDTH:
        return escape_latex(text)
    content = r"\allowbreak{}".join(map(escape_latex, re.split(r"(?<=[,=])(?=\S)", text)))
    return rf"\parbox[t]{{{_MAX_CELL_WIDTH}pt}}{{\raggedright {content}\strut}}"


def _format_value(cell: TableValue) -> str:
    def format_number(number: float) -> str:
        text = cell.format_number(number).replace("inf", r"$\infty$").replace("nan", "n/a")
        return text.replace("-", "$-$").replace("$$", "")

    text = format_number(cell.value)
    if cell.is_difference and not math.isnan(cell.low):
        text += f" [{format_number(cell.low)}, {format_number(cell.high)}]"
    elif widths := cell.format_half_widths():
        text += (r" $\pm$ {}", "$^{{+{}}}_{{-{}}}$")[len(widths) - 1].format(*widths)
    text = escape_latex(cell.prefix) + (rf"\textbf{{{text}}}" if cell.sign else text)
    letters = cell.flag_suffix.removeprefix(" !")
    return text + (letters and rf"\,\textsuperscript{{{letters}}}")


def _estimate_width(cell: TableCell) -> float:
    visible = cell if isinstance(cell, str) else _MARKUP.sub("", _format_value(cell))
    # Capitals are wider, and other characters may be replaced by their code.
    count = sum(8 if not char.isascii() else 1.6 if char.isupper() else 1 for char in visible)
    return _CHARACTER_WIDTH * count
