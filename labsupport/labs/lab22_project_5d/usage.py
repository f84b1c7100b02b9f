"""A typical use of each exercise of lab 22, on which the conventions for answers are tested."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from labsupport.checks.composition import CONFIG
from labsupport.checks.conventions import Results, Steps, usage
from labsupport.checks.variations import Inputs
from labsupport.framework import Recipe, Stage
from labsupport.labs.lab22_project_5d import answers
from labsupport.model import IGNORE, Transformer
from labsupport.model.mlp import MixtureOfExperts
from labsupport.specs import Layout

_ON_THE_WORLD = ["subgroup", "alone", "groups"]  # A mesh has all ranks, so there is no `group`.
_VALUES = ["strided", "batch", "extreme", "empty"]
_mesh = cache(answers.build_mesh)  # only ever called on ranks, which are new in each launch


# Lab 12's checks have tested the ring itself on all kinds of values.
@usage(answers.context_parallel_stage, on_ranks=True, without=[*_VALUES, "dtype", "alone", "twice"])
def _context(answer: Any, inputs: Inputs) -> Steps:
    stage = Stage(Transformer(replace(CONFIG, layers=1)).to(inputs.device), 0, 1)
    positions = answer(stage, 2 * inputs.size, inputs.group).to(inputs.device)
    q, k, v = (inputs.tensor(name, 1, 1, 2, 4, grad=True) for name in "qkv")
    yield
    out = stage.blocks["0"].attention.core(q, k, v)
    inputs.backward(out)
    return {"the positions": positions, "the core's output": out, "the gradient of k": k.grad}


@usage(answers.ParallelExperts, on_ranks=True, without=[*_ON_THE_WORLD, *_VALUES, "twice"])
def _experts(answer: Any, inputs: Inputs) -> Results:
    mesh = _mesh(Layout(dp=2, ep=2, cp=2))
    moe = MixtureOfExperts(replace(CONFIG, experts=4))
    layer = answer(inputs.module("moe", moe), mesh, False)
    x = inputs.tensor("x", 1, 4, CONFIG.width, grad=True)
    y = layer(x)
    inputs.backward(y + layer.balance.to(y.dtype), shared=True)
    balance = layer.balance.detach().clone()
    dist.all_reduce(balance, group=mesh.cp)
    results = {"the output": y, "the sum of `balance`": balance, "the input's gradient": x.grad}
    terms = layer.balance.detach()
    rounding = (terms - terms.bfloat16()).abs()
    dist.all_reduce(rounding)
    return results | {"whether `balance` is computed in 32 bits": bool(rounding > 0)}


# The optimizer provides contiguous gradients of at least 32 bits.
@usage(answers.finish_gradients_5d, on_ranks=True, without=[*_ON_THE_WORLD, "strided", "empty"])
def _finish(answer: Any, inputs: Inputs) -> Results:
    layout, masters = Layout(dp=2, ep=2, tp=2, sequence_parallel=True), {}
    mesh, wide = _mesh(layout), torch.promote_types(inputs.dtype, torch.float32)
    for name in ("norm.weight", "head.weight", f"blocks.0.mlp.experts.{mesh.place['ep']}.weight"):
        gradient = inputs.tensor(f"the gradient of {name}", inputs.batch, 2, extreme=True)
        masters[name] = inputs.track(name, torch.ones_like(gradient, dtype=wide))
        masters[name].grad = gradient.to(wide, copy=True)
    norm = answer(masters, mesh, layout, False, 1.0)
    return {"the norm": norm} | {f"the gradient of {n}": x.grad for n, x in masters.items()}


@usage(answers.Trainer5D, on_ranks=True, without=[*_ON_THE_WORLD, *_VALUES, "twice"])
def _trainer(answer: Any, inputs: Inputs) -> Results:
    experts = 2 if inputs.dtype == torch.float64 else 0  # Rounding could change the routing.
    model = Transformer(replace(CONFIG, layers=2, experts=experts)).to(inputs.device, inputs.dtype)
    layout = Layout(pp=2, tp=2, global_batch=1, seq_len=4)
    trainer = answer(model, layout, Recipe(0.05, algorithm=torch.optim.SGD))
    tokens = inputs.integers("tokens", CONFIG.vocab, 1, 4, shared=True)
    targets = inputs.integers("targets", CONFIG.vocab, 1, 4, shared=True)
    loss, norm = trainer.step(tokens, targets)
    is_precise = torch.tensor(loss).bfloat16().item() != loss
    results = {"the loss": loss, "the norm": norm, "whether the loss has 32 bits": is_precise}
    if inputs.dtype == torch.float64:
        padding = torch.full_like(targets, IGNORE)
        results["the loss of a batch with no valid target"] = trainer.step(tokens, padding)[0]
    return results
