"""A project's score: the projected time and the measured peak memory of one training step."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from labsupport.checks.devices import current_watch
from labsupport.checks.judged_source import record_score
from labsupport.checks.one_device import StepComparison, StepRecord, train_alone
from labsupport.checks.reference_use import references_used
from labsupport.checks.registry import exercises
from labsupport.checks.trials import run_cases
from labsupport.checks.verdict import Wrong, explaining
from labsupport.cost.weights import flops_per_token
from labsupport.framework import Recipe
from labsupport.model.decoder import Transformer, seeded
from labsupport.specs import Cluster, Layout, ModelConfig
from labsupport.trace import Trace
from labsupport.trace.host_tensors import unwatched

Entry = Callable[[Transformer, Recipe], Any]
_RECIPE, _SPAN = Recipe(lr=1e-3), "scored step"
_HINT = "A score counts only if the result equals one device's. Run your trainer's check."
_ENTRY = (
    "An entry is a function `entry(model, recipe)` that returns a trainer. A trainer has "
    "`step(tokens, targets)`, `strategy.weights()` and a `layout` that uses all the ranks."
)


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
        return f"{_figures(self.seconds, self.peak_bytes)}, {self.medal or 'no medal'}"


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
        if not callable(entry):
            raise Wrong(f"The entry must be a function, not {type(entry).__name__}.", "", _ENTRY)
        (result,) = run_cases(lambda _: self._train(entry), [""], [self.ranks], record="full")
        if problem := next((value for value in result.values if isinstance(value, str)), None):
            raise Wrong(problem, "", _ENTRY)
        layout, by_rank = result.values[0][0], [steps for _, steps in result.values]
        with unwatched():
            alone = train_alone(self._model(), self._batches(), _RECIPE)
            for got, want in zip(zip(*by_rank, strict=True), alone, strict=True):
                step = StepComparison(got, want, self.config, layout, result)
                with explaining("", _HINT):
                    step.expect_numbers()
            step.expect_weights("after", _HINT)
        trace = result.trace.within(_SPAN)
        self._expect_flops(trace)
        seconds = trace.project(self.cluster).seconds
        peak = max(trace.memory(rank).peak for rank in range(self.ranks))
        met = (name for name, most in self.medals.items() if seconds <= most[0] and peak <= most[1])
        return Score(seconds, peak, next(met, None), trace)

    def verdict(self, answer: Entry) -> str:
        """The check of an entry. It passes if it equals one device, whatever its score.

        The phrase ends with the score, which is also recorded for `progress` and for grading. An
        entry gets no score while it uses a reference answer from its own project or a later one.
        """
        score = self.score(answer)
        if borrowed := references_used(answer, _own_references(answer)):
            names = ", ".join(reference.__name__ for reference in borrowed)
            lines = [
                f"Not scored yet, because it uses the reference answer to: {names}.",
                "Write your own, pass their checks, and run this check again.",
                f"With the reference: {_figures(score.seconds, score.peak_bytes)}",
            ]
        else:
            record_score(score.seconds, score.peak_bytes, score.medal, str(score))
            lines = [*self._next_medal(score.medal), f"Score: {score}"]
        return "\n  ".join(["equals one device", *lines])

    def _next_medal(self, medal: str | None) -> list[str]:
        better = list(takewhile(lambda name: name != medal, self.medals))
        return [f"For {name}: at most {_figures(*self.medals[name])}" for name in better[-1:]]

    def _train(self, entry: Entry) -> str | tuple[Layout, list[StepRecord]]:
        """On a rank, return the layout and the two steps, or what the trainer lacks."""
        trainer = entry(self._model(), _RECIPE)
        if problem := self._interface_problem(trainer):
            return problem
        first, second = self._batches()
        warm_up = StepRecord.of(trainer.step(*first))
        # When the garbage collector runs differs between machines, and would change the peak.
        gc.collect()
        gc.disable()
        with record_function(_SPAN):
            returned = trainer.step(*second)
        # Only now copy the weights. An earlier copy would count towards the peak.
        return trainer.layout, [warm_up, StepRecord.of(returned, trainer)]

    def _interface_problem(self, trainer: Any) -> str | None:
        if trainer is None or isinstance(trainer, type | Layout):
            return f"it returns {trainer!r:.60}, and not a trainer"
        for part in ("step", "strategy.weights", "layout"):
            try:
                attrgetter(part)(trainer)
            except AttributeError:
                return f"the {type(trainer).__name__} that it returns has no `{part}`"
        if not isinstance(layout := trainer.layout, Layout):
            return f"the trainer's `layout` is a {type(layout).__name__}, and not a Layout"
        if layout.world_size != self.ranks:
            return f"its layout has {layout.world_size} ranks, and the challenge has {self.ranks}"
        return None

    def _expect_flops(self, trace: Trace) -> None:
        counted = sum(map(trace.flops, range(self.ranks)))
        # Leave out attention, of which a causal mask lets an entry skip about half.
        needed = flops_per_token(self.config, 1) * self.global_batch * self.seq_len
        if counted < needed / 2:
            raise Wrong(
                "its trace has too little computation to be scored",
                "",
                f"The step has {counted:,} FLOPs, and one device needs at least {needed:,}.",
                "The time is projected from the trace. Do all the work inside `step`, with "
                "PyTorch's matmuls, on the thread that calls it.",
            )

    def _model(self) -> Transformer:
        return Transformer(self.config).double()

    def _batches(self) -> list[tuple[Tensor, Tensor]]:
        shape = 2, 2, self.global_batch, self.seq_len
        return list(zip(*torch.randint(self.config.vocab, shape, generator=seeded(0)), strict=True))


def _figures(seconds: float, peak_bytes: int) -> str:
    return f"{1e3 * seconds:.2f} ms per step, {peak_bytes / 1e6:.2f} MB peak memory"


def _own_references(entry: Entry) -> list[Any]:
    """The references of the other exercises in the entry's lab, and in the labs after it."""

    def lab(judge: Any) -> list[str]:
        return judge.__module__.split(".")[:3]

    # Under `check(..., against=)`, the answer's name may not be that of its exercise.
    checked = current_watch.get() or exercises().get(getattr(entry, "__name__", ""))
    return [
        reference
        for reference, judge in exercises().values()
        if checked and judge is not checked.judge and lab(judge) >= lab(checked.judge)
    ]
