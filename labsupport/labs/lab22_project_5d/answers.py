"""Reference answers for lab 22: data, pipeline, expert, context and tensor parallelism together.

`Trainer5D` is lab 21's trainer with two more dimensions. Ring attention and the parallel experts
change the stage in place, as tensor parallelism does, and lab 14's rules finish the gradients.

The strategy shards over dp and cp, along which every weight is replicated. The weights outside the
experts are also replicated along ep, and a separate all-reduce sums their gradients there.
"""

from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from labsupport.framework import (
    Mesh,
    MixedPrecisionOptimizer,
    Recipe,
    Stage,
    all_reduce_together,
    is_zero_bubble,
)
from labsupport.labs.lab04_data_parallel.answers import deal_batch
from labsupport.labs.lab08_tensor_parallel.answers import parallel_cross_entropy
from labsupport.labs.lab09_sequence_parallel.answers import GatherTokens
from labsupport.labs.lab12_ring_attention.answers import (
    ring_attention_backward,
    ring_attention_forward,
    zigzag_positions,
)
from labsupport.labs.lab13_expert_parallel.answers import (
    balance_loss,
    combine,
    dispatch,
    route_tokens,
)
from labsupport.labs.lab14_composition.answers import (
    gradient_axes,
    grid_gradient_norm,
    grid_group,
    grid_lines,
)
from labsupport.labs.lab14_composition.mesh import coordinates
from labsupport.labs.lab20_project_data_parallel.answers import make_strategy
from labsupport.labs.lab21_project_3d.answers import (
    make_schedule,
    run_schedule,
    split_backward,
    tensor_parallel_stage,
)
from labsupport.labs.lab22_project_5d.challenge import CHALLENGE
from labsupport.model import IGNORE, Transformer, summed_loss
from labsupport.model.mlp import MixtureOfExperts
from labsupport.specs import Layout


def build_mesh(layout: Layout) -> Mesh:
    """Create the process groups of `layout`, and return this rank's view of the mesh."""
    # Expert parallelism takes its ranks from data parallelism.
    sizes = {"dp": layout.dp // layout.ep, "pp": layout.pp, "ep": layout.ep}
    sizes |= {"cp": layout.cp, "tp": layout.tp}
    create = cache(lambda *axes: grid_group(sizes, axes))

    def group(*axes: str) -> ProcessGroup:
        # A communicator costs GPU memory, so dimensions of size 1 share one group of one rank.
        return create(*(axis for axis in axes if sizes[axis] > 1))

    ends = None
    if layout.pp > 1:
        pairs = [[line[0], line[-1]] for line in grid_lines(sizes, ["pp"])]
        ends, _ = dist.new_subgroups_by_enumeration(pairs)
    place = coordinates(dist.get_rank(), sizes)
    mesh = Mesh(place, group("dp", "cp"), group("pp"), group("ep"), group("cp"), group("tp"), ends)
    dist.barrier(mesh.pp)  # on NCCL, all ranks of a group must join its first operation
    return mesh


def context_parallel_stage(stage: Stage, seq_len: int, group: ProcessGroup | None = None) -> Tensor:
    """Make `stage` use ring attention, in place. Return this rank's positions, on the CPU."""
    positions = zigzag_positions(seq_len, dist.get_world_size(group))

    class Ring(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            out, lse = ring_attention_forward(q, k, v, positions, group)
            ctx.save_for_backward(q, k, v, out, lse)
            return out

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
            q, k, v, out, lse = ctx.saved_tensors
            return tuple(ring_attention_backward(grad, q, k, v, out, lse, positions, group))

    for block in stage.blocks.values():
        block.attention.core.forward = Ring.apply
    return positions[dist.get_rank(group)]


class ParallelExperts(nn.Module):
    """A mixture of experts whose experts are partitioned over `mesh.ep`.

    After a forward pass, `balance` is this rank's term of the auxiliary load-balancing loss. The
    terms of the ranks that share these sequences add up to the loss of the full sequences.
    """

    def __init__(self, moe: MixtureOfExperts, mesh: Mesh, sequence_parallel: bool) -> None:
        super().__init__()
        self.top_k, self.count, self.group = moe.top_k, len(moe.experts), mesh.ep
        each = self.count // mesh.ep.size()
        local = range(each * mesh.place["ep"], each * (mesh.place["ep"] + 1))
        self.router = moe.router
        self.experts = nn.ModuleDict({str(index): moe.experts[index] for index in local})
        groups = [mesh.tp, mesh.cp] if sequence_parallel else [mesh.cp]
        self.sequence_groups = [group for group in groups if group.size() > 1]

    def forward(self, x: Tensor) -> Tensor:
        logits = self.router(x).to(torch.promote_types(x.dtype, torch.float32))
        weights, choices = route_tokens(logits.flatten(0, 1), self.top_k)
        batches, route = dispatch(x.flatten(0, 1), choices, self.count, self.group)
        # Run an expert even if it has no rows, so that it gets a gradient of zeros.
        outputs = [run(rows) for run, rows in zip(self.experts.values(), batches, strict=True)]
        y = combine(outputs, weights.to(x.dtype), route, self.group)
        # The loss is defined on full sequences. Each rank gathers them, and takes an equal share.
        sharing = 1
        for group in self.sequence_groups:
            logits, sharing = GatherTokens.apply(logits, group), sharing * group.size()
        self.balance = balance_loss(logits, route_tokens(logits, self.top_k)[1]) / sharing
        return y.reshape(x.shape)


def finish_gradients_5d(
    masters: dict[str, Tensor], mesh: Mesh, layout: Layout, tied: bool, max_norm: float
) -> Tensor:
    """Add the terms that the strategy has not summed, clip, and return the norm before clipping."""
    gradients: dict[str, Any] = {name: master.grad for name, master in masters.items()}

    # 1. The strategy has summed over dp and cp. Sum over the other dimensions, one at a time.
    needed = {name: gradient_axes(name, layout.sequence_parallel, tied) for name in gradients}
    for axis, group in (("tp", mesh.tp), ("ep", mesh.ep), ("pp", mesh.ends)):
        if group is not None:
            all_reduce_together([g for name, g in gradients.items() if axis in needed[name]], group)

    # 2. With `sequence_parallel=True`, `gradient_axes` lists every dimension that has copies.
    sharded = {"dp", "cp"} if layout.zero else set()
    copied_along = {name: set(gradient_axes(name, True, tied)) - sharded for name in gradients}
    norm = grid_gradient_norm(gradients, copied_along, mesh.place)

    # 3. Clip: every rank scales by the same factor.
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for gradient in gradients.values():
        gradient.mul_(factor)
    return norm


class Trainer5D:
    """Trains `model` with data, pipeline, expert, context, tensor and sequence parallelism."""

    def __init__(self, model: Transformer, layout: Layout, recipe: Recipe) -> None:
        self.layout, self.mesh, self.schedule = layout, build_mesh(layout), make_schedule(layout)
        mesh, config, weight = self.mesh, model.config, model.embedding.weight
        tokens = layout.seq_len // layout.cp // (layout.tp if layout.sequence_parallel else 1)
        self.like = weight.new_empty(layout.largest_pass, tokens, config.width)

        # 1. Keep only this rank's part of the model.
        self.stage = stage = Stage(model, mesh.place["pp"], layout.pp)
        if layout.tp > 1:
            tensor_parallel_stage(stage, layout.sequence_parallel, mesh.tp)
        self.positions = torch.arange(layout.seq_len, device=weight.device)
        if layout.cp > 1:
            positions = context_parallel_stage(stage, layout.seq_len, mesh.cp)
            self.positions = positions.to(weight.device)
        if config.experts:
            for block in stage.blocks.values():
                block.mlp = ParallelExperts(block.mlp, mesh, layout.sequence_parallel)

        # 2. Split the backward pass of the layers that remain, and then shard their weights.
        self.postponed = split_backward(stage) if is_zero_bubble(layout) else []
        self.strategy = make_strategy(stage, layout.zero, mesh.replicas)

        def finish(masters: dict[str, Tensor]) -> Tensor:
            return finish_gradients_5d(masters, mesh, layout, config.tied, recipe.max_norm)

        self.optimizer = MixedPrecisionOptimizer(self.strategy.shards, finish, recipe, weight.dtype)

    def step(self, tokens: Tensor, targets: Tensor) -> tuple[float, float]:
        """Train on one global batch. Return its mean loss, and the norm before clipping."""
        layout, mesh, stage, config = self.layout, self.mesh, self.stage, self.stage.config
        reader = mesh.place["dp"] * layout.ep + mesh.place["ep"]  # dp and ep both split the batch
        micro_batches = deal_batch(tokens, targets, layout.largest_pass, reader, layout.dp)
        valid = (targets != IGNORE).sum().clamp(min=1)
        wide = torch.promote_types(self.like.dtype, torch.float32)
        total = self.like.new_zeros((), dtype=wide)

        def report(term: Tensor, copies: int) -> Tensor:
            """Add a term that `copies` ranks compute to the reported loss, and scale it."""
            total.add_(term.detach() / copies)
            return term * self.optimizer.scale

        def forward(i: int, x: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
            inputs, labels = (rows[:, self.positions] for rows in micro_batches[i])
            y, terms = stage(inputs if x is None else x, self.positions), []
            if config.experts:
                # The load-balancing loss is a mean over all layers and all sequences.
                share = len(inputs) / (config.layers * layout.global_batch)
                balance = torch.stack([block.mlp.balance for block in stage.blocks.values()]).sum()
                copies = 1 if layout.sequence_parallel else layout.tp
                terms.append(report(config.balance_weight * share * balance, copies))
            if stage.is_last and layout.tp == 1:
                terms.append(report(summed_loss(y, labels) / valid, 1))
            elif stage.is_last:
                loss = parallel_cross_entropy(y.to(wide), labels, config.vocab, mesh.tp)
                terms.append(report(loss / valid, layout.tp))
            return None if stage.is_last else y, torch.stack(terms).sum() if terms else None

        losses = run_schedule(self.schedule, forward, self.like, self.postponed, mesh.pp)
        # Under zero bubble, W adds to the gradients after the last backward pass.
        count = None if is_zero_bubble(layout) else len(micro_batches)
        self.strategy.step(losses, self.optimizer, count)
        dist.all_reduce(total)
        return total.item(), self.optimizer.norm


def entry_5d(model: Transformer, recipe: Recipe) -> Trainer5D:
    """Return a trainer with the fastest layout that stays under the challenge's memory cap."""
    layout = CHALLENGE.layout(dp=2, ep=2, pp=2, schedule="zb-h1", micro_batch=1)
    return Trainer5D(model, layout, recipe)
