"""LaTeX tables, as source and as pdflatex typesets them."""

import math
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.reporting.latex import format_latex
from harness.reporting.table import Table
from harness.reporting.table_values import TableValue, summarize_seeds

HEADER = ["defense", "attack", "clean", "8/255"]
HOSTILE_LABELS = ["a_b & c% #1 $x^2$ {~}", "\\input{x} [1] *<|>", 'a--b "q" !`', "é ε ą 模型 🙂"]


def create_rate(value, half_width=0.025, **changes):
    bounds = value - half_width, value + half_width
    return replace(TableValue(value, *bounds, is_fraction=True, sign=1), **changes)


def list_body_rows(*body):
    text = format_latex([Table("title", HEADER, body, 2)])
    return [line.removesuffix(r" \\").split(" & ") for line in text.splitlines() if "&" in line][1:]


def test_rates_are_percentages_with_the_best_in_bold_and_no_duplicate_row():
    clean, other_clean = create_rate(0.867), create_rate(0.8)
    assert list_body_rows(
        ["a", "fgsm", clean, create_rate(0.5)],
        ["a", "auto", clean, create_rate(0.1)],
        ["a", "worst-case", clean, create_rate(0.1)],
        ["b", "fgsm", other_clean, create_rate(0.4)],
        ["b", "auto", other_clean, create_rate(0.31)],
        ["b", "worst-case", other_clean, create_rate(0.3)],
    ) == [
        ["a", "fgsm", r"\textbf{86.7 $\pm$ 2.5}", r"\textbf{50.0 $\pm$ 2.5}"],
        ["", "worst-case (auto)", "", r"10.0 $\pm$ 2.5"],
        ["b", "fgsm", r"80.0 $\pm$ 2.5", r"40.0 $\pm$ 2.5"],
        ["", "auto", "", r"\textbf{31.0 $\pm$ 2.5}"],
        ["", "worst-case", "", r"\textbf{30.0 $\pm$ 2.5}"],
    ]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"sign": -1}, {"sign": -1}, [False, True]),
        ({"sign": 0}, {}, [False, True]),  # the higher value is flagged
        ({"attacks": "weaker"}, {}, [False, False]),
        ({"value": 0.4001}, {}, [True, True]),  # equal as printed
    ],
)
def test_only_a_reliable_and_comparable_value_is_bold(first, second, expected):
    values = replace(create_rate(0.5), **first), create_rate(0.4, **second)
    rows = list_body_rows(*([name, "pgd", "", v] for name, v in zip("ab", values, strict=True)))
    assert [r"\textbf" in row[-1] for row in rows] == expected


def test_a_run_marks_its_best_model_and_merges_its_only_attack(reports):
    text = (reports / "frames/tables.tex").read_text()
    first_table = text.partition(r"\bottomrule")[0]
    exact, biased = (line for line in first_table.splitlines() if "fgsm" in line)
    assert exact.startswith("exact & none & worst-case (fgsm)") and exact.count(r"\textbf") == 2
    assert biased.startswith("biased") and r"\textbf" not in biased


def test_several_seeds_give_their_mean_and_standard_deviation():
    row = {"status": "ok", "unit": "", "is_fraction": True, "ci_low": 0, "ci_high": 1}
    value = summarize_seeds([row | {"value": value} for value in (0.842, 0.867, 0.892)])
    text = format_latex([Table("title", ["model", "clean"], [["a", value]], 1)])
    assert r"a & 86.7 $\pm$ 2.5 \\" in text and "standard deviation over seeds" in text


@given(st.text())
def test_no_text_adds_a_row_or_a_column(text):
    lines = format_latex([Table(text, ["a", "b"], [[text, text]], 1)]).split("\n")
    assert len(lines) == 15 and lines[10].replace(r"\&", "").count("&") == 1


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on the path")
def test_pdflatex_compiles_every_table_and_figure_within_the_page(reports, tmp_path):
    special = [math.inf, -math.inf, math.nan, -1.5]
    cells = [TableValue(x, x - 1, x + 1, is_difference=d) for x in special for d in (False, True)]
    cells += [TableValue(0.99, 0.9, 1, is_fraction=True, prefix="≤ ", flag_suffix=" !G?")]
    tables = [
        Table(
            " ".join(HOSTILE_LABELS),
            ["model", *"abcdefghi"],
            [[n, *cells] for n in HOSTILE_LABELS],
            1,
        ),
        Table("wide", ["model", *map(str, range(26))], [["a", *[create_rate(0.867)] * 26]], 1),
        Table("long", ["model", "clean"], [[f"row{n}", create_rate(0.5)] for n in range(90)], 1),
        *[Table("many", ["model", "clean"], [["a", "b"]] * 15, 1)] * 60,
    ]
    (tmp_path / "special.tex").write_text(format_latex(tables))
    inputs = "".join(
        rf"\input{{{path}}}\clearpage" for path in [*reports.glob("*/*.tex"), "special"]
    )
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage[margin=1in]{geometry}\usepackage{booktabs}"
        rf"\begin{{document}}{inputs}\pdfximage{{{next(reports.glob('*/figures/*.pdf'))}}}"
        r"\mbox{\pdfrefximage\pdflastximage}\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert result.returncode == 0, result.stdout
    assert not re.findall(r"Overfull.*|Float too large.*", result.stdout)
    text = subprocess.check_output(["pdftotext", tmp_path / "paper.pdf", "-"], text=True)
    assert text.count("86.7 ± 2.5") == 26 and "row89" in text
    assert "\\input{x}" in text and "[U+6A21]" in text
