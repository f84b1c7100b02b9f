"""Answers to lab 21 that each have a switch for a likely mistake. With None, they are right."""

from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import record_function

from labsupport.framework import Mailbox, MixedPrecisionOptimizer, Stage, is_zero_bubble
from labsupport.labs import lab21_project_3d as lab
from labsupport.labs.lab08_tensor_parallel.answers import ColumnLinear
from labsupport.labs.lab21_project_3d import answers
from labsupport.model import IGNORE, MLP
from labsupport.schedules import named_schedule


def tensor_parallel_with(mistake):
    def answer(stage, sequence_parallel, group=None):
        enter = lab.GatherTokens if sequence_parallel else lab.CopyToGroup
        leave = lab.ScatterTokens if sequence_parallel else lab.SumOverGroup

        def before(module, args):
            return enter.apply(args[0], group), *args[1:]

        def keep(module, args, x):
            x = x if mistake == "only slices the embedding" else lab.CopyToGroup.apply(x, group)
            return x[:, lab.my_part(x.shape[1], group)]

        for block in stage.blocks.values():
            is_dense = isinstance(block.mlp, MLP) or mistake == "shards the experts"
            for region in [block.attention, block.mlp][: 1 + is_dense]:
                lab.cut_weights(nn.ModuleList([region]), group)
                region.register_forward_pre_hook(before)
                region.register_forward_hook(lambda module, args, y: leave.apply(y, group))
        if stage.embedding is not None:
            stage.embedding = lab.ParallelEmbedding(stage.embedding, group)
            if sequence_parallel:
                stage.embedding.register_forward_hook(keep)
        if stage.is_last:
            column = ColumnLinear(stage.head, group)
            is_tied = stage.config.tied and mistake != "breaks the tie"
            stage.head.weight = stage.embedding.weight if is_tied else column.weight
            if mistake == "replaces the output layer":
                stage.head = column
            if mistake != "no f before the output layer":
                stage.head.register_forward_pre_hook(before)

    return answer


def split_with(mistake):
    def answer(stage):
        postponed = []
        for layer in stage.children() if mistake == "only the top level" else stage.modules():
            if isinstance(layer, nn.Linear):
                if mistake == "one layer for all":
                    layer.forward = lambda x: lab.SplitLinear.apply(x, layer.weight, postponed)  # noqa: B023
                else:
                    layer.forward = lambda x, w=layer.weight: lab.SplitLinear.apply(x, w, postponed)
        return list(postponed) if mistake == "returns a copy" else postponed

    return answer


def executor_with(mistake):
    def answer(schedule, forward, like, postponed, group=None):
        box, graphs, later, kept = Mailbox(schedule, like, group), {}, {}, []
        for kind, i, _ in schedule[dist.get_rank(group)]:
            received = box.receive(kind, i)
            with record_function(f"{kind}{i}"):
                if kind == "F":
                    x = None if received is None else received.requires_grad_()
                    graphs[i] = x, *forward(i, x)
                    box.send(kind, i, graphs[i][1])
                elif kind == "B":
                    x, y, loss = graphs.pop(i)
                    kept += [(x, y)] if mistake == "keeps every micro-batch" else []
                    if y is not None:
                        is_own = loss is not None and mistake != "drops the stage's loss"
                        loss = (y * received).sum() + (loss if is_own else 0)
                    if mistake == "sends before the yield":
                        box.send(kind, i, None if x is None else x.grad)
                    yield loss
                    box.send(kind, i, None if x is None else x.grad)
                    if mistake != "one list for all":
                        later[i], postponed[:] = list(postponed), []
                else:
                    lab.weight_pass(later.pop(i, postponed))
        box.close()

    return answer


def schedule_with(mistake):
    def answer(layout):
        m = layout.micro_batch if mistake == "the size for the number" else layout.micro_batches
        name = layout.schedule.replace("h2", "h1") if mistake == "h1 for h2" else layout.schedule
        return named_schedule(name, layout.pp, m)

    return answer


def finish_with(mistake):
    def answer(masters, mesh, layout, tied, max_norm):
        total = 0
        for name, master in masters.items():
            copies = 1 if layout.zero and mistake != "takes ZeRO's shards for copies" else layout.dp
            if name.endswith("norm.weight"):
                copies *= layout.tp
                if layout.sequence_parallel or mistake == "always sums the norm layers":
                    dist.all_reduce(master.grad, group=mesh.tp)
            if name == "embedding.weight" and tied and mesh.ends is not None:
                copies *= 1 if mistake == "counts the tied weight twice" else 2
                dist.all_reduce(master.grad, group=mesh.ends)
            total = total + master.grad.square().sum() / copies
        dist.all_reduce(total)
        for master in masters.values():
            master.grad *= (max_norm / (total.sqrt() + 1e-6)).clamp(max=1)
        return total.sqrt()

    return answer


def trainer_with(mistake):
    class Answer:
        def __init__(self, model, layout, recipe):
            self.layout, self.mesh, config = layout, lab.mesh_3d(layout), model.config
            self.model = model if mistake == "keeps the model" else None
            s = layout.seq_len // (layout.tp if layout.sequence_parallel else 1)
            self.like = model.head.weight.new_empty(layout.largest_pass, s, config.width)
            self.stage = stage = Stage(model, self.mesh.place["pp"], layout.pp)
            answers.tensor_parallel_stage(stage, layout.sequence_parallel, self.mesh.tp)
            is_split = is_zero_bubble(layout) and mistake != "never splits"
            self.postponed = answers.split_backward(stage) if is_split else []
            self.strategy = lab.make_strategy(stage, layout.zero, self.mesh.replicas)
            given = {"mesh": self.mesh, "layout": layout, "tied": config.tied}
            finish = partial(answers.finish_gradients_3d, **given, max_norm=recipe.max_norm)
            shards = self.strategy.shards
            self.optimizer = MixedPrecisionOptimizer(shards, finish, recipe, self.like.dtype)

        def step(self, tokens, targets):
            layout, mesh, stage = self.layout, self.mesh, self.stage
            batches = lab.deal_batch(tokens, targets, len(self.like), mesh.place["dp"], layout.dp)
            wide = torch.promote_types(self.like.dtype, torch.float32)
            total, valid = self.like.new_zeros((), dtype=wide), (targets != IGNORE).sum().clamp(1)

            def forward(i, x):
                positions = torch.arange(layout.seq_len, device=tokens.device)
                y = stage(batches[i][0] if x is None else x, positions)
                if not stage.is_last:
                    return y, None
                vocab = stage.config.vocab
                loss = lab.parallel_cross_entropy(y.to(wide), batches[i][1], vocab, mesh.tp) / valid
                total.add_(loss.detach() / (1 if mistake == "counts every tp rank" else layout.tp))
                return None, loss * self.optimizer.scale

            schedule = answers.make_schedule(layout)
            losses = answers.run_schedule(schedule, forward, self.like, self.postponed, mesh.pp)
            waits = is_zero_bubble(layout) or mistake == "never overlaps"
            self.strategy.step(losses, self.optimizer, None if waits else len(batches))
            dist.all_reduce(total)
            return total.item(), self.optimizer.norm

    return Answer


def entry_with(mistake):
    def answer(model, recipe):
        if mistake == "another learning rate":
            recipe = recipe._replace(lr=0.1)
        return answers.Trainer3D(model, lab.CHALLENGE.layout(dp=2, tp=4), recipe)

    return answer
