"""Runs an experiment's variants: first on the CPU, and then on GPUs if there are any."""

from __future__ import annotations

import gc
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.profiler import record_function

from labsupport.experiments.results import Experiment, Outcome
from labsupport.experiments.workload import Workload, workload_for
from labsupport.launch import LaunchError, RunFailed, current_device, torchrun
from labsupport.launch.notebook import notebook_defaults
from labsupport.launch.options import Options
from labsupport.launch.reservation import place
from labsupport.launch.settings import load_settings
from labsupport.trace import Trace, recording
from labsupport.trace.stopwatch import time_it

StepFunction = Callable[[], object]
Setup = Callable[[Workload], StepFunction]

# The first step connects the ranks and fills caches. In the second, PyTorch's DDP rebuilds its
# buckets.
WARM_UP_STEPS = 2


class Measurement(NamedTuple):
    seconds: float
    allocator_peak: int | None


def experiment(
    variants: Mapping[str, Setup], ranks: int | None = None, *, device: str | None = None
) -> Experiment:
    """Compare several ways to run one step. Call `show()` on the result to see the comparison.

    With one GPU per rank, each variant is both recorded and timed without the recorder, using a
    model sized for those GPUs. Otherwise it runs on the CPU, and its times are only projected.

    Args:

    - `variants`: A dictionary from names to set-up functions. Every rank calls each function with a
      `Workload`. The function builds what it needs and returns a function that runs one step, which
      is then called several times.
    - `ranks`: The number of ranks. The default is that of `%%torchrun`.
    - `device`: "auto", "cpu" or "cuda". The default is that of the notebook's `%%torchrun` cells.
    """
    if not (isinstance(variants, Mapping) and variants and all(map(callable, variants.values()))):
        raise LaunchError(
            "experiment needs a dictionary from names to set-up functions, such as "
            "{'bucketed': set_up}."
        )
    setups = {str(name): setup for name, setup in variants.items()}
    defaults = notebook_defaults()
    ranks = defaults.nproc_per_node if ranks is None else ranks
    options = Options(ranks, device or defaults.device, share_gpu=defaults.share_gpu)
    placement = place(options, load_settings())
    launch = partial(
        torchrun, nproc_per_node=placement.world_size, timeout=defaults.timeout, quiet=True
    )

    # Run on the CPU first even on a GPU machine, so that an error or a broken NCCL rule is reported
    # before any GPU is leased.
    run = launch(partial(_record_all, setups), device="cpu", record="full")
    if violations := run.trace.violations():
        raise RunFailed(str(violations[0]), run.trace, run.output)
    workload = run.values[0]
    outcomes = {name: Outcome.of(run.trace.within(_span(name)), workload) for name in setups}
    if placement.device == "cpu":
        return Experiment(outcomes, workload, str(placement))

    with tempfile.TemporaryDirectory(prefix="labsupport-") as folder:
        measure = partial(_measure_all, setups, Path(folder))
        run = launch(measure, device="cuda", share_gpu=options.share_gpu, record="off")
        workload = run.values[0][0]
        for index, name in enumerate(setups):
            full, comm_only = (
                Trace.load(Path(folder, f"{index}-{level}")).within(_span(name))
                for level in ("full", "comm")
            )
            by_rank = [measurements[index] for _, measurements in run.values]
            peaks = [m.allocator_peak for m in by_rank if m.allocator_peak is not None]
            outcomes[name] = Outcome.of(
                full, workload, comm_only.timeline(), by_rank[0].seconds, max(peaks, default=None)
            )
    return Experiment(outcomes, workload, str(placement))


def _span(name: str) -> str:
    return f"experiment: {name}"


def _warmed_up(name: str, setup: Setup, workload: Workload) -> StepFunction:
    dist.barrier()  # NCCL needs every rank in a group's first call.
    step = setup(workload)
    if not callable(step):
        raise TypeError(
            f"The function for {name!r} must return a function that runs one step, "
            f"not {type(step).__name__}."
        )
    for _ in range(WARM_UP_STEPS):
        step()
    return step


def _step_in_span(name: str, step: StepFunction) -> None:
    dist.barrier()  # The ranks start together.
    with record_function(_span(name)):
        step()


def _release_models() -> None:
    """Free the models of a finished variant, so that they do not count towards the next one.

    A gradient hook that refers to its model creates a cycle that Python's garbage collector cannot
    break. Removing those hooks needs a private attribute of tensors.
    """
    for item in gc.get_objects():
        if type(item) is torch.nn.Parameter and item._post_accumulate_grad_hooks:
            item._post_accumulate_grad_hooks.clear()
    gc.collect()


def _record_all(setups: dict[str, Setup]) -> Workload:
    workload = workload_for(current_device())
    for name, setup in setups.items():
        _step_in_span(name, _warmed_up(name, setup, workload))
        _release_models()
    return workload


def _measure_all(setups: dict[str, Setup], folder: Path) -> tuple[Workload, list[Measurement]]:
    workload, measurements = workload_for(current_device()), []
    for index, (name, setup) in enumerate(setups.items()):
        measurements.append(_measure(name, setup, workload, folder / str(index)))
        _release_models()
    return workload, measurements


def _measure(name: str, setup: Setup, workload: Workload, prefix: Path) -> Measurement:
    """Record and time one variant.

    Recording slows Python down, so the full trace, the timeline and the step time each come from
    separate steps.
    """
    rank, device = dist.get_rank(), workload.device
    with recording(f"{prefix}-full", rank, "full", device):
        step = _warmed_up(name, setup, workload)
        _step_in_span(name, step)
    with recording(f"{prefix}-comm", rank, "comm", device):
        _step_in_span(name, step)
    on_cuda = device.type == "cuda"
    if on_cuda:
        torch.cuda.reset_peak_memory_stats(device)
    seconds = time_it(step, device)
    return Measurement(seconds, torch.cuda.max_memory_allocated(device) if on_cuda else None)
