"""An axis of size one costs NCCL no communicator."""

import torch
import torch.distributed as dist
from oracle import AWKWARD, batch
from torch.distributed import distributed_c10d as c10d
from torch.testing._internal.distributed.fake_pg import FakeStore

from labsupport.launch import current_device
from labsupport.parallel.grid import Grid
from labsupport.specs import Layout
from labsupport.train import Trainer


def test_a_group_of_one_is_neither_split_from_the_world_nor_connected(monkeypatch):
    """With a bound device, PyTorch would do both as it creates the group."""
    create, created = c10d._new_process_group_helper, []

    def spy(*args, **kwargs):
        created.append((args[2], kwargs["device_id"], dist.group.WORLD.bound_device_id))
        return create(*args, **kwargs)

    dist.init_process_group("fake", rank=2, world_size=4, store=FakeStore())
    try:
        dist.group.WORLD.bound_device_id = device = torch.device("cuda", 2)
        monkeypatch.setattr(c10d, "_new_process_group_helper", spy)
        grid = Grid(pp=1, dp=4, tp=1)
        assert grid.group("pp") is grid.group("tp") is grid.group("pp", "tp")
        assert dist.get_process_group_ranks(grid.group("pp")) == [2]
        assert created == [([2], None, None)]
        assert dist.group.WORLD.bound_device_id == device
    finally:
        dist.destroy_process_group()


def test_the_trainer_never_communicates_in_a_group_of_one(launch):
    """Its first call would make the communicator after all."""
    axes = [{"tp": 2}, {"pp": 2}, {"cp": 2}, {"dp": 2}]
    options = [axis | {"zero": zero} for axis in axes for zero in range(4)]
    options += [{"dp": 2, "dp_replicate": 2, "zero": 3}]

    def train():
        for each in options:
            layout = Layout(global_batch=2, seq_len=4, **each)
            Trainer(AWKWARD, layout, current_device()).step(*batch(AWKWARD, 2, 4, step=0))

    comms = launch(train, 2).trace.comms()
    assert comms and {str(comm.source) for comm in comms if len(comm.group) == 1} == set()
