"""Reads an ONNX file, and interprets its graph with torch operators."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import torch
from torch import Tensor, nn

from harness import BadInput
from harness_classification.models.onnx.operators import OPERATORS

OPSET = 21  # older graphs are upgraded, so that `OPERATORS` needs one form of each operator


def read_model(path: Path) -> onnx.ModelProto:
    if not path.is_file():
        raise BadInput(f"no such file: {path}")
    try:
        model = onnx.inliner.inline_local_functions(onnx.load(path, format="protobuf"))
        version = next(
            item.version for item in model.opset_import if item.domain in ("", "ai.onnx")
        )
    except Exception as error:
        raise BadInput(
            f"{path} is truncated, damaged or not an ONNX file: {error!s:.200}"
        ) from error
    # The upgrade replaces Upsample.
    names = {f"{node.domain}.{node.op_type}".lstrip(".") for node in model.graph.node}
    if unsupported := sorted(names - OPERATORS.keys() - {"Constant", "Upsample"}):
        raise BadInput(
            f"{path} has unsupported operators: {', '.join(unsupported)}; "
            "export the model without control flow, fused operators or integer kernels"
        )
    return onnx.version_converter.convert_version(model, OPSET) if version < OPSET else model


def list_inputs(model: onnx.ModelProto) -> list[Any]:
    """Old files list their weights among the inputs."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [item for item in model.graph.input if item.name not in weights]


class Graph(nn.Module):
    """Maps the single input to the outputs, by name. Every float is a float32."""

    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__()
        self.input_name = list_inputs(model)[0].name
        self.output_names = [item.name for item in model.graph.output]
        constants = {tensor.name: _to_tensor(tensor) for tensor in model.graph.initializer}
        nodes = []
        for definition in model.graph.node:
            attributes = {item.name: _read_attribute(item) for item in definition.attribute}
            if definition.op_type == "Constant":
                constants[definition.output[0]] = torch.as_tensor(*attributes.values())
                continue
            node = _Node(definition, attributes, constants)
            if node.is_constant:
                constants |= {name: value.detach() for name, value in node({}).items()}
            else:
                nodes.append(node)
        self.nodes: Any = nn.ModuleList(nodes)
        last_uses = {name: node for node in nodes for name in node.input_names}
        for name, last_node in last_uses.items():
            if name not in self.output_names and name not in constants and name:
                last_node.released_names.append(name)

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        values = {self.input_name: inputs}
        for node in self.nodes:
            values |= node(values)
            for name in node.released_names:
                del values[name]
        return {name: values[name] for name in self.output_names}


class _Node(nn.Module):
    def __init__(
        self, definition: Any, attributes: dict[str, Any], constants: dict[str, Tensor]
    ) -> None:
        super().__init__()
        self.operator, self.attributes = definition.op_type, attributes
        self.input_names, self.output_names = list(definition.input), list(definition.output)
        self.released_names: list[str] = []
        self.is_constant = all(name in constants for name in self.input_names if name)
        self.description = repr(attributes)  # a str, so that the model's digest covers it
        for index, name in enumerate(self.input_names):
            if name in constants:
                self.register_buffer(str(index), constants[name])

    def forward(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        inputs = [
            self._buffers.get(str(index), values.get(name))
            for index, name in enumerate(self.input_names)
        ]
        outputs = OPERATORS[self.operator](*inputs, **self.attributes)
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        return dict(zip(self.output_names, outputs, strict=False))


def _to_tensor(proto: Any) -> Tensor:
    array = onnx.numpy_helper.to_array(proto)
    return torch.from_numpy(array.astype(array.dtype if array.dtype.kind in "biu" else np.float32))


def _read_attribute(attribute: Any) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _to_tensor(value)
    return value.decode() if isinstance(value, bytes) else value
