"""Answers to lab 22 with a switch for each common mistake. With `None` they are correct."""

import copy
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from labs.lab22_project_5d.alternatives import RingCore, TrainerThatSlices
from torch import nn

from labsupport.framework import Mesh, all_reduce_together
from labsupport.labs import lab22_project_5d as lab
from labsupport.labs.lab22_project_5d.answers import Trainer5D


def mesh_with(mistake):
    def answer(layout):
        sizes = {"dp": layout.dp // layout.ep, "pp": layout.pp, "ep": layout.ep}
        sizes |= {"cp": layout.cp, "tp": layout.tp}
        replicas = ["dp", "ep", "cp"] if mistake == "replicas along ep" else ["dp", "cp"]
        groups = [lab.grid_group(sizes, axes) for axes in [replicas, *([a] for a in sizes)]]
        del groups[1]
        ends = None
        for line in lab.grid_lines(sizes, ["pp"]) if layout.pp > 1 else []:
            is_mine = dist.get_rank() in (line[0], line[-1])
            if is_mine or mistake != "creates only its own ends":
                group = dist.new_group([line[0], line[-1]])
                ends = group if is_mine else ends
        if mistake != "no barrier":
            dist.barrier(groups[1])
        return Mesh(lab.coordinates(dist.get_rank(), sizes), *groups, ends)

    return answer


def context_with(mistake):
    def answer(stage, seq_len, group=None):
        split = lab.zigzag_positions(seq_len, dist.get_world_size(group))
        for block in list(stage.blocks.values())[: 1 if mistake == "one block only" else None]:
            if mistake == "a new attention module":
                block.attention = copy.copy(block.attention)
            block.attention.core = RingCore(split, group)
        return split if mistake == "returns all rows" else split[dist.get_rank(group)]

    return answer


def experts_with(mistake):
    class Answer(nn.Module):
        def __init__(self, moe, mesh, sequence_parallel):
            super().__init__()
            self.mesh, self.router, self.top_k = mesh, moe.router, moe.top_k
            self.count, self.groups = len(moe.experts), [mesh.cp]
            self.groups += [mesh.tp] if sequence_parallel and mistake != "forgets tp" else []
            each = self.count // mesh.ep.size()
            first = each * mesh.ep.rank()
            start = 0 if mistake == "renumbers the experts" else first
            local = enumerate(moe.experts[first : first + each], start)
            self.experts = nn.ModuleDict({str(index): expert for index, expert in local})
            self.kept = [moe] if mistake == "keeps moe" else []

        def forward(self, x):
            if mistake == "reads the router's weight":
                logits = F.linear(x, self.router.weight)
            else:
                logits = self.router(x)
            logits = logits.to(torch.promote_types(x.dtype, torch.float32))
            weights, choices = lab.route_tokens(logits.flatten(0, 1), self.top_k)
            batches, route = lab.dispatch(x.flatten(0, 1), choices, self.count, self.mesh.ep)
            outputs = [
                expert(rows) if len(rows) or mistake != "skips empty experts" else rows
                for expert, rows in zip(self.experts.values(), batches, strict=True)
            ]
            for group in self.groups:
                logits = lab.GatherTokens.apply(logits, group)
            share = x.shape[1] / logits.shape[1]
            self.balance = share * lab.balance_loss(logits, lab.route_tokens(logits, self.top_k)[1])
            return lab.combine(outputs, weights.to(x.dtype), route, self.mesh.ep).reshape(x.shape)

    return Answer


def finish_with(mistake):
    def answer(masters, mesh, layout, tied, max_norm):
        gradients = {name: master.grad for name, master in masters.items()}
        axes = partial(lab.gradient_axes, sequence_parallel=layout.sequence_parallel, tied=tied)
        groups = {"ep": mesh.ep, "tp": mesh.tp} | ({"pp": mesh.ends} if mesh.ends else {})
        groups |= {"dp": mesh.replicas} if mistake == "sums over the replicas again" else {}
        for axis, group in groups.items():
            all_reduce_together([g for name, g in gradients.items() if axis in axes(name)], group)
        if mistake != "counts the copies along tp":
            axes = partial(axes, sequence_parallel=True)
        shards = {"dp", "cp"} if layout.zero and mistake != "takes shards for copies" else set()
        copied = {name: axes(name) - shards for name in gradients}
        norm = lab.grid_gradient_norm(gradients, copied, mesh.place)
        for gradient in gradients.values():
            gradient *= min(1, max_norm / (norm.item() + 1e-6))
        return norm

    return answer


def trainer_with(mistake):
    class Answer(TrainerThatSlices):
        def __init__(self, model, layout, recipe):
            super().__init__(model, layout, recipe)
            if mistake == "local positions":
                self.stage.register_forward_pre_hook(
                    lambda _, args: (args[0], torch.arange(len(args[1]), device=args[1].device))
                )
            if mistake == "ep reads the same sequences":
                self.mesh.place["ep"] = 0
            if mistake == "no overlap":
                self.has_w = True

    return Answer


def entry_with(mistake):
    def answer(model, recipe):
        if mistake == "another learning rate":
            recipe = recipe._replace(lr=2 * recipe.lr)
        return Trainer5D(model, lab.CHALLENGE.layout(dp=4, ep=2), recipe)

    return answer
