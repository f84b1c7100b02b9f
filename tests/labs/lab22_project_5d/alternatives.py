"""Right answers to lab 22 that are written differently from the references."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from labsupport.framework import Mesh, MixedPrecisionOptimizer, Stage
from labsupport.labs import lab22_project_5d as lab
from labsupport.labs.lab22_project_5d.answers import (
    ParallelExperts,
    Trainer5D,
    build_mesh,
    context_parallel_stage,
    finish_gradients_5d,
)
from labsupport.model import IGNORE, summed_loss


def mesh_from_a_tensor(layout):
    rank, axes = dist.get_rank(), ["dp", "pp", "ep", "cp", "tp"]
    ranks = torch.arange(layout.world_size, device="cpu")
    ranks = ranks.view(-1, layout.pp, layout.ep, layout.cp, layout.tp)

    def mine(lines):
        groups = [dist.new_group(line) for line in lines.tolist()]
        return next((g for g, line in zip(groups, lines, strict=True) if rank in line), None)

    pp, ep, cp, tp = (ranks.movedim(dim, -1).flatten(0, 3) for dim in range(1, 5))
    replicas = ranks.permute(1, 2, 4, 0, 3).flatten(0, 2).flatten(1)
    place = dict(zip(axes, (ranks == rank).nonzero()[0].tolist(), strict=True))
    groups = [mine(lines) for lines in (replicas, pp, ep, cp, tp)]
    ends = {1: None, 2: groups[1]}[layout.pp] if layout.pp < 3 else mine(pp[:, [0, -1]])
    dist.barrier(group=groups[1])
    return Mesh(place, *groups, ends)


class RingFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, core, *qkv):
        out, ctx.lse = lab.ring_attention_forward(*qkv, core.split, core.group)
        ctx.core = core
        ctx.save_for_backward(*qkv, out)
        return out

    @staticmethod
    def backward(ctx, grad):
        rest = ctx.lse, ctx.core.split, ctx.core.group
        return None, *lab.ring_attention_backward(grad, *ctx.saved_tensors, *rest)


class RingCore(nn.Module):
    def __init__(self, split, group):
        super().__init__()
        self.split, self.group = split, group

    def forward(self, q, k, v):
        return RingFunction.apply(self, q, k, v)


def new_cores(stage, seq_len, group=None):
    split = lab.zigzag_positions(seq_len, dist.get_world_size(group))
    for key in stage.blocks:
        stage.blocks[key].attention.core = RingCore(split, group)
    return split[dist.get_rank(group)].clone()


class ExpertsThatSumCounts(nn.Module):
    """Sums only the counts of the choices. A rank's term uses its own tokens' probabilities."""

    def __init__(self, moe, mesh, sequence_parallel):
        super().__init__()
        self.mesh, self.top_k, self.total = mesh, moe.top_k, len(moe.experts)
        self.splitting = [mesh.cp, mesh.tp][: 1 + sequence_parallel]
        self.experts = nn.Module()
        for index, expert in enumerate(moe.experts):
            if index * mesh.ep.size() // self.total == dist.get_rank(mesh.ep):
                self.experts.add_module(str(index), expert)
        self.router = moe.router

    def forward(self, x):
        logits = self.router(x)
        logits = logits if logits.dtype == torch.float64 else logits.float()
        weights, choices = lab.route_tokens(logits, self.top_k)
        counts, length = F.one_hot(choices, self.total).sum((1, 2)), x.shape[1]
        for group in self.splitting:
            dist.all_reduce(counts, group=group)
            length *= group.size()
        products = counts * logits.softmax(-1).sum(1)
        self.balance = self.total * products.sum() / (len(x) * length**2 * self.top_k)
        rows, choices = x.reshape(-1, x.shape[-1]), choices.flatten(0, 1)
        batches, route = lab.dispatch(rows, choices, self.total, self.mesh.ep)
        outputs = [expert(batches[i]) for i, expert in enumerate(self.experts.children())]
        weights = weights.flatten(0, 1).type_as(x)
        return lab.combine(outputs, weights, route, self.mesh.ep).unflatten(0, x.shape[:2])


def finish_by_dividing(masters, mesh, layout, tied, max_norm):
    """Sums one weight at a time, and divides each square by the number of copies."""
    squares = []
    for name, master in masters.items():
        axes = lab.gradient_axes(name, layout.sequence_parallel, tied)
        for axis, group in {"pp": mesh.ends, "ep": mesh.ep, "tp": mesh.tp}.items():
            if axis in axes and group is not None:
                dist.all_reduce(master.grad, group=group)
        copies = 1 if layout.zero else mesh.replicas.size()
        copies *= 1 if ".experts." in name else layout.ep
        copies *= layout.tp if "tp" in lab.gradient_axes(name, True) else 1
        copies *= 2 if "pp" in axes and layout.pp > 1 else 1
        squares.append(master.grad.pow(2).sum() / copies)
    total = sum(squares)
    dist.all_reduce(total)
    if (factor := max_norm / (total.sqrt().item() + 1e-6)) < 1:
        for master in masters.values():
            master.grad *= factor
    return total.sqrt()


class TrainerThatSlices:
    """Slices the batch itself, and reports each repeated term from one rank only."""

    def __init__(self, model, layout, recipe):
        self.layout, self.mesh = layout, build_mesh(layout)
        mesh, config, dtype = self.mesh, model.config, model.norm.weight.dtype
        self.stage, self.dtype = Stage(model, mesh.pp.rank(), layout.pp), dtype
        self.at = torch.arange(layout.seq_len)
        if layout.cp > 1:
            self.at = context_parallel_stage(self.stage, layout.seq_len, mesh.cp)
        for block in self.stage.blocks.values() if config.experts else []:
            block.mlp = ParallelExperts(block.mlp, mesh, layout.sequence_parallel)
        if layout.tp > 1:
            lab.tensor_parallel_stage(self.stage, layout.sequence_parallel, mesh.tp)
        self.has_w = layout.schedule.startswith("zb")
        self.postponed = lab.split_backward(self.stage) if self.has_w else []
        self.strategy = lab.make_strategy(self.stage, layout.zero, mesh.replicas)
        self.optimizer = MixedPrecisionOptimizer(
            self.strategy.shards,
            lambda masters: finish_gradients_5d(
                masters, mesh, layout, config.tied, recipe.max_norm
            ),
            recipe,
            dtype,
        )

    def step(self, tokens, targets):
        layout, place, config = self.layout, self.mesh.place, self.stage.config
        at, valid = self.at.to(tokens.device), max(1, int((targets != IGNORE).sum()))
        shape = layout.ep, layout.dp // layout.ep, layout.micro_batches, -1
        tokens, targets = (
            x.index_select(1, at).unflatten(0, shape)[place["ep"], place["dp"]]
            for x in (tokens, targets)
        )
        wide = torch.float64 if self.dtype == torch.float64 else torch.float32
        reported = [tokens.new_zeros((), dtype=wide)]

        def forward(i, x):
            y, loss = self.stage(tokens[i] if x is None else x, at), None
            if config.experts:
                mean = torch.stack([b.mlp.balance for b in self.stage.blocks.values()]).sum()
                loss = mean * config.balance_weight / config.layers / layout.dp / len(tokens)
                if layout.sequence_parallel or not place["tp"]:
                    reported.append(loss.detach())
            if self.stage.is_last:
                if layout.tp > 1:
                    arguments = y.to(wide), targets[i], config.vocab, self.mesh.tp
                    term = lab.parallel_cross_entropy(*arguments) / valid
                else:
                    term = summed_loss(y, targets[i]) / valid
                if not place["tp"]:
                    reported.append(term.detach())
                y, loss = None, term if loss is None else term + loss
            return y, None if loss is None else self.optimizer.scale * loss

        length = len(at) // layout.tp if layout.sequence_parallel else len(at)
        like = tokens.new_empty(tokens.shape[1], length, config.width, dtype=self.dtype)
        schedule = lab.make_schedule(layout)
        losses = lab.run_schedule(schedule, forward, like, self.postponed, self.mesh.pp)
        self.strategy.step(losses, self.optimizer, None if self.has_w else len(tokens))
        total = torch.stack(reported).sum()
        dist.all_reduce(total)
        return float(total), self.optimizer.norm


def one_expert_per_rank(model, recipe):
    return Trainer5D(model, lab.CHALLENGE.layout(dp=4, ep=4), recipe)


ALTERNATIVES = {
    "build_mesh": [mesh_from_a_tensor],
    "context_parallel_stage": [new_cores],
    "ParallelExperts": [ExpertsThatSumCounts],
    "finish_gradients_5d": [finish_by_dividing],
    "Trainer5D": [TrainerThatSlices],
    "entry_5d": [one_expert_per_rank],
}
