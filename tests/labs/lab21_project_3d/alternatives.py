"""Right answers to lab 21 that are written differently from the references."""

import types

import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import record_function

from labsupport.framework import Mailbox, MixedPrecisionOptimizer, Stage
from labsupport.labs import lab21_project_3d as lab
from labsupport.labs.lab09_sequence_parallel.answers import all_gather_tokens
from labsupport.labs.lab21_project_3d import answers
from labsupport.model import IGNORE, MLP
from labsupport.schedules import named_schedule


class KeepTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.chunk(dist.get_world_size(group), 1)[dist.get_rank(group)].contiguous()

    @staticmethod
    def backward(ctx, grad):
        return all_gather_tokens(grad, ctx.group), None


def hooks_on_the_inner_layers(stage, sequence_parallel, group=None):
    """Enters after each norm layer, leaves after the last linear layer, and assigns to `.data`."""

    def enter(module, args, y):
        return (lab.GatherTokens if sequence_parallel else lab.CopyToGroup).apply(y, group)

    def leave(module, args, y):
        return (lab.ScatterTokens if sequence_parallel else lab.SumOverGroup).apply(y, group)

    def cut(layer, dim):
        part = lab.my_part(layer.weight.shape[dim], group)
        layer.weight.data = layer.weight.data.narrow(
            dim, part.start, part.stop - part.start
        ).clone()

    for block in stage.blocks.values():
        regions = [(block.attention_norm, block.attention.qkv, block.attention.out)]
        if type(block.mlp) is MLP:
            regions.append((block.mlp_norm, block.mlp.gate_up, block.mlp.down))
        for norm, columns, row in regions:
            for layer in columns.values():
                cut(layer, 0)
            cut(row, 1)
            norm.register_forward_hook(enter)
            row.register_forward_hook(leave)
    if stage.is_first or (stage.is_last and stage.config.tied):
        stage.embedding = lab.ParallelEmbedding(stage.embedding, group)
    if stage.is_first and sequence_parallel:
        stage.embedding.register_forward_hook(lambda module, args, y: KeepTokens.apply(y, group))
    if stage.is_last:
        stage.norm.register_forward_hook(enter)
        if stage.config.tied:
            stage.head.weight = stage.embedding.weight
        else:
            cut(stage.head, 0)


def split_with_bound_methods(stage):
    entries = []

    def visit(module):
        if type(module) is nn.Linear:
            module.forward = types.MethodType(
                lambda self, x: lab.SplitLinear.apply(x, self.weight, entries), module
            )

    stage.apply(visit)
    return entries


class Inject(torch.autograd.Function):
    """Returns a zero whose backward pass gives `y` the gradient `grad`."""

    @staticmethod
    def forward(ctx, y, grad):
        ctx.save_for_backward(grad)
        return y.new_zeros(())

    @staticmethod
    def backward(ctx, one):
        return ctx.saved_tensors[0] * one, None


def executor_in_one_loop(schedule, forward, like, postponed, group=None):
    box, state = Mailbox(schedule, like, group), {}
    for action in schedule[dist.get_rank(group)]:
        kind, i = action.kind, action.micro_batch
        with record_function(kind + str(i)):
            if kind == "W":
                lab.weight_pass(state.pop(i))
            elif kind == "F":
                x = box.receive("F", i)
                if x is not None:
                    x.requires_grad = True
                state[i] = (x, *forward(i, x))
                if state[i][1] is not None:
                    box.send("F", i, state[i][1].detach())
            else:
                x, y, loss = state.pop(i)
                terms = [] if y is None else [Inject.apply(y, box.receive("B", i))]
                yield sum(terms if loss is None else [*terms, loss])
                if x is not None:
                    box.send("B", i, x.grad)
                state[i] = [postponed.pop() for _ in range(len(postponed))]
    box.close()


def schedule_from_the_catalogue(layout):
    m = layout.global_batch // layout.dp // layout.largest_pass
    return named_schedule(layout.schedule, layout.pp, m)


def finish_by_dividing_by_the_copies(masters, mesh, layout, tied, max_norm):
    squares = []
    for name, master in masters.items():
        copies = layout.dp if layout.zero == 0 else 1
        if "norm" in name:
            copies *= layout.tp
            if layout.sequence_parallel:
                dist.all_reduce(master.grad, group=mesh.tp)
        elif name == "embedding.weight" and tied and layout.pp > 1:
            copies *= 2
            dist.all_reduce(master.grad, group=mesh.ends)
        squares.append(master.grad.norm() ** 2 / copies)
    total = torch.stack(squares).sum()
    for group in (mesh.tp, mesh.pp, mesh.replicas):
        dist.all_reduce(total, group=group)
    norm = total**0.5
    if norm + 1e-6 > max_norm:
        for master in masters.values():
            master.grad *= max_norm / (norm + 1e-6)
    return norm


class AlwaysTensorParallel:
    """Uses the other alternatives, and the tensor-parallel code even in a group of one."""

    def __init__(self, model, layout, recipe):
        self.layout, self.recipe, self.mesh = layout, recipe, lab.mesh_3d(layout)
        self.dtype = next(model.parameters()).dtype
        self.stage = Stage(model, self.mesh.pp.rank(), layout.pp)
        hooks_on_the_inner_layers(self.stage, layout.sequence_parallel, self.mesh.tp)
        self.split = layout.schedule.startswith("zb")
        self.entries = split_with_bound_methods(self.stage) if self.split else []
        self.strategy = lab.make_strategy(self.stage, layout.zero, self.mesh.replicas)
        self.optimizer = MixedPrecisionOptimizer(
            self.strategy.shards, self.finish, recipe, self.dtype
        )

    def finish(self, masters):
        arguments = self.mesh, self.layout, self.stage.config.tied, self.recipe.max_norm
        return finish_by_dividing_by_the_copies(masters, *arguments)

    def step(self, tokens, targets):
        layout, mesh, config = self.layout, self.mesh, self.stage.config
        b, s = layout.largest_pass, tokens.shape[1]
        inputs, labels = (x[mesh.place["dp"] :: layout.dp].split(b) for x in (tokens, targets))
        valid, seen = max(1, int(targets.ne(IGNORE).sum())), []

        def forward(i, x):
            positions = torch.arange(s, device=tokens.device)
            y = self.stage(inputs[i] if self.stage.is_first else x, positions)
            if not self.stage.is_last:
                return y, None
            logits = y if y.element_size() >= 4 else y.float()
            loss = lab.parallel_cross_entropy(logits, labels[i], config.vocab, mesh.tp)
            seen.append(loss.item())
            return None, loss * (self.optimizer.scale / valid)

        shape = b, s // layout.tp if layout.sequence_parallel else s, config.width
        like = torch.empty(shape, dtype=self.dtype, device=tokens.device)
        schedule = answers.make_schedule(layout)
        losses = executor_in_one_loop(schedule, forward, like, self.entries, mesh.pp)
        self.strategy.step(losses, self.optimizer, None if self.split else len(inputs))
        total = torch.tensor(sum(seen), dtype=torch.float64, device=tokens.device)
        dist.all_reduce(total, group=mesh.pp)
        dist.all_reduce(total, group=mesh.replicas)
        return total.item() / valid, self.optimizer.norm


def entry_without_a_pipeline(model, recipe):
    return AlwaysTensorParallel(model, lab.CHALLENGE.layout(dp=4, tp=2, zero=1), recipe)


ALTERNATIVES = {
    "tensor_parallel_stage": [hooks_on_the_inner_layers],
    "split_backward": [split_with_bound_methods],
    "run_schedule": [executor_in_one_loop],
    "make_schedule": [schedule_from_the_catalogue],
    "finish_gradients_3d": [finish_by_dividing_by_the_copies],
    "Trainer3D": [AlwaysTensorParallel],
    "entry_3d": [entry_without_a_pipeline],
}
