"""The model `onnx`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness import BadInput, Dataset, Model, Unsuitable, Wrapper, require_extra
from harness_classification.models.input_shape import get_image_shape
from harness_classification.task import TASK

with require_extra("onnx"):
    import onnx
    from onnx.reference import ReferenceEvaluator

    from harness_classification.models.onnx.graph import Graph, list_inputs, read_model

_TOLERANCE, _LOW_PRECISION_TOLERANCE = 1e-3, 0.05  # relative to the largest output


def onnx_model(dataset: Dataset, *, path: Path) -> Model:
    """The classifier in the ONNX file `path`, converted to torch so that it has gradients.

    It takes one image, NCHW or NHWC. A float input gets pixels in [0, 1], unless `normalize:` is
    set; a uint8 input gets 0 to 255. The conversion is verified against ONNX's reference evaluator.
    """
    shape, model = get_image_shape(dataset), read_model(path)
    if len(inputs := list_inputs(model)) != 1:
        raise BadInput(f"{path} has {len(inputs)} inputs, expected 1")
    input_type = inputs[0].type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(input_type.elem_type)
    batch_size, *sizes = [max(0, size.dim_value) for size in input_type.shape.dim] or [0] * 4
    network = _Classifier(
        Graph(model), *_match_layout(sizes, shape), 255 if dtype == np.uint8 else 1
    )
    pixels = np.random.default_rng(0).integers(0, 256, (batch_size or 1, *shape)) / 255
    _verify_outputs(model, network.model, network.convert(torch.tensor(pixels)), dtype, path)
    return Model(network, task=TASK)


class _Classifier(Wrapper):
    def __init__(self, model: nn.Module, is_nhwc: bool, shape: list[int], scale: int) -> None:
        super().__init__(model)
        self.is_nhwc, self.shape, self.scale = is_nhwc, shape, scale

    def convert(self, images: Tensor) -> Tensor:
        images = images.permute(0, 2, 3, 1) if self.is_nhwc else images
        images = images.reshape(-1, *self.shape) if self.shape else images
        return images if self.scale == 1 else images * self.scale

    def forward(self, images: Tensor) -> Tensor | dict[str, Tensor]:
        outputs = {
            name: value.flatten(1) if value.shape[2:] == (1, 1) else value
            for name, value in self.model(self.convert(images)).items()
        }
        return outputs if len(outputs) > 1 else next(iter(outputs.values()))


def _match_layout(sizes: list[int], shape: tuple[int, int, int]) -> tuple[bool, list[int]]:
    """Return whether the input is NHWC, and its shape if it has fewer dimensions. 0 is any size."""
    channels, height, width = shape

    def matches(*actual: int) -> bool:
        return len(sizes) == len(actual) and all(
            n in (0, m) for n, m in zip(sizes, actual, strict=True)
        )

    if matches(height, width, channels) and sizes[-1] == channels != sizes[0]:
        return True, []
    if matches(*shape):
        return False, []
    for reduced in ([height * width], [height, width]):
        if channels == 1 and matches(*reduced):
            return False, reduced
    raise Unsuitable(
        f"its input has the shape {tuple(size or 'any' for size in sizes)} per sample, but the "
        f"images are {shape} as (C, H, W); set the dataset's 'resize', 'crop' or 'channels'"
    )


def _verify_outputs(model: Any, graph: nn.Module, inputs: Tensor, dtype: Any, path: Path) -> None:
    array = (inputs.round() if dtype == np.uint8 else inputs).contiguous().numpy().astype(dtype)
    with torch.no_grad():
        outputs = graph(torch.from_numpy(array).float())
    expected = ReferenceEvaluator(model).run(None, {list_inputs(model)[0].name: array})
    is_exact = all(
        t.data_type != onnx.TensorProto.FLOAT16 for t in model.graph.initializer
    ) and all(node.op_type != "QuantizeLinear" for node in model.graph.node)
    for (name, actual), reference in zip(outputs.items(), map(np.asarray, expected), strict=True):
        error, reference = np.inf, reference.astype(float)
        if actual.shape == reference.shape:
            error = np.abs(actual.numpy() - reference).max() / max(np.abs(reference).max(), 1e-30)
        if not error <= (_TOLERANCE if is_exact else _LOW_PRECISION_TOLERANCE):
            raise BadInput(
                f"{path}: after conversion to torch, the output '{name}' differs from ONNX's "
                f"reference evaluator by a relative error of {error:.2g}"
            )
