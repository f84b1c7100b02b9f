"""This rank's place in the device mesh, and its process groups."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


class Mesh(NamedTuple):
    """One rank's view of the device mesh. A group along a dimension of size 1 has one rank.

    Args:

    - `place`: this rank's coordinates, under the keys "dp", "pp", "ep", "cp" and "tp". That is also
      the order of the dimensions, from the outermost to the innermost.
    - `replicas`: the group along dp and cp. Its ranks hold the same weights and read different
      tokens, so this is the group of the data-parallel strategy.
    - `pp`, `ep`, `cp`, `tp`: the groups along those dimensions.
    - `ends`: the first and the last stage of this rank's pipeline. It is None on the stages between
      them, and in a pipeline of one stage.
    """

    place: dict[str, int]
    replicas: ProcessGroup
    pp: ProcessGroup
    ep: ProcessGroup
    cp: ProcessGroup
    tp: ProcessGroup
    ends: ProcessGroup | None


def all_reduce_together(tensors: Sequence[Tensor], group: ProcessGroup | None) -> None:
    """Sum each of `tensors` over `group`, in place, with one all-reduce for all of them.

    It sends nothing if there are no tensors, or if `group` has one rank.
    """
    if tensors and dist.get_world_size(group) > 1:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat, group=group)
        for tensor, total in zip(tensors, flat.split([x.numel() for x in tensors]), strict=True):
            tensor.copy_(total.view_as(tensor))
