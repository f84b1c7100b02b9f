"""Finds out what each storage is for, with no help from the code that is measured.

The dispatcher shows every operation, but not `nn.Parameter(...)`, `.data =`, `.grad =`,
`save_for_backward` or a storage's `resize_`. Those are wrapped for as long as a meter runs.
"""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.function import FunctionCtx
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from labsupport.trace._ledger import (
    ACTIVATIONS,
    BUFFERS,
    GRADIENTS,
    OPTIMIZER,
    PARAMETERS,
    Block,
    Ledger,
)
from labsupport.trace._ops import is_meta, tensors_in
from labsupport.trace.hooks import fake_mode, replaced


class _Pause(threading.local):
    depth = 0


class Census:
    """Keeps the ledger told of every storage, its size and its kind."""

    def __init__(self, ledger: Ledger, device: torch.device) -> None:
        self.ledger, self.pause = ledger, _Pause()
        self._on_cpu = device.type == "cpu"
        self._fake_mode = fake_mode()
        self._spans: list[str] = []
        self._born_in_optimizer: set[int] = set()
        self._result: weakref.ref[Tensor] | None = None
        self._backward, self._leaves = -1, list[Tensor]()

    @property
    def counting(self) -> bool:
        # DTensor works out shapes by running operations under a fake mode of its own.
        return not self.pause.depth and fake_mode() is self._fake_mode

    def enter_span(self, name: str) -> None:
        self._spans.append(name)

    def exit_span(self) -> None:
        if self._spans and self._spans.pop() == "optimizer" and "optimizer" not in self._spans:
            for key in self._born_in_optimizer:
                if (block := self.ledger.live.get(key)) is not None:
                    block.claim(OPTIMIZER)
            self._born_in_optimizer.clear()

    def see(self, tensor: Tensor, *, new: int = BUFFERS, old: bool = False) -> list[Block]:
        """The blocks behind a tensor. One not seen before is of kind `new`, and may be `old`."""
        if type(tensor) is not Tensor and is_traceable_wrapper_subclass(tensor):
            parts = tensors_in(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            return [block for part in parts for block in self.see(part, new=new, old=old)]
        if is_meta(tensor) or tensor.layout is not torch.strided:
            return []
        try:
            storage = tensor.untyped_storage()
        except (NotImplementedError, ValueError):  # inside `vmap`, or a lazy module's parameter
            return []
        if (block := self.ledger.live.get(id(storage))) is None:
            on_host = "offload" in self._spans and not old if self._on_cpu else tensor.is_cpu
            block = self.ledger.add(storage, on_host, backdate=old)
            block.claim(new)
            if "optimizer" in self._spans and not old:
                self._born_in_optimizer.add(id(storage))
        self.ledger.resize(block, storage.nbytes())
        return [block]

    def overlook(self, tensors: list[Tensor]) -> None:
        """Never count those of these tensors that have not been seen yet."""
        for tensor in tensors:
            if tensor.layout is torch.strided:
                storage = tensor.untyped_storage()
                if id(storage) not in self.ledger.live:
                    self.ledger.add(storage, on_host=False).counted = False

    def claim(self, tensor: Tensor | None, kind: int, *, old: bool = False) -> None:
        if tensor is not None:
            for block in self.see(tensor, old=old):
                block.claim(kind)

    def see_parameter(self, parameter: Tensor, *, old: bool = False) -> list[Block]:
        blocks = self.see(parameter, old=old)
        for block in blocks:
            block.claim(PARAMETERS)
            if id(parameter) not in block.owners:
                block.owners |= {id(parameter)}
                if old and parameter.is_leaf:
                    self.claim(parameter.grad, GRADIENTS, old=True)
        return blocks

    def before(self, inputs: list[Tensor]) -> bool:
        """Note an operation's inputs. True if one of them might turn out to be an activation."""
        self.find_saved()
        self._watch_accumulation()
        unclaimed = False
        for tensor in inputs:
            if is_parameter(tensor):
                # One made under the meter is known already, so an unknown one is older.
                self.see_parameter(tensor, old=True)
            else:
                for block in self.see(tensor):
                    unclaimed |= block.kind == BUFFERS
        return unclaimed

    def after(self, outputs: list[Tensor], forward: bool, may_save: bool) -> None:
        for tensor in outputs:
            if is_parameter(tensor):  # `set_` gives it another storage
                self.see_parameter(tensor)
            else:
                self.see(tensor, new=ACTIVATIONS if forward else BUFFERS)
        if forward and may_save and outputs and not outputs[0]._is_view():
            self._result = weakref.ref(outputs[0])

    def find_saved(self) -> None:
        """Claim what the last operation saved: its result has had a `grad_fn` only since then.

        Saved-tensor hooks would tell too, but they turn off autograd's check of in-place changes.
        """
        reference, self._result = self._result, None
        if reference is None or (result := reference()) is None or result.grad_fn is None:
            return
        for name in _saved_names(type(result.grad_fn)):
            try:
                saved = getattr(result.grad_fn, name)
            except RuntimeError:  # already released
                continue
            slots = saved if isinstance(saved, tuple) else (saved,)
            self._claim_saved(None, *(slot.data for slot in slots))

    def _claim_saved(self, _ctx: object, *values: Any) -> None:
        for tensor in tensors_in(values):
            for block in self.see(tensor):
                if tensor.nbytes >= block.nbytes:  # a batch does not make its whole data set one
                    block.claim(ACTIVATIONS)

    def _watch_accumulation(self) -> None:
        """Autograd sets `.grad` from C++. Note for which leaves, and look when backward ends."""
        node = torch._C._current_autograd_node()
        if node is None or type(node).__name__ != "AccumulateGrad":
            return
        if (backward := torch._C._current_graph_task_id()) != self._backward:
            self._backward, self._leaves = backward, []
            engine = torch.autograd.Variable._execution_engine
            engine.queue_callback(partial(self._claim_gradients, self._leaves))
        self._leaves.append(node.variable)  # type: ignore[attr-defined]

    def _claim_gradients(self, leaves: list[Tensor]) -> None:
        while leaves:
            self.claim(leaves.pop().grad, GRADIENTS)
        self._backward = -1

    def _see_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        if not self.counting:
            return
        for group in optimizer.param_groups:
            for tensor in group["params"]:
                if is_parameter(tensor):
                    self.see_parameter(tensor, old=True)
                    continue
                self.claim(tensor.grad, GRADIENTS, old=True)
                for block in self.see(tensor, old=True):
                    if not block.owners:  # even if it was a Parameter's before a cast to 16 bits
                        block.kind = OPTIMIZER
        for state in optimizer.state.values():
            for tensor in tensors_in(state.values() if isinstance(state, dict) else [state]):
                self.claim(tensor, OPTIMIZER, old=True)

    def _leave_storage(self, tensor: Tensor, _data: Tensor) -> None:
        if is_parameter(tensor):
            for block in self.see_parameter(tensor, old=True):
                block.owners -= {id(tensor)}

    def _enter_storage(self, _result: None, tensor: Tensor, _data: Tensor) -> None:
        if is_parameter(tensor):
            self.see_parameter(tensor)

    def _swap_gradient(self, tensor: Tensor, grad: object) -> None:
        for each in tensors_in((tensor.grad if tensor.is_leaf else None, grad)):
            self.claim(each, GRADIENTS)

    def _resized(self, _result: object, storage: UntypedStorage, *_: Any) -> None:
        if (block := self.ledger.live.get(id(storage))) is not None:
            self.ledger.resize(block, storage.nbytes())

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Listen to what the dispatcher does not show."""
        # The first operation under a dispatch mode imports this, and in torch 2.11 that import
        # fails on the replacements below.
        import_module("torch._dynamo")

        def wrap(call: Callable[..., Any], before: Any = None, after: Any = None) -> Any:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                if before and self.counting:
                    before(*args)
                result = call(*args, **kwargs)
                if after and self.counting:
                    after(result, *args)
                return result

            return wrapper

        def wrap_setter(name: str, before: Any, after: Any = None) -> property:
            slot = inspect.getattr_static(Tensor, name)
            return property(slot.__get__, wrap(slot.__set__, before, after), slot.__delete__)

        new = wrap(nn.Parameter.__new__, after=lambda made, *_: self.see_parameter(made))
        with ExitStack() as stack:
            for owner, name, value in (
                (nn.Parameter, "__new__", staticmethod(new)),
                (Tensor, "data", wrap_setter("data", self._leave_storage, self._enter_storage)),
                (Tensor, "grad", wrap_setter("grad", self._swap_gradient)),
                (UntypedStorage, "resize_", wrap(UntypedStorage.resize_, after=self._resized)),
                (
                    FunctionCtx,
                    "save_for_backward",
                    wrap(FunctionCtx.save_for_backward, self._claim_saved),
                ),
            ):
                stack.enter_context(replaced(owner, name, value))
            stack.enter_context(register_optimizer_step_pre_hook(self._see_optimizer))
            stack.enter_context(register_optimizer_step_post_hook(self._see_optimizer))
            yield


def is_parameter(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and isinstance(tensor, nn.Parameter)


def in_forward(inputs: list[Tensor]) -> bool:
    """Whether autograd records an operation on these inputs, or a custom Function runs it."""
    if torch.is_grad_enabled():
        return any(tensor.requires_grad for tensor in inputs)
    # `Function.apply` turns off forward-mode gradients too, which `no_grad` leaves on.
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


@cache
def _saved_names(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]
