"""Builds the graph of a classifier from `torch.export`."""

import io
import operator
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_leaves

from harness import Task, Unsuitable
from harness_bounds.nodes import Graph, Node
from harness_bounds.operators import Converter, UnsupportedOperator

_ORDER_PRESERVING_HEADS = torch.ops.aten._softmax.default, torch.ops.aten._log_softmax.default
_UNAVAILABLE = object()  # a further result of an operator, such as the indices of max pooling


class _Predictor(nn.Module):
    def __init__(self, task: Task, model: nn.Module) -> None:
        super().__init__()
        self.model, self._predict = model, task.predict

    def forward(self, inputs: Tensor) -> Tensor:
        return self._predict(self.model, inputs.clone())


class ExportedClassifier:
    """The operators of a model in eval mode. Its weights are read each time a graph is built."""

    def __init__(self, task: Task, model: nn.Module, sample: Tensor) -> None:
        """sample: a batch of one input."""
        predictor = _Predictor(task, model)
        try:
            # On a data-dependent branch, torch prints the partial graph.
            with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
                program = torch.export.export(predictor, (sample.clone(),)).run_decompositions()
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip().partition('\n')[0]:.200}"
            raise Unsuitable(f"torch.export cannot trace the model ({cause})") from None
        self._graph, self._device, signature = program.graph, sample.device, program.graph_signature
        tensors: dict[str, Any] = dict(program.constants)
        tensors.update(predictor.named_parameters(remove_duplicate=False))
        tensors.update(predictor.named_buffers(remove_duplicate=False))
        specs = (spec for spec in signature.input_specs if spec.kind != InputKind.USER_INPUT)
        self._constants = {spec.arg.name: tensors[str(spec.target)] for spec in specs}
        self._output = next(n for n in self._graph.nodes if n.name in signature.user_outputs)
        self.head: Callable[[Tensor], Tensor] = lambda logits: logits
        """Maps the graph's output to the model's. A final softmax is left out of the graph."""
        if self._output.target in _ORDER_PRESERVING_HEADS and self._output.args[1] in (1, -1):
            head, self._output = self._output.target, self._output.args[0]
            self.head = lambda logits: head(logits, 1, False)

    def build_graph(self) -> Graph:
        """Raise `Unsuitable` for an unsupported operator. The graph is differentiable."""
        values: dict[fx.Node, Any] = {}
        converter = Converter(self._device)
        for call in self._graph.nodes:
            if call.op == "placeholder":
                values[call] = self._constants.get(call.name)
                if call.name not in self._constants:
                    values[call] = input_node = Node(call.meta["val"].shape)
            else:
                try:
                    values[call] = _evaluate_call(call, values, converter)
                except UnsupportedOperator as error:
                    raise Unsuitable(_describe_call(call, str(error))) from None
            if call is self._output:
                break
        if not isinstance(output := values[self._output], Node):
            raise Unsuitable("the model's output does not depend on its input")
        return Graph([input_node, *_sort_nodes(output, {input_node})])


def _evaluate_call(call: fx.Node, values: dict[fx.Node, Any], converter: Converter) -> Any:
    resolved: Any = fx.map_arg((call.args, call.kwargs), values.__getitem__)
    arguments, keywords = resolved
    target: Any = call.target
    if target is operator.getitem:
        return arguments[0][arguments[1]] if arguments[1] < len(arguments[0]) else _UNAVAILABLE
    leaves = tree_leaves(resolved)
    is_random = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
    if not hasattr(target, "overloadpacket") or is_random or any(x is _UNAVAILABLE for x in leaves):
        raise UnsupportedOperator
    if not (results := tree_leaves(call.meta.get("val"))) or results[0] is None:
        return None  # an assertion
    if not any(isinstance(leaf, Node) for leaf in leaves):
        result = target(*arguments, **keywords)
        return result.zero_() if "empty" in target.name() else result
    if results[0].dtype != torch.float32:
        raise UnsupportedOperator(f"to {results[0].dtype}")
    return converter.convert_call(target, tuple(results[0].shape), *arguments, **keywords)


def _describe_call(call: fx.Node, detail: str) -> str:
    name = getattr(call.target, "overloadpacket", call.target)
    path, module = [("", ""), *call.meta.get("nn_module_stack", {}).values()][-1]
    location = f" in {module.rpartition('.')[2]} '{path.removeprefix('model.')}'" * ("." in path)
    return f"bound propagation does not support {f'{name} {detail}'.strip()}{location}"


def _sort_nodes(output: Node, visited: set[Node]) -> Iterator[Node]:
    """Yield the unvisited nodes that `output` depends on, each after its sources."""
    stack = [output]
    while stack:
        if pending := [source for source in stack[-1].sources if source not in visited]:
            stack += pending
        elif (node := stack.pop()) not in visited:
            visited.add(node)
            yield node
