"""Figures as SVG, PDF and PNG. Poppler is the independent reader of the PDFs."""

import io
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from harness.reporting.figures.chart import Axis, Series, create_chart
from harness.reporting.figures.drawing import transliterate_text
from harness.reporting.figures.pdf import render_pdf
from harness.reporting.figures.svg import render_svg
from support.leaderboards import MARKUP_LABEL

COORDINATES = st.tuples(*[st.floats(width=32)] * 3)


@given(st.lists(st.tuples(COORDINATES, COORDINATES), max_size=4), st.text())
def test_any_values_give_a_chart_that_parses(points, name):
    chart = create_chart([Series(0, name, 0, points)], Axis(name), Axis("y"))
    assert bool(chart) == any(np.isfinite([x[0], y[0]]).all() for x, y in points)
    assert not chart or ElementTree.fromstring(render_svg(chart)).tag.endswith("svg")
    assert not chart or render_pdf(chart).endswith(b"%%EOF\n")


def test_text_outside_the_font_stays_readable():
    assert transliterate_text("Müller ε=8… 模") == "Muller epsilon=8... \\u6a21"


@pytest.mark.skipif(not shutil.which("pdftoppm"), reason="needs poppler's tools on the path")
def test_the_pdf_has_its_font_and_text_and_looks_like_the_png(reports):
    names = {path.name for path in (reports / "classes/figures").iterdir()}
    assert len(names) == 15 and {name[-4:] for name in names} == {".svg", ".pdf", ".png"}
    path = reports / "classes/figures/arrays_linf_budget.pdf"

    def run_poppler(*command):
        result = subprocess.run(command, capture_output=True, check=True)
        assert not result.stderr
        return result.stdout

    text = run_poppler("pdftotext", path, "-").decode()
    assert "worst-case accuracy" in text and MARKUP_LABEL[:58] in text
    [font] = run_poppler("pdffonts", path).decode().splitlines()[2:]
    assert font.split()[1:4] == ["TrueType", "WinAnsi", "yes"]
    png = Image.open(path.with_suffix(".png"))
    assert png.info["dpi"] == pytest.approx((600, 600), abs=0.01)
    rendered = Image.open(io.BytesIO(run_poppler("pdftoppm", "-gray", "-r", "600", path)))
    inks = [
        np.asarray(image.convert("L").crop((0, 0, *png.size))) < 200 for image in (png, rendered)
    ]
    for ink, other_ink in (inks, inks[::-1]):  # within 0.3 mm
        assert ndimage.maximum_filter(other_ink, 15)[ink].mean() > 0.99
