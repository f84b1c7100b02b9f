"""A dry run reports a real run's memory and communication at any size, or says why it cannot."""

import copy
from dataclasses import replace
from operator import attrgetter

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.profiler import record_function
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from labsupport import plots, torchrun
from labsupport.cost import PUBLISHED_MODELS
from labsupport.launch import LaunchError
from labsupport.launch.dry_run import choose_ranks
from labsupport.parallel.compat import all_gather_single, reduce_scatter_single
from labsupport.specs import Layout
from labsupport.specs.presets import MODELS
from labsupport.trace import has_values
from labsupport.train import Trainer


class Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad := grad.clone(), group=ctx.group)
        return grad, None


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        dist.all_reduce(x := x.clone(), group=group)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class Block(nn.Module):
    """A tensor-parallel block, as a student would write it."""

    def __init__(self, width, heads, hidden, group):
        super().__init__()
        t = dist.get_world_size(group)
        self.group, self.heads = group, heads // t
        self.norms = nn.ModuleList([nn.RMSNorm(width), nn.RMSNorm(width)])
        self.qkv, self.out = nn.Linear(width, 3 * width // t), nn.Linear(width // t, width, False)
        self.up, self.down = nn.Linear(width, hidden // t), nn.Linear(hidden // t, width, False)

    def forward(self, x):
        qkv = self.qkv(Copy.apply(self.norms[0](x), self.group))
        q, k, v = qkv.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + Sum.apply(self.out(y.transpose(1, 2).flatten(2)), self.group)
        y = F.silu(self.up(Copy.apply(self.norms[1](x), self.group)))
        return x + Sum.apply(self.down(y), self.group)


def tensor_parallel(t=2, layers=2, width=32, heads=4, hidden=64, s=16):
    grid = torch.arange(dist.get_world_size()).view(-1, t)
    group, _ = dist.new_subgroups_by_enumeration(grid.tolist())
    model = nn.Sequential(*(Block(width, heads, hidden, group) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.to(torch.bfloat16).parameters())
    model(torch.randn(1, s, width, dtype=torch.bfloat16, requires_grad=True)).sum().backward()
    optimizer.step()


def every_call():
    rank, size = dist.get_rank(), dist.get_world_size()
    part, whole = torch.ones(6), torch.ones(6 * size)
    dist.all_reduce(whole, async_op=True).wait()
    all_gather_single(whole, part)
    reduce_scatter_single(part, whole)
    dist.all_gather(list(whole.chunk(size)), part)
    dist.all_to_all_single(torch.empty_like(whole), whole)
    dist.broadcast(part, 1)
    dist.reduce(part, 0)
    dist.gather(part, list(whole.chunk(size)) if rank == 0 else None)
    dist.scatter(part, list(whole.chunk(size)) if rank == 0 else None)
    dist.barrier()
    ring = [
        dist.P2POp(dist.isend, part, (rank + 1) % size),
        dist.P2POp(dist.irecv, whole[:6], (rank - 1) % size),
    ]
    for handle in dist.batch_isend_irecv(ring):
        handle.wait()


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))


def train(model, steps=3):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        model(torch.randn(4, 64)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def ddp():
    train(nn.parallel.DistributedDataParallel(copy.deepcopy(mlp()), bucket_cap_mb=0.01))


def fsdp():
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        model = mlp()
    for module in (model[0], model[2], model):
        fully_shard(module)
    train(model.to_empty(device="cpu"))


def dtensor():
    from torch.distributed.tensor import parallel

    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    train(parallel.parallelize_module(mlp(), mesh["tp"], plan))


def everyday():
    model = mlp()
    for (batch,) in DataLoader(TensorDataset(torch.randn(8, 64)), batch_size=4, shuffle=True):
        with torch.autocast("cpu", torch.bfloat16):
            loss = checkpoint(model, batch, use_reentrant=False).sum()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with torch.inference_mode():
        model(batch).argmax(1) + torch.arange(4)


def trainer(config, layout, dtype=torch.float32):
    def program():
        # Whether a step clips depends on values, and costs a tensor of one number.
        trainer = Trainer(config, layout, torch.device("cpu"), dtype=dtype, clip=0)
        tokens = torch.randint(config.vocab, (layout.global_batch, layout.seq_len))
        trainer.step(tokens, tokens)

    return program


def made_outside(model=mlp()):  # noqa: B008 (it must exist before the ranks do)
    train(model)


PROGRAMS = {
    **{f.__name__: f for f in (tensor_parallel, every_call, ddp, fsdp, dtensor, made_outside)},
    "everyday": everyday,
    "tp-pp": trainer(MODELS["tiny"], Layout(tp=2, pp=2, sequence_parallel=True, global_batch=2)),
    "zero3-cp": trainer(
        MODELS["tiny"], Layout(dp=2, cp=2, zero=3, recompute="full", global_batch=2), torch.bfloat16
    ),
}
SLOW = {"zero3-cp", "made_outside"}


@pytest.mark.sampled
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.full if name in SLOW else ()) for name in PROGRAMS],
)
def test_a_dry_run_sends_and_holds_what_a_real_run_does(name):
    real = torchrun(PROGRAMS[name], 4, device="cpu", record="full").trace
    dry = torchrun(PROGRAMS[name], 4, dry_run=True, ranks=[0, 3]).trace
    assert dry.ranks == (0, 3)
    described = attrgetter("op", "group", "peer", "bytes", "library", "is_async", "batch")
    for rank in dry.ranks:
        calls = [list(map(described, trace.comms(rank))) for trace in (dry, real)]
        assert calls[0] == calls[1]
        assert dry.bytes_sent(rank) == real.traffic()[rank].sum()
        assert dry.flops(rank) == real.flops(rank)
        assert dry.memory(rank).at_peak == real.memory(rank).at_peak
        assert dry.memory(rank).peak_by_kind == real.memory(rank).peak_by_kind


@pytest.fixture(scope="module")
def large():
    def program():
        with record_function("step"):
            tensor_parallel(t=8, layers=2, width=16384, heads=128, hidden=53248, s=8192)
        return dist.get_rank(), dist.get_world_size()

    return torchrun(program, 16384, dry_run=True, ranks="0,5000")


def test_a_rank_of_a_large_world_follows_the_formulas(large):
    h, f, s, t, layers = 16384, 53248, 8192, 8, 2
    assert large.values == {0: (0, 16384), 5000: (5000, 16384)}
    parameters = layers * ((4 * h * h + 3 * h + 2 * h * f + f) // t + 2 * h)
    assert large.trace.memory(5000).peak_by_kind["gradients"] >= 2 * parameters
    assert large.trace.within("step").memory(5000).peak > 8 * parameters
    sent = layers * 4 * 2 * (t - 1) * (2 * s * h) // t
    assert large.trace.destinations(5000) == {5001: sent}
    assert large.trace.violations() == []
    line = large.trace.project("h100")
    assert (line.world_size, line.ranks) == (16384, (0, 5000))
    assert line.exposed(5000) == pytest.approx(sent / 450e9 + layers * 4 * 14 * 2e-6)


def test_the_summary_counts_only_the_recorded_ranks(large):
    summary, projected = large.trace.summary(), large.trace.summary("h100")
    assert str(summary).startswith("Communication of a dry run of 2 of 16,384 ranks")
    assert "bytes sent by recorded ranks" in str(summary)
    assert "waited" not in str(summary)
    assert not any(row.library for row in summary.rows)
    assert sum(row.bytes_sent[5000] for row in summary.rows) == large.trace.bytes_sent(5000)
    waited = sum(row.waited[5000] for row in projected.rows)
    assert waited == pytest.approx(large.trace.project("h100").exposed(5000))


def test_the_pictures_say_that_it_is_a_dry_run(large):
    assert "2 of 16,384 ranks" in plots.timeline(large.trace, "h100").alt
    assert "5000 to 5001" in plots.traffic(large.trace, "h100").alt


def test_what_a_dry_run_cannot_know_is_refused(large):
    for ask, words in [
        (lambda: large.trace.memory(1), "Rank 1 did not run here"),
        (lambda: large.trace.bytes_sent(1), "has ranks 0 and 5000"),
        (lambda: large.trace.project("h100").exposed(1), "has ranks 0 and 5000"),
        (lambda: large.trace.bytes_received(0), "needs every rank"),
        (large.trace.traffic, "needs every rank"),
        (large.trace.timeline, "no measured times"),
    ]:
        with pytest.raises(ValueError, match=words):
            ask()


@pytest.mark.full
def test_the_trainer_at_llama_3s_size():
    config = replace(PUBLISHED_MODELS["Llama 3.1 405B"], layers=128)
    layout = Layout(
        tp=8, pp=16, dp=128, zero=1, sequence_parallel=True, global_batch=2048, seq_len=8192
    )
    program = trainer(config, layout, torch.bfloat16)
    trace = torchrun(program, 16384, dry_run=True, ranks=5000).trace
    h, f = config.width, config.mlp_width
    held = 8 * ((2 * h * h + 2 * h * 8 * 128 + 3 * h * f) // 8 + 2 * h)
    assert trace.within("step").memory(5000).start["parameters"] == 2 * held
    assert {len(comm.group) for comm in trace.comms()} >= {8, 16, 128}


def test_values_are_right_or_absent():
    given = torch.tensor([3, 1])

    def program():
        grid = torch.arange(24).view(2, 3, 4)
        grid[1] += 100
        known = grid[:, 1].T.tolist(), (grid == 5).nonzero(), f"{grid.max():04d}", given + 1
        count, counts, mixed = torch.tensor(1.0), torch.ones(4).long(), torch.arange(4)
        received = torch.zeros(4, dtype=torch.int64)
        dist.all_reduce(count)
        dist.recv(received[:2], 1)
        mixed[2:].copy_(counts[2:])
        unknown = [count, counts, mixed[:2], received[2:], torch.ones(2)]
        return known, list(map(has_values, [grid, *unknown])), torch.ones(2**40, 2)

    (rows, place, text, more), readable, huge = torchrun(program, 2, dry_run=True).values[0]
    assert rows == [[4, 116], [5, 117], [6, 118], [7, 119]]
    assert (place.tolist(), text, more.tolist()) == ([[0, 1, 1]], "0123", [4, 2])
    assert readable == [True] + [False] * 5
    assert huge.is_meta and huge.shape == (2**40, 2)
    assert has_values(torch.ones(3))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("x.sum().item()", "Reading a number"),
        ("if x.sum() > 0: pass", "Reading a number"),
        ("x[x > 0]", "Selecting with a mask"),
        ("x.tolist()", ".tolist() needs values"),
        ("torch.equal(x, x + 1)", "`equal` needs values"),
        ("print(f'{x.sum():.2f}')", "Formatting a tensor"),
        ("dist.all_gather_object([None] * 128, 1)", "Sending a Python object"),
        ("torch.save(x, 'weights.pt')", "torch.save needs values"),
    ],
)
def test_a_line_that_needs_values_is_named(kernel, line, words):
    (weights := kernel.folder / "weights.pt").write_text("a real run's")
    result = kernel.fail(f"%%torchrun -n 128 --dry-run --ranks 77\nx = torch.randn(9)\n{line}")
    assert result.error.startswith(f"Rank 77 raised an error.\n  {result.label}, line 3:  {line}")
    assert words in result.error
    assert weights.read_text() == "a real run's"


@pytest.mark.parametrize("engine", ["fork", pytest.param("torchrun", marks=pytest.mark.full)])
def test_the_cell_prints_a_summary(kernel, engine):
    cell = "x = torch.ones(10**9, device=device)\ndist.all_reduce(x)\nprint(rank, world_size, x)"
    magic = f"%%torchrun -n 1000 --dry-run --ranks 3:600:500 --device cuda --engine {engine}"
    shown = "1000 tensor(no values in a dry run, size=(1000000000,), dtype=torch.float32)"
    assert kernel.run(f"{magic}\n{cell}").text.splitlines() == [
        "Dry run of 2 ranks in a world of 1,000 "
        "(tensors have shapes but no values, and nothing is sent)",
        f"[rank 3] 3 {shown}",
        f"[rank 503] 503 {shown}",
        "Counted from shapes in a dry run, over the whole cell:",
        "rank  peak memory  buffers     sent  FLOPs",
        "   3         4 GB     4 GB  7.99 GB      0",
        " 503         4 GB     4 GB  7.99 GB      0",
    ]


@pytest.mark.parametrize(
    ("ranks", "size", "words"),
    [
        ("8", 8, "ranks are 0 to 7"),
        ([-1], 8, "ranks are 0 to 7"),
        ([0.5], 8, "includes 0.5"),
        ("0-3", 8, "such as 0,5000"),
        ("0:8:0", 8, "such as 0,5000"),
        ("3:3", 8, "Choose 1 to 64"),
        ("0:99999999999", 1000, "Choose 1 to 64"),
        (0, 2**21, "at most 1,048,576"),
    ],
)
def test_a_bad_choice_of_ranks_is_refused(ranks, size, words):
    with pytest.raises(LaunchError, match=words):
        choose_ranks(ranks, size)


def test_ranks_need_a_dry_run():
    with pytest.raises(LaunchError, match="Add --dry-run"):
        torchrun(print, 4, ranks=[1])
