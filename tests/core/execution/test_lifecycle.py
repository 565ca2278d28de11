"""Lifecycle hooks, and the progress of a running cell."""

import re
import threading
import time

import pytest

import harness
from harness import BadInput, hookimpl
from harness.utils import progress
from support.helpers import select_rows

FGSM = {"use": "fgsm", "eps": [0.01, 0.03]}


class Tracker:
    def __init__(self):
        self.cells, self.reports, self.lock = [], [], threading.Lock()  # a lock is not picklable

    @hookimpl
    def harness_cell_finished(self, labels, rows, is_cached):
        self.cells.append((labels, rows, is_cached))

    @hookimpl
    def harness_report_written(self, directory, rows, verdict):
        self.reports.append(((directory / "index.html").exists(), rows, verdict))


def test_each_cell_is_reported_once_with_its_rows(project):
    for is_cached in (False, True):
        rows = project.run(attacks=[FGSM], plugins=[tracker := Tracker()])
        assert [(labels["eps"], flag) for labels, _, flag in tracker.cells] == [
            (eps, is_cached) for eps in (0, 0.01, 0.03)
        ]
        for labels, cell_rows, _ in tracker.cells:
            expected = select_rows(rows, **labels)[cell_rows.columns]
            assert cell_rows.to_dict("records") == expected.to_dict("records")
        [(has_page, report_rows, verdict)] = tracker.reports
        assert has_page and report_rows.equals(rows) and verdict == rows.attrs["verdict"]


def test_a_cell_is_reported_before_the_next_starts_and_also_if_it_fails(project):
    tracker = Tracker()

    def failing(target, inputs, eps):
        raise RuntimeError(f"after {len(tracker.cells)} cells")

    project.run(attacks=[FGSM, {"use": failing, "eps": 0.1}], plugins=[tracker])
    [row] = tracker.cells[-1][1].to_dict("records")
    assert (len(tracker.cells), row["status"]) == (4, "failed") and "after 3 cells" in row["error"]


def test_a_failing_hook_changes_no_result(project, capsys):
    class Failing:
        @hookimpl
        def harness_report_written(self, rows, verdict):
            rows["value"], verdict["status"] = 0, "changed"
            raise ConnectionError("offline")

    rows = harness.run(project.create_grid(), plugins=[Failing(), tracker := Tracker()])
    assert "harness_report_written of Failing failed: ConnectionError" in capsys.readouterr().err
    assert rows["value"].tolist() == tracker.reports[0][1]["value"].tolist() == [0.9]
    assert rows.attrs["verdict"]["status"] == "passed"


def test_an_unknown_hook_parameter_is_rejected(project):
    class Misspelled:
        @hookimpl
        def harness_cell_finished(self, row): ...

    with pytest.raises(BadInput, match="'row'"):
        project.run(plugins=[Misspelled()])


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_shown_during_one_attack_call(project, monkeypatch, capsys, is_terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(progress, "_MIN_LOG_SECONDS", 0.01)

    def slow(target, inputs, eps):
        target.loss(inputs), target.loss(inputs)
        output, deadline = "", time.monotonic() + 20
        while not re.search(r"slow linf.*72 forward passes", output):  # 36 correct samples, twice
            assert time.monotonic() < deadline
            time.sleep(0.01)
            output += capsys.readouterr().err
        assert ("10%" if is_terminal else "4 of 40") in output
        return inputs

    rows = harness.run(project.create_grid(attacks=[{"use": slow, "eps": 0.1}]), debug=True)
    assert set(rows["status"]) == {"ok"}


def test_the_first_frame_of_a_step_shows_its_completed_work(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_POLL_SECONDS", 0.01)
    display, drawn = progress.Progress(), threading.Event()
    steps = iter([[progress.Step("remote step", total=40, completed=4)]])
    display.list_remote_steps = lambda: next(steps, None) or drawn.set() or []
    with display.track_run(1):
        assert drawn.wait(20)
    percentages = re.findall(r"remote step.*?(\d+)%", capsys.readouterr().err)
    assert set(percentages) == {"10"}


def test_a_worker_reports_progress_cells_and_saved_inputs(project, monkeypatch):
    monkeypatch.setattr(progress, "_POLL_SECONDS", 0.2)
    monkeypatch.setattr(progress, "_MIN_LOG_SECONDS", 0.01)
    marker = project.directory / "logged"

    def touch_marker(_, message):
        if message.endswith("4 of 40, 36 forward passes"):
            marker.touch()

    def wait_for_marker(target, inputs, eps):
        target.loss(inputs)
        deadline = time.monotonic() + 60
        while not marker.exists():
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return inputs + eps

    monkeypatch.setattr(progress.Progress, "log", touch_marker)
    attacks = [{"use": wait_for_marker, "eps": 0.1, "save_inputs": True}]
    options = {"out": "out", "workers": 1, "plugins": [tracker := Tracker()]}
    harness.run(project.create_grid(attacks=attacks), **options)
    assert [rows["status"][0] for _, rows, _ in tracker.cells] == ["ok", "ok"]
    [path] = project.output_directory.rglob("*.npz")
    assert harness.load_saved_inputs(path.parent).test.read(1).inputs.equal(project.inputs[1] + 0.1)
