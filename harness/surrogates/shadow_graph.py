"""Build an autograd graph beside a model's forward pass, independent of the model's own graph.

The model runs on detached tensors, exactly as in evaluation. Each torch call that depends on the
input is repeated on a shadow: a float tensor with the same values that requires a gradient.
`no_grad`, `inference_mode`, `detach`, tensor hooks, custom backward functions and the model's own
autograd calls therefore have no effect on the gradient of the shadows.
"""

import sys
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from harness.surrogates import shadow_contexts
from harness.surrogates.shadow_calls import Call, attach_gradient, compute_shadows, to_float
from harness.surrogates.shadow_contexts import record_gradients, suppress_model_errors
from harness.utils.pytree import list_tensors

_BACKWARD_CALLS = {"backward", "grad"}
_AUTOGRAD_CALLS = {"requires_grad_", "register_hook", "retain_grad", "detach_", "_grad", "_base"}
_ARITHMETIC = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_IN_PLACE_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in _ARITHMETIC.split())}


class Site(NamedTuple):
    """Identifies a tensor across passes: iterations of a loop share a site."""

    stack: tuple[Hashable, ...]
    """The function's name, then the source positions and modules of the stack, innermost first."""
    slot: int = 0
    """The index among the call's results, or `~index` among its arguments. The elements of a
    list share one, since its length may be the batch size."""


INPUT_SITE, OUTPUT_SITE = Site(("input",)), Site(("output",))


class ShadowGraph(TorchFunctionMode):
    """Subclasses replace gradients by overriding the `visit_` methods."""

    def __init__(self) -> None:
        super().__init__()
        self.shadows = WeakIdKeyDictionary()
        self._root_frame: FrameType | None = None
        self._device = torch.device("cpu")
        self._module_ids: set[int] = set()

    def visit_argument(self, site: Site, value: Tensor) -> None:
        """Called before a call reads `value`. May assign `self.shadows[value]`."""

    def visit_result(
        self, site: Site, call: Call | None, value: Tensor, shadow: Tensor | None
    ) -> Tensor | None:
        """Return the shadow of `value`. `call` is None for an input of the model."""
        return shadow

    def visit_backward(self) -> None:
        """Called when the model differentiates something itself."""

    def run(self, model: nn.Module, views: tuple[Tensor, ...], context: Mapping[str, Any]) -> Any:
        """Return the model's output, with the gradient of its shadows."""
        values, self._device = [view.detach().clone() for view in views], views[0].device
        with record_gradients():
            for view, value in zip(views, values, strict=True):
                source = view if view.requires_grad else view.detach().requires_grad_()
                shadow = self.visit_result(INPUT_SITE, None, value, source.clone())
                if shadow is not None:
                    self.shadows[value] = shadow
        self._root_frame, self._module_ids = sys._getframe(), set(map(id, model.modules()))
        try:
            with torch.no_grad(), shadow_contexts.disable_compilation(), self:
                output = model(*values, **context)
        finally:
            self._root_frame = None
        return tree_map_only(Tensor, self._attach_shadow, output)

    def _attach_shadow(self, value: Tensor) -> Tensor:
        with record_gradients():
            self.visit_argument(OUTPUT_SITE, value)
        shadow = self.shadows.get(value)
        return value.detach() if shadow is None else attach_gradient(value, shadow)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__set__":
            if func.__self__.__name__ == "data" and args[1] in self.shadows:
                self.shadows[args[0]] = self.shadows[args[1]]
            return func(*args, **kwargs)
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
            if not isinstance(result := func(*args), Tensor) or name == "grad":
                return result
        if name in _BACKWARD_CALLS:
            self.visit_backward()
        if name in _BACKWARD_CALLS | _AUTOGRAD_CALLS or torch._C._are_functorch_transforms_active():
            return func(*args, **kwargs)

        stack = (name, *self._get_stack())
        arguments, structure = tree_flatten((args, kwargs))
        tensors = {i: value for i, value in enumerate(arguments) if isinstance(value, Tensor)}
        is_in_place = 0 in tensors and _is_in_place(name, kwargs)
        with record_gradients():
            for index, argument in enumerate([*args, *kwargs.values()]):
                for value in list_tensors(argument):
                    if not isinstance(value, nn.Parameter):
                        self.visit_argument(Site(stack, ~index), value)
            shadows = {i: self.shadows[t] for i, t in tensors.items() if t in self.shadows}
            if shadows:
                for index, value in tensors.items():
                    arguments[index] = _detach_argument(value, is_in_place and index == 0)
        rng_state = shadow_contexts.get_rng_state(self._device)
        result = func(*args, **kwargs)
        if values := list_tensors(tensors[0] if is_in_place else result):
            call = Call(func, name, tensors, arguments, structure, shadows, is_in_place)
            replay = shadow_contexts.replay_rng(self._device, rng_state)
            with suppress_model_errors(), record_gradients(), replay:
                self._record_call(stack, call, values, is_list=type(result) in (list, tuple))
        return result

    def _record_call(
        self, stack: tuple[Hashable, ...], call: Call, values: list[Tensor], is_list: bool
    ) -> None:
        results = compute_shadows(call, values) if call.shadows else []
        for index, value in enumerate(values):
            shadow = results[index] if index < len(results) else None
            if shadow is not None and not (_has_backward(shadow) and shadow.shape == value.shape):
                shadow = None
            shadow = self.visit_result(Site(stack, 0 if is_list else index), call, value, shadow)
            if shadow is None:
                self.shadows.pop(value, None)
                continue
            if all(shadow is not source for source in call.shadows.values()):
                shadow.register_hook(_zero_non_finite)
            if not (call.is_in_place and self._write_shadow(value, shadow)):
                self.shadows[value] = shadow

    def _write_shadow(self, value: Tensor, shadow: Tensor) -> bool:
        """Write into the existing shadow of `value`, so that its aliases see the change too."""
        base = value._base
        with suppress(RuntimeError):  # autograd does not allow writing to every view
            if value not in self.shadows and base is not None and base not in self.shadows:
                self.shadows[base] = base_shadow = to_float(base).clone()
                geometry = value.shape, value.stride(), value.storage_offset()
                self.shadows[value] = base_shadow.as_strided(*geometry)
            if value in self.shadows and self.shadows[value].shape == value.shape:
                self.shadows[value].copy_(shadow)
                return True
        return False

    def _get_stack(self) -> Iterator[Hashable]:
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and frame is not self._root_frame:
            if frame.f_code is nn.Module._call_impl.__code__:
                # A slice of a `Sequential` is a new module on each pass.
                if (module_id := id(frame.f_locals["self"])) in self._module_ids:
                    yield module_id
            elif not frame.f_globals.get("__name__", "").startswith("torch.nn.modules.module"):
                yield _get_positions(frame.f_code)[frame.f_lasti // 2]
            frame = frame.f_back


def _has_backward(shadow: Tensor) -> bool:
    return shadow.grad_fn is not None and "NotImplemented" not in shadow.grad_fn.name()


def _is_in_place(name: str, kwargs: Mapping[str, Any]) -> bool:
    has_suffix = name.endswith("_") and not name.endswith("__")
    return has_suffix or name in _IN_PLACE_OPERATORS or bool(kwargs.get("inplace"))


def _detach_argument(value: Tensor, is_overwritten: bool) -> Tensor:
    if is_overwritten or value.is_inference():
        return value.detach().clone()
    return value.detach() if value.requires_grad else value


def _zero_non_finite(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.nan_to_num(0, 0, 0)


@cache
def _get_positions(code: CodeType) -> list[Hashable]:
    # The offset of a call instruction changes when the interpreter specializes it; this does not.
    return [(code.co_filename, *position) for position in code.co_positions()]
