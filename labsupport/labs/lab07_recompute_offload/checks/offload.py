"""Checks for offloading activations and optimizer state.

The checks run on a CPU, where memory counts as host memory if it is allocated inside a span named
"offload", and as device memory otherwise. Memory is measured without the device watch, under which
`.cpu()` and `.to(device)` make copies that the answer would not make by itself.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.profiler import record_function

from labsupport.checks import (
    Result,
    Wrong,
    calling,
    expect_close,
    judges,
    on_host,
    random_tensor,
    run_cases,
)
from labsupport.checks.devices import without_device_watch
from labsupport.checks.trials import peak_growth
from labsupport.checks.verdict import NOT_ON_GPUS
from labsupport.labs.lab07_recompute_offload import answers
from labsupport.labs.lab07_recompute_offload.checks.gpu_paths import (
    expect_back_on_device,
    expect_pinned_host_memory,
    words_used,
)
from labsupport.labs.lab07_recompute_offload.checks.shared import (
    INPUT_BYTES,
    CallLog,
    ResidualStackCase,
    expect_same_step,
    plain,
)
from labsupport.trace import Trace
from labsupport.trace.host_tensors import shares_memory

# The kinds of tensor that autograd saves. Each is made from a tensor that needs no gradient.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "an activation": lambda x: x.requires_grad_() * 2,
    "a view of an activation": lambda x: (x.requires_grad_() * 2).T,
    "an input that needs a gradient": Tensor.requires_grad_,
    "a Boolean mask": lambda x: x > 0,
    "a small vector": lambda x: x[0].clone(),
}
_WEIGHTS: dict[str, Callable[[Tensor], Tensor]] = {
    "a weight": nn.Parameter,
    "a part of a weight": lambda x: nn.Parameter(x)[1:],
    "a frozen weight": lambda x: nn.Parameter(x, requires_grad=False),
    "a view of a frozen weight": lambda x: nn.Parameter(x, requires_grad=False).T,
}


def _measure(trial: Callable[[Any], Any], cases: Sequence[Any]) -> list[Result[Any]]:
    """Run the cases on one rank, with the memory meter and without the device watch."""
    with without_device_watch():
        return list(run_cases(trial, cases, [1], record="full"))


def _round_trip(answer: Callable[..., Tensor], name: str) -> Tensor:
    """Save one tensor of the kind `name` under `answer`, and return what backward receives."""
    saved, received = (_ACTIVATIONS | _WEIGHTS)[name](random_tensor((40, 32))), list[Tensor]()

    class Save(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, saved: Tensor) -> Tensor:
            ctx.save_for_backward(saved)
            return x.clone()

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
            received.extend(ctx.saved_tensors)
            return grad, None

    x = random_tensor(()).requires_grad_()
    with record_function(f"save {name}"):
        y = answer(Save.apply, x, saved)
    with record_function(f"fetch {name}"):
        y.backward()
    hint = "`unpack` must return the values that `pack` received."
    expect_close("the saved tensor", received, saved, name, hint=hint)
    return received[0]


def _expect_moves(trace: Trace, name: str, nbytes: int) -> None:
    """Require an activation to be copied to the host and back, and a weight never to be copied."""
    save = trace.within(f"save {name}")
    is_moved = save.memory(0).host[-1] - save.memory(0).host[0] >= nbytes
    is_fetched = peak_growth(trace.within(f"fetch {name}")) >= nbytes
    if name in _WEIGHTS:
        if is_moved or is_fetched or peak_growth(save) >= nbytes:
            hint = "If a tensor or its `._base` is an `nn.Parameter`, neither hook may copy it."
            raise Wrong(f"it copies {name}", "", hint)
    elif not is_moved:
        hint = "Move every tensor that is not an `nn.Parameter` or a view of one."
        raise Wrong(f"it leaves {name} on the device", "", hint)
    elif not is_fetched:
        raise Wrong(
            "the backward pass gets the host's copy, which would fail on a GPU",
            name,
            "Copy it back with `.to(device, copy=True)`, outside the span.",
        )


def _activation_bytes(case: ResidualStackCase) -> int:
    """Count the bytes of all saved tensors except weights. A tensor saved twice counts twice."""
    sizes = []

    def measure_layer(layer: nn.Module, *inputs: Tensor) -> Tensor:
        weights = {weight.data_ptr() for weight in layer.parameters()}

        def measure(tensor: Tensor) -> Tensor:
            sizes.append(0 if tensor.data_ptr() in weights else tensor.nbytes)
            return tensor.detach()

        with saved_tensors_hooks(measure, lambda tensor: tensor):
            return layer(*inputs)

    case.step("count", measure_layer)
    return sum(sizes)


@judges(answers.offload)
def _offload(answer: Callable[..., Tensor]) -> str:
    def trial(case: ResidualStackCase) -> Any:
        steps = case.step("plain", plain), case.step("answer", answer)
        steps[0]["activation bytes"] = _activation_bytes(case)
        steps[1]["sizes"] = {n: _round_trip(answer, n).nbytes for n in _ACTIVATIONS | _WEIGHTS}
        return steps

    case = ResidualStackCase(dropout=0.3, two_inputs=True)
    for result in _measure(trial, [case]):
        hint = "`unpack` must return the values that `pack` received."
        before, after = expect_same_step(result, hint)
        if after.kept > 2 * INPUT_BYTES:
            raise Wrong(
                "the gradients are right, but activations stay on the device",
                result.case,
                f"the forward pass left {after.kept:,} bytes; its output takes {INPUT_BYTES:,}",
                "Copy `tensor.detach()`, and keep no reference to the original."
                if after.host
                else "Nothing reached the host. On a CPU, `.cpu()` copies nothing: allocate a new "
                'tensor inside `record_function("offload")`.',
            )
        if after.host > (needed := result.values[0][0]["activation bytes"]):
            raise Wrong(
                "it moves more than the activations",
                result.case,
                f"moved {after.host:,} bytes; the activations are {needed:,}",
                "Keep the weights on the device. A linear layer saves the transpose of its "
                "weight. That view is not an `nn.Parameter`, but its `._base` is.",
            )
        if after.flops != before.flops:
            raise Wrong("it recomputes", result.case, "Call `fn` once, and move what it saves.")
        for name, nbytes in result.values[0][1]["sizes"].items():
            _expect_moves(result.trace, name, nbytes)
    expect_pinned_host_memory(answer)
    with calling(""):  # The device watch sees inside the hooks only when a Function saves a tensor.
        expect_back_on_device(answer, _round_trip(answer, "an activation"))
    return "exact gradients, leaves only the output on the device, and moves no weights"


SHAPES = [(40, 30), (7,), (30, 40), (3, 3), *[(20, 50)] * 12]
UNUSED, STEPS, LR = 3, 3, 0.05  # the weight at index UNUSED never gets a gradient


class _Dtypes(NamedTuple):
    weight: torch.dtype
    state: torch.dtype

    def __str__(self) -> str:
        return f"{STEPS} steps, {self.weight} weights, {self.state} state".replace("torch.", "")


def _initial_weights(dtype: torch.dtype) -> list[Tensor]:
    return [random_tensor(shape, "w", index).to(dtype) for index, shape in enumerate(SHAPES)]


def _gradient(index: int, step: int, dtype: torch.dtype) -> Tensor | None:
    return None if index == UNUSED else random_tensor(SHAPES[index], index, step).to(dtype)


def _adamw_masters(dtype: torch.dtype, state_dtype: torch.dtype) -> list[Tensor]:
    """Return the master weights that `torch.optim.AdamW` reaches after `STEPS` steps."""
    masters = [w.to(state_dtype) for w in _initial_weights(dtype)]
    optimizer = torch.optim.AdamW(masters, lr=LR)
    for step in range(1, STEPS + 1):
        for index, master in enumerate(masters):
            grad = _gradient(index, step, dtype)
            master.grad = None if grad is None else grad.to(master.dtype)
        optimizer.step()
    return masters


def _expect_safe_copies(answer: Callable[..., None]) -> None:
    """Refuse an answer that moves the moments to the device, or reads an unfinished copy."""
    weight, state = nn.Parameter(random_tensor((4,))), on_host(random_tensor((3, 4)).abs())
    weight.grad = grad = random_tensor((4,))
    waits = words_used(answer) & {"synchronize", "query"}

    def is_on_device(x: Tensor) -> bool:
        return x.device is weight.device  # The device watch gives all such tensors one object.

    def record(name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if name == "cpu":
            on_host(result)  # The device watch does not see the answer's line behind this log.
        if name not in ("to", "copy_", "type_as") or not args:
            return
        source = args[:2][-1] if name == "copy_" else args[0]
        is_leaving = shares_memory(source, [grad]) and is_on_device(source)
        if is_leaving and kwargs.get("non_blocking") and not waits:
            hint = "The CPU would read the gradient before it arrives. Leave out `non_blocking`."
            raise Wrong(NOT_ON_GPUS, "", hint)
        has_moment = shares_memory(source, [state]) and source.storage_offset() + source.numel() > 4
        if has_moment and name != "copy_" and is_on_device(result):
            hint = "Only the gradient and the master weight may move. Update the state on the host."
            raise Wrong("it copies the moments to the device", "", hint)

    with calling("one weight"), CallLog(record):
        answer([weight], [state], 1, LR)


@judges(answers.host_adamw_step)
def _host_adamw_step(answer: Callable[..., None]) -> str:
    def trial(dtypes: _Dtypes) -> Any:
        dtype, state_dtype = dtypes
        weights = [nn.Parameter(weight) for weight in _initial_weights(dtype)]
        with record_function("offload"), torch.no_grad():
            masters = [w.to(state_dtype) for w in weights]
            states = [torch.stack([w, torch.zeros_like(w), torch.zeros_like(w)]) for w in masters]
        views = [weight.detach() for weight in weights]
        for step in range(1, STEPS + 1):
            for index, weight in enumerate(weights):
                weight.grad = _gradient(index, step, dtype)
            with record_function(f"step {step}"):
                answer(weights, states, step, LR)
        released = all(weight.grad is None for weight in weights)
        return views, states, released, _adamw_masters(*dtypes)

    low, high = torch.bfloat16, torch.float64
    cases = [_Dtypes(high, high), _Dtypes(low, torch.float32), _Dtypes(low, high)]
    for result in _measure(trial, cases):
        (weights, states, released, masters), case = result.values[0], result.case
        dtype = case.weight
        hint = (
            "Update all three rows of the state in place, and correct both moments using `step`. "
            "Also decay the master by 1 - 0.01 lr, and skip weights that have no gradient."
            if dtype == high
            else "Convert the gradient to the state's dtype before you compute with it. "
            "Start from the master, not from the rounded weight."
        )
        for weight, state, master in zip(weights, states, masters, strict=True):
            tolerance = 1e-10 if case.state == high else 2e-6
            expect_close(
                "a master weight", [state[0]], master, case, hint=hint, tolerance=tolerance
            )
            copy_hint = (
                "After the update, write the master into the weight with `copy_`. Assigning to "
                "`.data` replaces the weight's memory, and can move it to the CPU."
            )
            expect_close("a weight", [weight], state[0].to(dtype), case, hint=copy_hint)
        if not released:
            raise Wrong("it leaves gradients on the device", case, "Set each `.grad` to None.")
        memory = result.trace.within(f"step {STEPS}").memory(0)
        if (grown := memory.peak - int(memory.total[0])) > max(w.nbytes for w in weights):
            raise Wrong(
                "the update is right, but it is done on the device",
                case,
                f"the device's memory grew by {grown:,} bytes",
                'Compute on CPU tensors, inside `record_function("offload")`.',
            )
        if (grown := memory.host_peak - int(memory.host[0])) > 10 * states[0][0].nbytes:
            raise Wrong(
                "the update is right, but the host holds too much at once",
                case,
                f"its memory grew by {grown:,} bytes; the largest state is {states[0].nbytes:,}",
                "Finish one weight before you start the next.",
            )
    _expect_safe_copies(answer)
    return "matches torch.optim.AdamW, uses no device memory, and updates one weight at a time"
