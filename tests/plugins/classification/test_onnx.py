import json

import pytest
import torch

from harness import BadInput, Dataset, Sample, Split, Unsuitable
from support.helpers import get_value

onnx = pytest.importorskip("onnx")

from harness_classification.models.onnx.component import onnx_model  # noqa: E402
from harness_classification.models.onnx.operators import OPERATORS  # noqa: E402
from support.onnx_graphs import GRAPHS, OUTPUTS_PATH, PIXELS, create_model  # noqa: E402

INPUTS = torch.from_numpy(PIXELS) / 255
DATASET = Dataset("classification", Split(["0"], lambda _: Sample(INPUTS[0], 0)))


def load_network(directory, *graph):
    onnx.save(create_model(*graph), directory / "net.onnx")
    return onnx_model(DATASET, path=directory / "net.onnx").network


@pytest.mark.parametrize("name", GRAPHS)
def test_outputs_equal_onnxruntimes_and_gradients_equal_finite_differences(tmp_path, name):
    network, expected = load_network(tmp_path, *GRAPHS[name]), json.loads(OUTPUTS_PATH.read_text())
    actual = torch.cat([network(row[None]) for row in INPUTS])
    torch.testing.assert_close(actual, torch.tensor(expected[name]), rtol=1e-4, atol=1e-5)
    inputs = INPUTS[:1].clone().requires_grad_()
    [gradient] = torch.autograd.grad(network(inputs)[0, 0], inputs)
    step = gradient.sign() * (0.03 if name == "quantized" else 1e-4)
    change = network(inputs + step)[0, 0] - network(inputs - step)[0, 0]
    assert (change / (2 * (gradient * step).sum())).item() == pytest.approx(1, abs=0.1)


def test_file_with_a_static_batch_has_the_exact_robust_accuracy(project):
    nodes = (
        "s = Constant<value_ints=[1,48]>() f = Reshape(x, s) y = Gemm<transB=1>(f, weight, bias)"
    )
    model = create_model(21, "float[1,3,4,4]", nodes)
    for name, value in project.model[1].named_parameters():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value.numpy(), name))
    onnx.save(model, "net.onnx", save_as_external_data=True, size_threshold=0)
    rows = project.run(
        models=[{"use": "onnx", "path": "net.onnx"}], attacks=[{"use": "bim", "eps": 0.02}]
    )
    assert get_value(rows, attack="bim") == project.compute_exact_accuracy("linf", 0.02)


def test_a_wrong_conversion_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Relu", torch.abs)
    with pytest.raises(BadInput, match="differs from ONNX's reference evaluator"):
        load_network(tmp_path, *GRAPHS["residual"])


def test_unusable_files_are_reported(tmp_path):
    with pytest.raises(BadInput, match="unsupported operators: Det"):
        load_network(tmp_path, 21, "float[N,3,9,8]", "y = Det(x)")
    with pytest.raises(Unsuitable, match=r"shape \(3, 'any', 224\) per sample.*\(3, 9, 8\)"):
        load_network(tmp_path, 21, "float[N,3,H,224]", "y = Relu(x)")
    for content in (b"", (tmp_path / "net.onnx").read_bytes()[:99]):
        (tmp_path / "net.onnx").write_bytes(content)
        with pytest.raises(BadInput, match="not an ONNX file"):
            onnx_model(DATASET, path=tmp_path / "net.onnx")
