"""A typical use of each exercise of lab 21, on which the conventions for answers are tested."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from labsupport.checks.composition import CONFIG
from labsupport.checks.conventions import Results, Steps, usage
from labsupport.checks.groups import Group
from labsupport.checks.models import randomised
from labsupport.checks.variations import Inputs
from labsupport.framework import Mesh, Recipe, Stage
from labsupport.labs.lab21_project_3d import answers
from labsupport.model import Transformer
from labsupport.specs import Layout

_OWN_GROUPS = ["subgroup", "alone", "groups"]  # An answer that takes a layout uses all ranks.
_VALUES = ["strided", "extreme", "empty"]  # A model's inputs are token ids.
_LAYOUT = Layout(pp=2, tp=2, sequence_parallel=True, global_batch=1, seq_len=4)


def _model(inputs: Inputs, **sizes: Any) -> Transformer:
    """Return a model that is not tracked as an input, because an answer may shard it in place."""
    model = randomised(Transformer(replace(CONFIG, **sizes)), inputs.call)
    return model.to(inputs.device, inputs.dtype)


# The exercise's own check covers subgroups.
@usage(
    answers.tensor_parallel_stage, on_ranks=True, without=[*_VALUES, "subgroup", "groups", "twice"]
)
def _shard(answer: Any, inputs: Inputs) -> Results:
    stage = Stage(_model(inputs, layers=1, kv_heads=4), 0, 1)
    answer(stage, True, inputs.group)
    tokens = inputs.integers("tokens", CONFIG.vocab, inputs.batch, 4, shared=True)
    logits = stage(tokens, torch.arange(4, device=inputs.device))
    inputs.backward(logits)
    return {"the logits": logits, "the embedding's gradient": stage.embedding.weight.grad}


@usage(answers.split_backward)
def _split(answer: Any, inputs: Inputs) -> Steps:
    stage = inputs.module("stage", nn.Sequential(nn.Linear(4, 5, bias=False)))
    postponed = answer(stage)
    x = inputs.tensor("x", inputs.batch, 2, 4, grad=True)
    y = stage(x)
    yield
    inputs.backward(y)
    yield
    answers.weight_pass(postponed)
    return {"the output": y, "x.grad": x.grad, "the weight's gradient": stage[0].weight.grad}


# All messages have one shape. Two pipelines in one group would receive each other's messages.
@usage(answers.run_schedule, on_ranks=True, without=["empty", "extreme", "twice", "groups"])
def _execute(answer: Any, inputs: Inputs) -> Results:
    weight = inputs.tensor("weight", 4, 4, grad=True)
    like = inputs.tensor("like", inputs.batch, 2, 4)
    first = inputs.tensor("the first input", *like.shape)
    schedule = inputs.track("schedule", answers.zb_h1_schedule(inputs.size, 2))
    postponed: answers.Postponed = []

    def forward(i: int, x: Tensor | None) -> tuple[Tensor | None, Tensor]:
        y = answers.SplitLinear.apply(first if x is None else x, weight, postponed)
        y = y.mT.contiguous().mT if inputs.variation.strided else y
        return None if inputs.rank == inputs.size - 1 else y, y.square().mean() * (i + 1)

    dist.barrier(inputs.group)  # on NCCL, all ranks of a group must join its first operation
    for loss in answer(schedule, forward, like, postponed, inputs.group):
        loss.backward()
    return {"the weight's gradient": weight.grad}


@cache
def _mesh(_world: Group) -> Mesh:
    """Create the groups once per launch."""
    return answers.mesh_3d(_LAYOUT)


# The optimizer makes every gradient contiguous.
@usage(answers.finish_gradients_3d, on_ranks=True, without=[*_OWN_GROUPS, "strided", "empty"])
def _finish(answer: Any, inputs: Inputs) -> Results:
    mesh, masters = _mesh(dist.group.WORLD), {}
    for name in ("embedding.weight", f"blocks.{mesh.place['pp']}.mlp_norm.weight"):
        masters[name] = inputs.tensor(name, inputs.batch)
        masters[name].grad = inputs.tensor(f"{name}.grad", inputs.batch, extreme=True).clone()
    norm = answer(dict(masters), mesh, _LAYOUT, True, 1.0)
    return {"the norm": norm} | {f"the gradient of {n}": x.grad for n, x in masters.items()}


@usage(answers.Trainer3D, on_ranks=True, without=[*_OWN_GROUPS, *_VALUES, "batch", "twice"])
def _train(answer: Any, inputs: Inputs) -> Results:
    recipe = Recipe(0.05, algorithm=torch.optim.SGD)
    trainer = answer(_model(inputs, layers=2), _LAYOUT, recipe)
    batch = [inputs.integers(n, CONFIG.vocab, 1, 4, shared=True) for n in ("tokens", "targets")]
    loss, norm = trainer.step(*batch)
    is_wide = loss != torch.tensor(loss).bfloat16().item()
    question = 'the answer to "Is the loss computed in at least float32?"'
    return {"the loss": loss, "the norm": norm, question: is_wide}
