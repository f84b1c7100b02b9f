"""A typical use of each exercise of lab 20, on which the conventions for answers are tested."""

from collections.abc import Callable
from typing import Any

import torch

from labsupport.checks.conventions import Steps, usage
from labsupport.checks.models import randomised
from labsupport.checks.variations import Inputs
from labsupport.framework import MixedPrecisionOptimizer, Recipe
from labsupport.labs.lab20_project_data_parallel import answers
from labsupport.labs.lab20_project_data_parallel.checks.steps import WIDTH, Skeleton
from labsupport.labs.lab20_project_data_parallel.checks.trainer import ONE_LAYER
from labsupport.model import Transformer
from labsupport.specs import Layout

_RECIPE = Recipe(lr=0.01, algorithm=torch.optim.SGD)
# A strategy never sees the data. The variation "groups" includes "subgroup" and "twice".
_NOT_NEEDED = ("strided", "batch", "extreme", "empty", "subgroup", "twice")


def _one_step(new_strategy: Callable[[Any], Any], inputs: Inputs) -> Steps:
    # The weights are not tracked, because an answer may replace them.
    model = randomised(Skeleton(layers=1), inputs.call).to(inputs.device, inputs.dtype)
    strategy, x = new_strategy(model), inputs.tensor("x", WIDTH)
    optimizer = MixedPrecisionOptimizer(
        strategy.shards, lambda _: torch.zeros(()), _RECIPE, inputs.dtype
    )
    yield
    strategy.step(map(model, [x]), optimizer, 1)
    yield
    shards = {f"the shard {name}": shard for name, shard in strategy.shards.items()}
    return shards | {f"the weight {name}": weight for name, weight in strategy.weights().items()}


@usage(answers.Replicated, on_ranks=True, without=_NOT_NEEDED)
@usage(answers.ShardedOptimizer, on_ranks=True, without=_NOT_NEEDED)
@usage(answers.FullySharded, on_ranks=True, without=_NOT_NEEDED)
def _strategy(answer: Any, inputs: Inputs) -> Steps:
    return _one_step(lambda model: answer(model, inputs.group), inputs)


@usage(answers.make_strategy, on_ranks=True, without=(*_NOT_NEEDED, "dtype"))
def _make_strategy(answer: Any, inputs: Inputs) -> Steps:
    return _one_step(lambda model: answer(model, 2, inputs.group), inputs)


# The trainer runs on all ranks, and its layout fixes the batch.
@usage(
    answers.DataParallelTrainer,
    on_ranks=True,
    without=("batch", "extreme", "empty", "subgroup", "alone", "groups"),
)
def _data_parallel_trainer(answer: Any, inputs: Inputs) -> Steps:
    model = randomised(Transformer(ONE_LAYER), inputs.call).to(inputs.device, inputs.dtype)
    layout = Layout(dp=inputs.size, global_batch=inputs.size, seq_len=3)
    trainer = answer(model, layout, _RECIPE)
    tokens, targets = (
        inputs.integers(name, ONE_LAYER.vocab, layout.global_batch, layout.seq_len, shared=True)
        for name in ("tokens", "targets")
    )
    yield
    loss, norm = trainer.step(tokens, targets)
    embedding = trainer.strategy.weights()["embedding.weight"]
    return {"the loss": loss, "the norm": norm, "the embedding after the step": embedding}
