"""The check of `context_parallel_stage`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from labsupport.checks import Wrong, allow_only, expect_close, judges, random_tensor, run_cases
from labsupport.checks.composition import CONFIG
from labsupport.checks.models import expect_named, gradients, randomised
from labsupport.framework import Stage
from labsupport.labs.lab12_ring_attention.answers import zigzag_positions
from labsupport.labs.lab22_project_5d import answers
from labsupport.model import Transformer

_SEQ_LEN, _RANKS = 12, 3
_KEPT = (
    "Tensor parallelism, zero bubble and ZeRO-3 rely on the stage's modules, their hooks and their "
    "names. Change only each `attention.core`."
)
_FORWARD = (
    "Every block of the stage needs ring attention. The ring functions take the positions of all "
    "ranks, and not only this rank's row."
)
_BACKWARD = (
    "Autograd cannot differentiate the ring's messages. Call `ring_attention_backward` from the "
    "`backward` of a `torch.autograd.Function`, and keep each call's tensors in its own `ctx`."
)


def _stage() -> Stage:
    """A last stage of two blocks, whose numbers do not start at 0."""
    return Stage(randomised(Transformer(replace(CONFIG, layers=4)), "context"), 1, 2)


def _two_micro_batches(stage: Stage, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Run two forward passes before any backward pass. Return the logits and the input gradient."""
    x = random_tensor((2, 1, _SEQ_LEN, CONFIG.width), "x")[:, :, positions].requires_grad_()
    logits = torch.stack([stage(micro_batch, positions) for micro_batch in x])
    logits.backward(random_tensor((2, 1, _SEQ_LEN, CONFIG.vocab), "grad")[:, :, positions])
    assert x.grad is not None
    return logits.detach(), x.grad


def _structure(stage: Stage) -> dict[str, object]:
    named = [*stage.named_modules(), *stage.named_parameters()]
    return {name: part for name, part in named if ".core" not in name}


@judges(answers.context_parallel_stage)
def _context_parallel_stage(answer: Callable[..., Any]) -> str:
    split = zigzag_positions(_SEQ_LEN, _RANKS)

    def trial(_: str) -> tuple[Any, ...]:
        stage = _stage()
        before = _structure(stage)
        positions = answer(stage, _SEQ_LEN)
        after = _structure(stage)
        changed = [name for name in before | after if before.get(name) is not after.get(name)]
        logits, x_grad = _two_micro_batches(stage, split[dist.get_rank()])
        return positions, changed, logits, x_grad, gradients(stage)

    (result,) = run_cases(trial, [""], [_RANKS])
    positions, changed, logits, x_grads, terms = zip(*result.values, strict=True)
    hint = "Return this rank's row of `zigzag_positions`."
    expect_close("the tensor of positions", positions, list(split), result, hint=hint)
    if changed[0]:
        raise Wrong(f"it replaces or adds {changed[0][0]}", result, _KEPT)
    alone = _stage()
    want, want_grad = _two_micro_batches(alone, torch.arange(_SEQ_LEN))
    expect_close("the output", logits, [want[:, :, at] for at in split], result, hint=_FORWARD)
    want_grads = [want_grad[:, :, at] for at in split]
    expect_close("the input's gradient", x_grads, want_grads, result, hint=_BACKWARD)
    summed = {name: sum(each[name] for each in terms) for name in terms[0]}
    expect_named("summed gradient", [summed], gradients(alone), result, hint=_BACKWARD)
    allow_only(result.trace, ["send", "recv"], result, "A ring only sends to the next rank.")
    return "equals one device on 3 ranks, with two micro-batches in flight"
