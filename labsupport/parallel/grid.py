"""The world's ranks as a grid with named axes, and the groups along them."""

import math
from functools import cache

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from labsupport.parallel.placement import or_world


class Grid:
    """Like a `DeviceMesh`, but a group may span several axes, and is made only when asked for.

    Neighbouring ranks differ in the last axis, so that one gets the fastest links. All ranks must
    ask for the same groups in the same order.
    """

    def __init__(self, **sizes: int) -> None:
        self.axes = list(sizes)
        self.ranks = torch.arange(dist.get_world_size(), device="cpu").view(*sizes.values())
        self._groups: dict[object, ProcessGroup] = {}

    def group(self, *axes: str, only: tuple[int, ...] | None = None) -> ProcessGroup:
        """The ranks that differ from this one along these axes alone, or `only` some of them."""
        dims = tuple(dim for dim in self._dims(axes) if self.ranks.shape[dim] > 1)
        size = math.prod(self.ranks.shape[dim] for dim in dims)
        places = tuple(range(size)) if only is None else only
        if len(places) == self.ranks.numel():
            return or_world(None)
        if size == 1:
            return _alone(or_world(None))
        if (dims, places) not in self._groups:
            lines = self.ranks.movedim(dims, tuple(range(-len(dims), 0))).reshape(-1, size)
            members = tuple(tuple(line[place] for place in places) for line in lines.tolist())
            self._groups[dims, places] = _subgroup(or_world(None), members)
        return self._groups[dims, places]

    def index(self, *axes: str) -> int:
        """This rank's place along these axes, which is its rank in their group."""
        index = 0
        for dim in self._dims(axes):
            size = self.ranks.shape[dim]
            index = index * size + dist.get_rank() // self.ranks.stride(dim) % size
        return index

    def _dims(self, axes: tuple[str, ...]) -> list[int]:
        return sorted(map(self.axes.index, axes))


@cache
def _alone(world: ProcessGroup) -> ProcessGroup:
    """A group of this rank alone, for an axis of size one. NCCL creates no communicator for it.

    While the world is bound to a device, every rank takes part in splitting off each new group,
    which takes time and GPU memory. Unbound, a group gets a communicator only if it is used.
    """
    device, world.bound_device_id = world.bound_device_id, None
    try:
        return dist.new_group([dist.get_rank()], use_local_synchronization=True)
    finally:
        world.bound_device_id = device


@cache
def _subgroup(world: ProcessGroup, members: tuple[tuple[int, ...], ...]) -> ProcessGroup:
    """Grids share their groups: each holds threads or GPU memory for as long as the world lasts."""
    return dist.new_subgroups_by_enumeration([list(line) for line in members])[0]
