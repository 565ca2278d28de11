"""index.html in a real browser."""

import io
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from ruamel.yaml import YAML

from harness.reporting.results import load_results
from harness.reporting.writer import write_report
from support.frames import EPS, ERRORS, GAIN, IDS, WEATHER
from support.leaderboards import MARKUP_LABEL

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the path")


@pytest.fixture(scope="module")
def shared_page():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()
        problems = []
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: is_local(request.url) or problems.append(request.url))
        yield page, problems


def is_local(url):
    return url.startswith("data:") or url.partition("#")[0].endswith(".html")


@pytest.fixture
def open_page(shared_page, reports):
    """Open the page of an output directory. No script error or request may occur in the test."""
    page, problems = shared_page

    def open_directory(directory="classes", fragment="", width=1200):
        page.set_viewport_size({"width": width, "height": 500})
        address = (reports / directory / "index.html").as_uri() + fragment
        if page.url.partition("#")[0] == address.partition("#")[0]:
            page.goto("about:blank")
        page.goto(address)
        return page

    problems.clear()
    yield open_directory
    assert not problems and not page.evaluate("window.ran")


def read_column(page, name):
    return page.locator(f"tr.entry td.{name}").all_inner_texts()


def test_sort_filter_and_open_a_row(open_page):
    page = open_page()
    assert read_column(page, "model") == ["linear", MARKUP_LABEL, "negated"]
    assert read_column(page, "rank") == ["1", "1", "3"] and page.is_hidden("#verdict")
    page.select_option("#budget", "0.02")
    assert read_column(page, "model")[2] == MARKUP_LABEL
    assert read_column(page, "value")[2].startswith("≤ ")
    assert "Unranked: missing pgd at 0.02" in read_column(page, "notes")[2]
    page.check("#ranked")
    assert read_column(page, "model") == ["linear", "negated"]
    page.fill("#search", "LIN  ear")
    assert read_column(page, "model") == ["linear"] and page.locator("#plots svg").count() == 3
    visible_count = page.locator("#plots [data-entry]:not(.dim)").count()
    assert page.locator("#plots .dim").count() == 2 * visible_count
    page.locator("tr.entry").click()
    assert "torch" in page.inner_text("tr.details")
    page.locator("tr.entry").press("Enter")
    assert page.locator("tr.details").count() == 0
    widths = page.locator("#samples img").evaluate_all("xs => xs.map(x => x.naturalWidth)")
    assert widths == [4] * 12


def test_a_focused_row_leaves_other_keys_to_the_browser(open_page):
    page = open_page()
    rows = page.locator("tr.entry")
    rows.first.press("Tab")
    assert rows.nth(1).evaluate("row => row === document.activeElement")
    rows.first.locator(".model").select_text()
    rows.first.press("Control+c")
    assert page.evaluate("navigator.clipboard.readText()").strip() == "linear"
    offset = page.evaluate("scrollY")
    page.keyboard.press("PageDown")
    page.wait_for_function("offset => scrollY > offset", arg=offset)
    rows.first.press(" ")
    assert page.locator("tr.details").count() == 1


def test_a_changed_fragment_opens_its_leaderboard(open_page, reports):
    page = open_page()
    boards = json.loads((reports / "classes/leaderboard.json").read_text())["boards"]
    page.evaluate("id => { location.hash = `board=${id}` }", boards[1]["id"])
    page.locator("#title", has_text="linf 0.02").wait_for()
    assert page.input_value("#budget") == "0.02" and page.is_hidden("#missing-board")
    page.evaluate("location.hash = '1'")
    page.locator("#missing-board").wait_for()


def test_the_order_survives_a_reload(open_page):
    page = open_page()
    page.select_option("#budget", "0.02")
    page.get_by_role("button", name="Worst case").click(click_count=2)
    assert read_column(page, "model")[0] == "negated"
    page.reload()
    assert read_column(page, "model")[0] == "negated" and page.input_value("#budget") == "0.02"
    assert page.inner_text("th[aria-sort=ascending]") == "Worst case"


def test_back_restores_the_search_with_its_filter(open_page, reports):
    page = open_page()
    page.fill("#search", "neg")
    page.goto((reports / "frames/index.html").as_uri())
    page.go_back()
    assert page.input_value("#search") == "neg" and read_column(page, "model") == ["negated"]
    page.select_option("#budget", "0.02")
    page.fill("#search", "")
    page.go_back()
    page.locator("#title", has_text="linf 0.01").wait_for()
    assert page.input_value("#search") == "neg" and read_column(page, "model") == ["negated"]


def test_a_link_survives_a_merge_whose_datasets_are_named_apart(open_page, reports, project):
    page = open_page()
    page.select_option("#budget", "0.02")
    fragment, values = page.evaluate("location.hash"), read_column(page, "value")
    project.run(datasets=[{"use": "arrays", "path": "data.npz", "limit": 30}])
    write_report(load_results([project.output_directory, reports / "classes"]), Path("merged"))
    page = open_page(project.directory / "merged", fragment)
    assert page.locator("#dataset option").all_inner_texts() == ["arrays, n=30", "arrays, n=40"]
    assert page.inner_text("#title") == "arrays, n=40: accuracy, linf 0.02"
    assert read_column(page, "value") == values


@pytest.mark.parametrize(
    ("directory", "width"), [("classes", 360), ("frames", 390), ("frames", 720)]
)
def test_no_value_is_cut_off(open_page, directory, width):
    page = open_page(directory, width=width)
    page.locator("tr.entry").first.click()
    overflows = "xs => xs.map(x => x.scrollWidth - x.clientWidth)"
    assert not any(
        page.locator("html, .scroll" if width < 700 else "#breakdowns .scroll").evaluate_all(
            overflows
        )
    )
    edges = "xs => xs.map(x => x.getBoundingClientRect().right)"
    assert width / 3 < min(page.locator("td.value b").evaluate_all(edges))
    assert max(page.locator("td b").evaluate_all(edges)) < width


def test_a_plot_can_be_downloaded(open_page, reports):
    page, contents = open_page(), {}
    for file_format in ("SVG", "PNG"):
        with page.expect_download() as event:
            page.get_by_role("button", name=f"Download {file_format}").first.click()
        assert event.value.suggested_filename.endswith(f"linf_budget.{file_format.lower()}")
        contents[file_format] = Path(event.value.path()).read_bytes()
    assert contents["SVG"] == (reports / "classes/figures/arrays_linf_budget.svg").read_bytes()
    image = Image.open(io.BytesIO(contents["PNG"])).convert("RGB")
    assert image.width == 2100 and (np.asarray(image) == (0x00, 0x72, 0xB2)).all(-1).sum() > 1000


def test_a_button_copies_the_grid(open_page, reports):
    page = open_page()
    page.locator("tr.entry").first.click()
    page.get_by_role("button", name="Copy").click()
    page.get_by_role("button", name="Copied").wait_for()
    entries = json.loads((reports / "classes/leaderboard.json").read_text())["entries"]
    copied = page.evaluate("navigator.clipboard.readText()")
    assert YAML(typ="safe").load(copied) == entries[1]["grid"]


def test_close_latencies_are_plotted_close_together_with_intervals(open_page, reports, tmp_path):
    shutil.copytree(reports / "classes/store", tmp_path / "store")
    for index, path in enumerate((tmp_path / "store/summaries").iterdir()):
        summary, latency = json.loads(path.read_text()), 0.1 + 0.0004 * index
        [row] = (row for row in summary["rows"] if row["metric"] == "latency")
        row.update(value=latency, ci_low=latency - 0.002, ci_high=latency + 0.002)
        path.write_text(json.dumps(summary))
    write_report(load_results([tmp_path]), tmp_path)
    plot = open_page(tmp_path).locator("#plots svg").last
    assert "latency" in ElementTree.fromstring(plot.evaluate("x => x.outerHTML"))[0].text
    boxes = "xs => xs.map(x => x.getBBox()).map(box => [box.x, box.width])"
    lefts, widths = np.transpose(plot.locator("path[opacity='0.45']").evaluate_all(boxes))
    assert len(lefts) == 3 and np.ptp(lefts) < 10
    assert widths == pytest.approx(np.ptp(lefts) * 0.004 / 0.0008, rel=0.05)


def test_the_page_opens_on_the_verdict_and_its_misses(open_page):
    page = open_page("frames")
    assert page.inner_text("#verdict h2") == "Missed: 2 of 3 requirements not met"
    assert page.locator("#verdict").bounding_box()["y"] < 120
    slice_miss, frame_miss, met = page.locator(".requirement").all_inner_texts()
    assert "weather=night" in slice_miss and IDS[ERRORS.argmax()] in frame_miss
    assert met.startswith("MET")


def test_the_page_has_the_lead_the_slices_the_ranges_and_the_worst_frames(open_page):
    page, errors = open_page("frames"), ERRORS + GAIN * EPS
    assert "lead of exact over biased, 0.250 px, is significant" in page.inner_text("#lead")
    titles = page.locator("#breakdowns h2").all_inner_texts()
    assert titles == ["epe (px) by weather", "depth-error (m) by range"]
    page.fill("#search", "exact")
    expected = [errors[name == WEATHER].mean() for name in ("day", "night")]
    expected += [np.mean(150 / disparity - 150 / (disparity + errors)) for disparity in (30, 10)]
    actual = page.locator("#breakdowns td b").all_inner_texts()
    assert list(map(float, actual)) == pytest.approx(expected, rel=5e-3)
    worst_ids = page.locator("#worst-samples td:first-child").all_inner_texts()
    assert worst_ids == [IDS[index] for index in np.argsort(-errors)[:5]]


def test_clean_and_perturbed_maps_are_side_by_side(open_page):
    page = open_page("frames")
    for name in ("disparity", "error up to 20 px"):
        clean, perturbed = (
            page.get_by_alt_text(f"{name}, {kind}", exact=True).bounding_box()
            for kind in ("clean", "perturbed")
        )
        assert clean["y"] == perturbed["y"] and clean["x"] + clean["width"] < perturbed["x"]


def test_the_page_shows_certified_values_beside_the_worst_case(open_page, project):
    def certify(target, inputs, eps):
        return inputs[:, 0, 0, 0] < 0

    attacks, certifiers = [{"use": "fgsm", "eps": 0.01}], [{"use": certify, "eps": [0.01, 0.02]}]
    project.run(attacks=attacks, certifiers=certifiers)
    page = open_page(project.output_directory)
    page.select_option("#budget", index=0)
    assert read_column(page, "certified")[0].startswith("0.000")
    page.select_option("#budget", index=1)
    assert page.inner_text("th.value") == "Certified" and not read_column(page, "certified")
