"""How a check rejects an answer: what failed, on which case, and the likely cause."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from labsupport.launch.errors import LabError
from labsupport.trace.host_tensors import unwatched

TOLERANCE = 1e-10  # relative to the largest expected value, in float64
NOT_ON_GPUS = "it runs on a CPU, but would not on GPUs"
DTYPE_HINT = (
    "A result has the dtype of the input, unless the docstring gives another. Look for a "
    "conversion such as `.float()`, or a new tensor without `dtype=`."
)


class Wrong(LabError):
    """Raised by a check to reject an answer. `check` adds the exercise's name and shows it.

    `what` says what is wrong, and `case` on which input. Each of `details`, such as the evidence
    or a hint, goes on lines of its own below them.
    """

    def __init__(self, what: str, case: object = "", *details: str) -> None:
        headline = f"{what} ({case})" if str(case) else what
        lines = [line for detail in details for line in detail.splitlines()]
        super().__init__("\n  ".join([headline, *lines]))


def join_phrases(*phrases: str) -> str:
    """Join the non-empty `phrases` with commas, to describe a case."""
    return ", ".join(filter(None, phrases))


def name_ranks(ranks: Sequence[int]) -> str:
    *others, last = ranks
    return f"ranks {', '.join(map(str, others))} and {last}" if others else f"rank {last}"


def close(got: Any, want: Tensor, tolerance: float = TOLERANCE) -> bool:
    if not isinstance(got, Tensor) or got.shape != want.shape:
        return False
    with unwatched():
        if (got.dtype, got.device) == (want.dtype, want.device) and torch.equal(got, want):
            return True
        got, want = got.detach().double(), want.detach().double()
        scale = want.abs().nan_to_num(0, 0).max().item() if want.numel() else 0.0
        is_near = (got - want).abs() <= tolerance * max(scale, 1e-3)
        return bool(((is_near & got.isfinite()) | (got == want)).all())


def expect_close(
    name: str,
    got: Sequence[Any],
    want: Tensor | Sequence[Tensor],
    case: object,
    *,
    mistakes: Mapping[str, Tensor | Sequence[Tensor]] | None = None,
    hint: str = "",
    tolerance: float = TOLERANCE,
) -> None:
    """Raise `Wrong` unless each rank's tensor has the expected values, shape and dtype.

    Args:

    - `name`: what the message calls the tensor, such as "the gradient".
    - `got`: a value per rank.
    - `want`: one tensor for all ranks, or a tensor per rank.
    - `case`: the input, for the message. A `Result` describes itself.
    - `mistakes`: maps the explanation of a common mistake to the result that it would give.
    - `hint`: shown when none of the mistakes matches. If the dtype is wrong and `hint` is not about
      dtypes, a general hint about them is shown in its place.
    - `tolerance`: the largest error, relative to the largest expected value.
    """

    def of(values: Tensor | Sequence[Tensor], rank: int) -> Tensor:
        return values if isinstance(values, Tensor) else values[rank]

    wrong = [
        rank
        for rank, value in enumerate(got)
        if not close(value, of(want, rank), tolerance) or value.dtype != of(want, rank).dtype
    ]
    if not wrong:
        return
    explanations = (
        text
        for text, result in (mistakes or {}).items()
        if all(close(got[rank], of(result, rank), tolerance) for rank in wrong)
    )
    where = "every rank" if len(wrong) == len(got) else name_ranks(wrong)
    value, expected = got[wrong[0]], of(want, wrong[0])
    evidence = _difference(value, expected, tolerance)
    is_alike = isinstance(value, Tensor) and value.shape == expected.shape
    # Floats in place of integers are another result, and not a conversion of the right one.
    is_alike = is_alike and (expected.is_floating_point() or not value.is_floating_point())
    if is_alike and value.dtype != expected.dtype and not re.search(r"dtype|float\d", hint):
        hint = DTYPE_HINT
    if len(got) == 1:
        raise Wrong(f"{name} is wrong", case, evidence, next(explanations, hint))
    raise Wrong(
        f"{name} is wrong on {where}",
        case,
        f"on rank {wrong[0]}, {evidence}",
        next(explanations, hint),
    )


def _difference(got: Any, want: Tensor, tolerance: float) -> str:
    """The most useful description of how `got` differs from `want`."""
    if not isinstance(got, Tensor):
        return f"it is {'None' if got is None else 'of type ' + type(got).__name__}, not a tensor"
    if got.shape != want.shape:
        return f"its shape is {tuple(got.shape)}, and should be {tuple(want.shape)}"
    if got.dtype != want.dtype:
        return f"its dtype is {got.dtype}, and should be {want.dtype}"
    is_rounded = want.dtype == torch.float64 and close(got, want, 1e-6)
    got, want = got.detach().double(), want.detach().double()
    if not got.isfinite().all():
        return f"{int((~got.isfinite()).sum())} of its {got.numel()} values are NaN or infinite"
    if not got.any():
        return "it is all zeros"
    if is_rounded:
        return (
            f"its error of {float((got - want).abs().max()):.1g} is small, but too large for "
            "float64. Look for a value that passes through float32, such as `.float()` or a new "
            "tensor without `dtype=`"
        )
    if want.any():
        ratio = Fraction(float((got * want).sum() / want.square().sum())).limit_denominator(64)
        if ratio and close(got, want * float(ratio), tolerance):
            return _scaled(ratio)
    if got.numel() == 1:
        return f"it is {float(got):.10g}, and should be {float(want):.10g}"
    if close(got.flatten().sort().values, want.flatten().sort().values, tolerance):
        return "it has the right values in the wrong order"
    error = (got - want).abs()
    worst = tuple(int(i) for i in torch.unravel_index(error.argmax(), got.shape))
    count = int((error > tolerance * max(float(want.abs().max()), 1e-3)).sum())
    return (
        f"{count:,} of its {got.numel():,} values differ; at {list(worst)} it has "
        f"{float(got[worst]):.10g}, and should have {float(want[worst]):.10g}"
    )


def _scaled(ratio: Fraction) -> str:
    if ratio > 1 and ratio.denominator == 1:
        return f"it is exactly {ratio} times too large"
    if ratio.numerator == 1:
        return f"it is exactly {ratio.denominator} times too small"
    return f"it is exactly {ratio} times the right value"


def expect_number(
    name: str, got: Any, want: float, case: object, mistakes: Mapping[str, float] | None = None
) -> None:
    """Raise `Wrong` unless `got` is a Python number within one part in a million of `want`.

    `name`, `case` and `mistakes` are as for `expect_close`.
    """
    if not isinstance(got, Real):
        raise Wrong(f"{name} is not a Python number", case, f"it is {got!r}")
    if not math.isclose(got, want, rel_tol=1e-6):
        known = (mistakes or {}).items()
        hints = [text for text, value in known if math.isclose(got, value, rel_tol=1e-6)]
        evidence = f"it is {float(got):.8g}, and should be {want:.8g}"
        raise Wrong(f"{name} is wrong", case, evidence, *hints[:1])


def expect_keys(got: Any, keys: Collection[str], case: object) -> None:
    """Raise `Wrong` unless `got` is a mapping with exactly these `keys`."""
    if not isinstance(got, Mapping) or set(got) != set(keys):
        found = list(got) if isinstance(got, Mapping) else got
        raise Wrong(f"it should return a dict with the keys {list(keys)}", case, f"got {found!r}")


@contextmanager
def explaining(symptom: str, hint: str) -> Iterator[None]:
    """Add `hint` to any `Wrong` from this block whose message contains `symptom`.

    An empty `symptom` matches every message, except that of a wrong dtype.
    """
    try:
        yield
    except Wrong as verdict:
        if symptom in str(verdict) and (symptom or DTYPE_HINT not in str(verdict)):
            raise Wrong(str(verdict), "", hint) from None
        raise
