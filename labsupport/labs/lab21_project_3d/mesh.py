"""The device mesh that lab 21 gives. In lab 22, the student builds it."""

import torch.distributed as dist

from labsupport.framework import Mesh
from labsupport.parallel.grid import Grid
from labsupport.specs import Layout


def mesh_3d(layout: Layout) -> Mesh:
    """Create the process groups of a layout with dp, pp and tp. Every rank must call this."""
    grid = Grid(dp=layout.dp, pp=layout.pp, ep=1, cp=1, tp=layout.tp)
    place = {axis: grid.index(axis) for axis in grid.axes}
    groups = [grid.group(axis) for axis in grid.axes]
    ends = grid.group("pp", only=(0, layout.pp - 1)) if layout.pp > 1 else None
    mesh = Mesh(place, *groups, ends=ends if place["pp"] in (0, layout.pp - 1) else None)  # type: ignore[misc]
    dist.barrier(mesh.pp)  # on NCCL, all ranks of a group must join its first operation
    return mesh
