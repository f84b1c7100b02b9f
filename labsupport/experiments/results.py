"""What an experiment found, and how it is drawn."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import mean
from typing import Any

from labsupport import plots
from labsupport.experiments.workload import Workload
from labsupport.plots.table import Table
from labsupport.trace import Timeline, Trace


@dataclass(frozen=True)
class Outcome:
    """One step of one variant. The last three fields are None without GPUs."""

    projected: Timeline
    tensor_peak: int
    """The most bytes that tensors held at once, on the rank that held most."""
    measured: Timeline | None = None
    seconds: float | None = None
    """The median time of a step on the slowest rank, with no recorder running."""
    allocator_peak: int | None = None
    """The same peak as CUDA's allocator saw it, with its rounding and the kernels' workspaces."""

    @classmethod
    def of(cls, step: Trace, workload: Workload, *measurements: Any) -> Outcome:
        peak = max(step.memory(rank).peak for rank in step.ranks)
        return cls(step.project(workload.cluster), peak, *measurements)


@dataclass(frozen=True, repr=False)
class Experiment:
    """The result of `experiment`. `result[name]` is a variant's `Outcome`."""

    outcomes: dict[str, Outcome]
    workload: Workload
    placement: str
    """Where it ran, and why."""

    def __getitem__(self, name: str) -> Outcome:
        if name not in self.outcomes:
            raise ValueError(f"No variant is called {name!r}. There are: {list(self.outcomes)}.")
        return self.outcomes[name]

    @property
    def on_gpus(self) -> bool:
        return all(outcome.measured for outcome in self.outcomes.values())

    def show(self, *names: str, ranks: Iterable[int] | None = None) -> None:
        """Show the table, the timelines of the named variants (or of all), and the memory."""
        figures = [self.timeline(*names, ranks=ranks), *([self.memory()] if self.on_gpus else [])]
        print(f"{self.placement}\nModel: {self.workload}")
        self.table().show()
        print("Idle: the share of the step without computation, averaged over the ranks.")
        print("Peak memory: the most that the tensors of any one rank occupy.")
        for figure in figures:
            figure.show()

    def table(self) -> Table:
        """Each variant's step time, idle share and peak memory."""
        rows = []
        for name, outcome in self.outcomes.items():
            row = {
                "": name,
                "projected time": outcome.projected.seconds,
                "measured time": outcome.seconds,
                "projected idle": _idle_share(outcome.projected),
                "measured idle": outcome.measured and _idle_share(outcome.measured),
                "peak memory": outcome.tensor_peak,
                "allocator's peak memory": outcome.allocator_peak,
            }
            rows.append({column: value for column, value in row.items() if value is not None})
        by_word = {"time": "seconds", "idle": "percent", "memory": "bytes"}
        units = {column: by_word[column.split()[-1]] for column in rows[0] if column}
        title = f"One step, projected on the {self.workload.cluster.name} cluster"
        return plots.table(rows, units=units, title=title + " and measured here" * self.on_gpus)

    def timeline(self, *names: str, ranks: Iterable[int] | None = None) -> plots.Figure:
        """The named variants, or all, on one time axis: each as projected and as measured."""
        lines = {}
        for name in names or self.outcomes:
            lines[name] = self[name].projected
            if measured := self[name].measured:
                lines[f"{name}, on these GPUs"] = measured
        return plots.timeline(lines, ranks=ranks, title="One step")

    def memory(self) -> plots.Figure:
        """Each variant's peak memory: its tensors, and on GPUs the allocator's own figure."""
        series: dict[str, list[Any]] = {"tensors": [o.tensor_peak for o in self.outcomes.values()]}
        if any(allocated := [outcome.allocator_peak for outcome in self.outcomes.values()]):
            series["CUDA's allocator, measured"] = allocated
        title = "Peak memory on the rank that needs most"
        return plots.bars(self.outcomes, series, unit="bytes", horizontal=True, title=title)

    def __repr__(self) -> str:
        return f"<Experiment with {len(self.outcomes)} variants: call .show()>"


def _idle_share(line: Timeline) -> float:
    """The part of the step in which a rank computes nothing, averaged over the ranks."""
    return max(0.0, 1 - mean(map(line.compute, line.ranks)) / line.seconds) if line.seconds else 0.0
