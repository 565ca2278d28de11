import numpy as np
import torch

import harness
from support.helpers import select_rows


def test_numpy_values_in_a_python_grid(project):
    received = []

    def build(scales, gain: float):
        received.append((type(scales), type(gain)))
        return project.model

    rows = project.run(
        seeds=np.arange(1),
        datasets=[
            {"use": "arrays", "path": "data.npz", "limit": np.int64(40), "classes": range(3)}
        ],
        models=[{"use": build, "scales": np.ones(3), "gain": torch.tensor(2.0)}],
        attacks=[{"use": "bim", "eps": np.linspace(0.01, 0.02, 2), "steps": np.array([10, 20])}],
    )
    assert set(received) == {(np.ndarray, float)}
    expected = project.run(attacks=[{"use": "bim", "eps": [0.01, 0.02], "steps": [10, 20]}])
    assert rows[["eps", "value"]].equals(expected[["eps", "value"]])
    assert set(rows["attack"]) == {"none", "bim(steps=10)", "bim(steps=20)", "worst-case"}


def test_labels_and_names_that_look_like_numbers_stay_text(project):
    grid = """
        name: 2.50
        datasets: [{use: arrays, path: data.npz, label: 007,
                    classes: [1.10, 1.1, 02], slice_by: class}]
        models:
          - {use: "nets.py:linear", label: 1.10, gain: 1.10}
          - {use: "nets.py:linear", label: 1.1}
        attacks: [{use: fgsm, eps: 1e-2, only: {model: 1.10}}]
        require: [{metric: accuracy, attack: none, model: 1.10, min: 0.50}]
    """
    rows = harness.run(project.write("grid.yaml", grid), quiet=True)
    assert set(rows["model"]) == {"1.10", "1.1"} and set(rows["dataset"]) == {"007"}
    assert select_rows(rows, attack="fgsm")[["model", "eps"]].values.tolist() == [["1.10", 0.01]]
    slices = (project.directory / "reports/2.50/slices.csv").read_text()
    assert all(f",{name}," in slices for name in ("1.10", "1.1", "02"))
