"""The inputs on which every answer must work, whatever its exercise."""

import copy
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from labsupport.checks.groups import GROUP_HINT, IN_SUBGROUP, Group
from labsupport.checks.models import randomised
from labsupport.checks.trials import random_tensor
from labsupport.checks.verdict import DTYPE_HINT
from labsupport.model.decoder import seeded
from labsupport.trace.host_tensors import unwatched

RANKS = 4
Value = TypeVar("Value")
Module = TypeVar("Module", bound=nn.Module)
Partition = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Variation:
    """One way in which a call differs from the plain one: float64 values, on all ranks."""

    kind: str
    text: str
    hint: str
    dtype: torch.dtype = torch.float64
    tolerance: float = 1e-10
    strided: bool = False
    batch: int = 3
    offset: float = 0
    scale: float = 1
    empty_rank: int | None = None
    partitions: tuple[Partition | None, ...] = (None,)
    """One entry per concurrent call: the groups that the ranks form, or None for all ranks."""

    @property
    def needs_ranks(self) -> bool:
        return self.empty_rank is not None or any(self.partitions)

    def __str__(self) -> str:
        return self.text


_STRIDED = (
    "`view` and communication need a contiguous tensor, and `clone` and `empty_like` keep the "
    "layout of their argument. Use `reshape`, or start from `x.contiguous()`."
)
_EXTREME = "Look for overflow, a division by zero, or a starting value such as 0 for a maximum."
_EMPTY = "A rank with nothing to send must still join every collective, in both passes."
_TWICE = (
    "The second call changed the first. Keep a call's state in `ctx`, `self` or local variables, "
    "not in a class or a global variable, and return new tensors."
)
_PAIRS = ((0, 2), (1, 3))

# The plain call comes first, so that the hint of a later variation describes what it changes.
VARIATIONS = (
    Variation("plain", "float64 inputs", ""),
    Variation("dtype", "float32 inputs", DTYPE_HINT, torch.float32, 1e-3),
    Variation("dtype", "bfloat16 inputs", DTYPE_HINT, torch.bfloat16, float("inf")),
    Variation("strided", "inputs that are not contiguous", _STRIDED, strided=True),
    Variation("batch", "a batch of one", "`squeeze()` removes every dimension of size 1.", batch=1),
    Variation("extreme", "values near 2,000", _EXTREME, tolerance=1e-6, offset=2000),
    Variation("extreme", "values near -2,000", _EXTREME, tolerance=1e-6, offset=-2000),
    Variation("extreme", "values that are all zero", _EXTREME, tolerance=1e-6, scale=0),
    Variation("empty", "the first rank has no data", _EMPTY, empty_rank=0),
    Variation("empty", "the last rank has no data", _EMPTY, empty_rank=-1),
    Variation("subgroup", f"{IN_SUBGROUP} (0, 2) or (1, 3)", GROUP_HINT, partitions=(_PAIRS,)),
    Variation(
        "alone",
        "each rank in a group of its own",
        "In a group of one there is nothing to exchange, and a rank cannot send to itself.",
        partitions=(tuple((rank,) for rank in range(RANKS)),),
    ),
    Variation("twice", "two calls in progress at once", _TWICE, partitions=(None, None)),
    Variation("groups", "two groups in use at once", _TWICE, partitions=(_PAIRS, None)),
)


@dataclass
class Inputs:
    """Creates the inputs of one call under a variation, and remembers their values.

    An input's values depend on its name, the call, and the rank or, if `shared`, the group.
    """

    variation: Variation
    device: torch.device
    group: Group = None
    call: int = 0
    given: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """Maps a name to the input itself, and a copy of its value before the call."""

    @property
    def dtype(self) -> torch.dtype:
        return self.variation.dtype

    @property
    def batch(self) -> int:
        """The size to use for a batch dimension: 3 or 1."""
        return self.variation.batch

    @property
    def rank(self) -> int:
        """This rank's position in `group`."""
        return dist.get_rank(self.group) if dist.is_initialized() else 0

    @property
    def size(self) -> int:
        """The number of ranks in `group`: 4, 2 or 1."""
        return dist.get_world_size(self.group) if dist.is_initialized() else 1

    @property
    def rows(self) -> list[int]:
        """An amount of data for each rank of `group`. They differ, and one of them may be 0."""
        rows = [2 + rank for rank in range(self.size)]
        if self.variation.empty_rank is not None:
            rows[self.variation.empty_rank] = 0
        return rows

    def tensor(
        self,
        name: str,
        *shape: int,
        shared: bool = False,
        extreme: bool = False,
        grad: bool = False,
    ) -> Tensor:
        """Return random values. With `extreme`, some variations make them very large or zero."""
        with unwatched():  # A new input is on the device, and so needs no mark.
            values = random_tensor(shape, *self._key(name, shared))
            if extreme:
                values = values * self.variation.scale + self.variation.offset
            return self.track(name, self.arrange(values.to(self.dtype)).requires_grad_(grad))

    def integers(self, name: str, high: int, *shape: int, shared: bool = False) -> Tensor:
        """Return random integers from 0 to `high` - 1."""
        with unwatched():
            values = torch.randint(high, shape, generator=seeded(*self._key(name, shared)))
            return self.track(name, self.arrange(values))

    def module(self, name: str, module: Module, *, shared: bool = True) -> Module:
        """Return `module` with random weights, in the variation's dtype and on its device."""
        randomised(module, *self._key(name, shared)).to(self.device, self.dtype)
        for part, parameter in module.named_parameters():
            self.track(f"{name}.{part}", parameter)
        return module

    def arrange(self, tensor: Tensor) -> Tensor:
        """Return a copy of `tensor` on the device, with the variation's memory layout."""
        tensor = tensor.detach().to(self.device, copy=True)
        if not self.variation.strided or not tensor.ndim:
            return tensor.contiguous()
        if tensor.ndim == 1:
            return torch.stack([tensor, tensor], dim=1)[:, 0]
        # Prefer a transpose to a slice, because `clone` and `empty_like` preserve its strides.
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)

    def track(self, name: str, value: Value) -> Value:
        """Return `value`, an input that an answer may change only if the reference does.

        It is a tensor, or plain data such as a list of numbers.
        """
        before = value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)
        self.given[name] = value, before
        return value

    def backward(self, output: Any, *, shared: bool = False) -> None:
        """Backpropagate a random gradient from `output`, if it is a tensor that needs one."""
        if isinstance(output, Tensor) and output.requires_grad:
            name = "the incoming gradient"
            with unwatched():
                values = random_tensor(output.shape, *self._key(name, shared))
                gradient = self.track(name, self.arrange(values.to(output.dtype)))
            output.backward(gradient)

    def _key(self, name: str, shared: bool) -> tuple[object, ...]:
        # Global ranks give each group its own values, which exposes a call on the wrong group.
        members = dist.get_process_group_ranks(self.group) if dist.is_initialized() else [0]
        return name, self.call, members[0 if shared else self.rank]
