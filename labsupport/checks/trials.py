"""Running a check's cases on real ranks, calling the answer, and limiting what it used."""

import re
import textwrap
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.profiler import record_function

from labsupport.checks.devices import current_watch, without_device_watch
from labsupport.checks.verdict import NOT_ON_GPUS, Wrong, name_ranks
from labsupport.launch import LaunchError, RunFailed, torchrun
from labsupport.model.decoder import seeded
from labsupport.trace import Comm, Trace
from labsupport.trace.host_tensors import DeviceMistake

TIMEOUT_SECONDS = 60  # per launch. A right answer needs about 1 s, and a deadlock ends sooner.
GPU_TIMEOUT_SECONDS = 300  # Creating each group's NCCL communicator takes seconds.
SHOWN_LINES = 20  # of what one rank prints in one launch

Case = TypeVar("Case")


@dataclass(frozen=True)
class Result(Generic[Case]):
    """The result of one case on one number of ranks. Its `str` names both, for a message."""

    case: Case
    values: list[Any]
    """What the trial returned on each rank."""
    trace: Trace
    """The part of the run's trace that belongs to this case."""

    @property
    def ranks(self) -> int:
        """The number of ranks."""
        return len(self.values)

    def __str__(self) -> str:
        return _label(self.ranks, self.case)


def run_cases(
    trial: Callable[[Case], Any],
    cases: Sequence[Case],
    ranks: Iterable[int] = (2, 3, 4),
    *,
    record: str = "comm",
) -> Iterator[Result[Case]]:
    """Call `trial(case)` on every rank, and yield a `Result` per case and number of ranks.

    The ranks run on the CPU, and all `cases` share one launch for each size in `ranks`. A crash, a
    hang or a broken NCCL rule raises `Wrong`. Nothing runs until the results are iterated over.
    With `record="full"`, the trace has memory and FLOPs as well as communication.
    """
    for size in ranks:
        yield from _run(trial, cases, size, record=record, show_output=True)


def run_quietly(
    trial: Callable[[Case], Any], cases: Sequence[Case], size: int, device: str
) -> Iterator[Result[Case]]:
    """Like `run_cases` on `size` ranks of `device`, but show their output only if the run fails."""
    return _run(trial, cases, size, device=device)


def _run(
    trial: Callable[[Case], Any], cases: Sequence[Case], size: int, **options: Any
) -> Iterator[Result[Case]]:
    start = time.monotonic()
    try:
        yield from _launch(trial, cases, size, **options)
    except Wrong as wrong:
        if len(cases) == 1 or time.monotonic() - start > TIMEOUT_SECONDS:
            raise
        # Report the first case that fails by itself. Those that finished can share a launch.
        finished = min(_cases_finished(wrong.__context__), len(cases) - 1)
        if finished:
            yield from _run(trial, cases[:finished], size, **options)
        for case in cases[finished:]:
            yield from _launch(trial, [case], size, **options)
        raise


def _cases_finished(failure: BaseException | None) -> int:
    """How many cases every rank had finished when a run failed, or 0 if that is not known."""
    if not isinstance(failure, RunFailed) or not failure.trace:
        return 0
    entered = Counter(s.rank for s in failure.trace.spans() if re.fullmatch(r"case \d+", s.name))
    return min(entered.values(), default=1) - 1


def _launch(
    trial: Callable[[Case], Any],
    cases: Sequence[Case],
    size: int,
    *,
    record: str = "comm",
    device: str = "cpu",
    show_output: bool = False,
) -> list[Result[Case]]:
    watch = current_watch.get()

    def every_case() -> tuple[list[Any], list[DeviceMistake]]:
        values: list[Any] = []
        mistakes: list[DeviceMistake] = []
        with watch.in_this_process(mistakes) if watch else nullcontext():
            for index, case in enumerate(cases):
                with record_function(f"case {index}"):
                    values.append(trial(case))
        return values, mistakes

    label = _label(size, cases[0] if len(cases) == 1 else "")
    on_gpus = device == "cuda"
    try:
        with without_device_watch():  # `every_case` has the watch, and this process only waits.
            run = torchrun(
                every_case,
                size,
                device=device,
                share_gpu=on_gpus,
                record=record,
                timeout=GPU_TIMEOUT_SECONDS if on_gpus else TIMEOUT_SECONDS,
                quiet=True,
            )
    except LaunchError as error:
        raise Wrong("it could not be run", "", str(error)) from None
    except RunFailed as failure:
        what = "it did not finish on GPUs" if on_gpus else "it did not finish"
        raise Wrong(what, label, str(failure), _printed(failure.output)) from None
    if show_output and (printed := _printed(run.output)):
        print(f"With {label}:\n{textwrap.indent(printed, '  ')}")
    if violations := run.trace.violations():
        raise Wrong(NOT_ON_GPUS, label, str(violations[0]))
    if watch:
        watch.mistakes += [mistake for _, mistakes in run.values for mistake in mistakes]
    return [
        Result(case, [values[index] for values, _ in run.values], run.trace.within(f"case {index}"))
        for index, case in enumerate(cases)
    ]


def _label(size: int, case: object) -> str:
    ranks = f"{size} ranks" if size > 1 else "1 rank"
    return f"{ranks}, {case}" if str(case) else ranks


def _printed(output: list[str]) -> str:
    """What each rank printed. Ranks that printed the same text are shown together."""
    report = []
    for text in dict.fromkeys(filter(None, output)):
        ranks = [rank for rank, each in enumerate(output) if each == text]
        lines = text.splitlines()
        if len(lines) > SHOWN_LINES + 1:  # The last lines are those just before a crash or a hang.
            half = SHOWN_LINES // 2
            lines[half:-half] = [f"… {len(lines) - SHOWN_LINES:,} more lines"]
        report += [f"{name_ranks(ranks)} printed", *(f"  {line}" for line in lines)]
    return "\n".join(report)


@contextmanager
def calling(case: object) -> Iterator[None]:
    """Turn an exception in this block into `Wrong` for `case`. For answers that need no ranks."""
    try:
        yield
    except Wrong:
        raise
    except Exception as error:
        raise Wrong("it raised an error", case, f"{type(error).__name__}: {error}") from None


def value_error_of(answer: Callable[..., Any], *args: Any) -> str | None:
    """Call `answer(*args)`. Return the message of its `ValueError`, or None if it raises none."""
    try:
        answer(*args)
    except ValueError as error:
        return str(error)
    return None


def call_on(answer: Callable[..., Any], inputs: Sequence[Tensor], *others: Any) -> tuple[Any, bool]:
    """Return `answer(*inputs, *others)`, and whether the call left `inputs` unchanged.

    The answer runs without autograd, inside a span named "answer".
    """
    copies = [x.clone() for x in inputs]
    with torch.no_grad(), record_function("answer"):
        returned = answer(*inputs, *others)
    return returned, all(map(is_unchanged, inputs, copies))


def is_unchanged(now: Any, before: Any) -> bool:
    """Whether an input still equals the copy that was made before a call."""
    if not isinstance(now, Tensor):
        return bool(now == before)
    is_alike = (now.shape, now.dtype, now.device) == (before.shape, before.dtype, before.device)
    return is_alike and (
        torch.equal(now, before)  # which is much faster, but false for NaN
        or torch.allclose(now.detach(), before, rtol=0, atol=0, equal_nan=True)
    )


def named_outputs(
    calls: Sequence[tuple[Any, bool]], names: Sequence[str], case: object, hint: str
) -> dict[str, list[Any]]:
    """Map each of `names` to that output on every rank. `calls` has each rank's `call_on`.

    Raises `Wrong` if an answer returned a different number of values, or, with `hint`, if it
    changed its inputs.
    """
    returned, unchanged = zip(*calls, strict=True)
    if not all(isinstance(each, tuple | list) and len(each) == len(names) for each in returned):
        raise Wrong(f"it must return {len(names)} tensors: {', '.join(names)}", case)
    if not all(unchanged):
        raise Wrong("it changes its inputs", case, hint)
    return {name: [each[index] for each in returned] for index, name in enumerate(names)}


def random_tensor(shape: Sequence[int], *key: object) -> Tensor:
    """Return a float64 tensor of `shape` with standard normal values.

    The values depend only on `key`, so a rank and the check can both create the same tensor.
    """
    return torch.randn(tuple(shape), dtype=torch.float64, generator=seeded(*key))


def allow_only(trace: Trace, ops: Iterable[str], case: object, hint: str) -> None:
    """Raise `Wrong` for `case`, with `hint`, if `trace` has an operation that is not in `ops`.

    Operations have the names that `Comm.op` uses, such as "send" or "all_reduce".
    """
    allowed = set(ops)
    for comm in trace.comms():
        if comm.op not in allowed:
            raise Wrong(f"it calls {comm.op}", case, source_line(comm), hint)


def source_line(comm: Comm) -> str:
    """Return the place and the code of the line that made a call, as evidence for a verdict."""
    return f"{comm.source}:  {comm.source.text}"


def limit_traffic(
    result: Result[Any], allowed: int | Mapping[int, int], what: str, hint: str
) -> None:
    """Raise `Wrong`, with `hint`, if a rank sent more than the `allowed` bytes that `what` needs.

    `allowed` is one limit for all ranks, or maps global ranks to their limits.
    """
    if not isinstance(allowed, Mapping):
        allowed = dict.fromkeys(range(result.ranks), allowed)
    for rank, limit in allowed.items():
        if (sent := result.trace.bytes_sent(rank)) > limit:
            verdict = f"the result is right, but rank {rank} sends too much"
            raise Wrong(verdict, result, f"sent {sent:,} bytes; {what} needs {limit:,}", hint)


def peak_growth(trace: Trace, rank: int = 0) -> int:
    """Return how many bytes a rank's peak memory is above its level at the start of `trace`."""
    memory = trace.memory(rank)
    return memory.peak - int(memory.total[0])
