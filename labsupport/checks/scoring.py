"""A project's score: the projected time and the measured peak memory of one training step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from labsupport.checks.one_device import StepComparison, StepRecord, record_step, train_alone
from labsupport.checks.trials import run_cases
from labsupport.framework import Recipe
from labsupport.model.decoder import Transformer, seeded
from labsupport.specs import Cluster, Layout, ModelConfig
from labsupport.trace import Trace
from labsupport.trace.host_tensors import unwatched

Entry = Callable[[Transformer, Recipe], Any]
_RECIPE, _SPAN = Recipe(lr=1e-3), "scored step"
_HINT = "A score counts only if the result equals one device's. Run your trainer's check."


class Target(NamedTuple):
    """The step time in seconds and the peak memory in bytes that a medal allows."""

    seconds: float
    peak_bytes: int


@dataclass(frozen=True)
class Score:
    """The result of a challenge. `trace` is the scored step, and `medal` may be None."""

    seconds: float
    peak_bytes: int
    medal: str | None
    trace: Trace = field(repr=False)

    def __str__(self) -> str:
        return (
            f"{1e3 * self.seconds:.2f} ms per step, {self.peak_bytes / 1e6:.2f} MB peak memory, "
            f"{self.medal or 'no medal'}"
        )


@dataclass(frozen=True)
class Challenge:
    """A model and a batch to train in float64 on `ranks` GPUs of `cluster`.

    `medals` maps "gold", "silver" and "bronze", in that order, to their targets.
    """

    config: ModelConfig
    ranks: int
    global_batch: int
    seq_len: int
    cluster: Cluster
    medals: dict[str, Target]

    def layout(self, **options: Any) -> Layout:
        """Return a `Layout` with `options`, and with this challenge's batch."""
        return Layout(global_batch=self.global_batch, seq_len=self.seq_len, **options)

    def score(self, entry: Entry) -> Score:
        """Train for two steps on CPU ranks with `entry(model, recipe)`, and score the second.

        Raises `Wrong` unless the loss, the gradient norm and the weights equal one device's.
        """

        def trial(_: str) -> tuple[Any, list[StepRecord]]:
            trainer = entry(self._model(), _RECIPE)
            first, second = self._batches()
            steps = [record_step(trainer, *first, "warm-up"), record_step(trainer, *second, _SPAN)]
            return trainer.layout, steps

        (result,) = run_cases(trial, [""], [self.ranks], record="full")
        layout, by_rank = result.values[0][0], [steps for _, steps in result.values]
        with unwatched():
            alone = train_alone(self._model(), self._batches(), _RECIPE)
            for got, want in zip(zip(*by_rank, strict=True), alone, strict=True):
                step = StepComparison(got, want, self.config, layout, result)
                step.expect_numbers()
                step.expect_weights("after", _HINT)
        trace = result.trace.within(_SPAN)
        seconds = trace.project(self.cluster).seconds
        peak = max(trace.memory(rank).peak for rank in range(self.ranks))
        met = (name for name, most in self.medals.items() if seconds <= most[0] and peak <= most[1])
        return Score(seconds, peak, next(met, None), trace)

    def _model(self) -> Transformer:
        return Transformer(self.config).double()

    def _batches(self) -> list[tuple[Tensor, Tensor]]:
        shape = 2, 2, self.global_batch, self.seq_len
        return list(zip(*torch.randint(self.config.vocab, shape, generator=seeded(0)), strict=True))
