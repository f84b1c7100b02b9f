"""Right answers for lab 20 that are written differently from the reference answers."""

from functools import partial, reduce

import torch
import torch.distributed as dist

from labsupport.framework import MixedPrecisionOptimizer, fsdp_units
from labsupport.labs.lab20_project_data_parallel import (
    CHALLENGE,
    BucketedDDP,
    Zero3Unit,
    clip_sharded_gradients,
    master_chunks,
    prefetch,
    zero1_step,
    zero2_step,
)
from labsupport.labs.lab20_project_data_parallel.answers import (
    DataParallelTrainer,
    FullySharded,
    Replicated,
    ShardedOptimizer,
    make_strategy,
)
from labsupport.model import IGNORE, summed_loss
from labsupport.parallel import all_gather_single


class CountsDown:
    """It has properties, calls `next` itself, and sums late gradients with its own all-reduces."""

    def __init__(self, model, group=None):
        self.ddp = BucketedDDP(model, group, bucket_bytes=model_bytes(model) // 4)

    is_sharded = property(lambda self: False)
    shards = property(lambda self: dict(self.ddp.module.named_parameters()))

    def step(self, losses, optimizer, count):
        losses, remaining, group = iter(losses), count or -1, self.ddp.group
        self.ddp.sync = False
        while (loss := next(losses, None)) is not None:
            remaining -= 1
            self.ddp.sync = remaining == 0
            torch.autograd.backward(loss)
        if count:
            self.ddp.finish()
        for weight in self.ddp.parameters():
            if count:
                weight.grad = weight.grad * dist.get_world_size(group)
            else:
                dist.all_reduce(weight.grad, group=group)
        optimizer.step()
        self.ddp.zero_grad()

    @torch.no_grad()
    def weights(self):
        return {name: weight + 0 for name, weight in self.shards.items()}


def model_bytes(model):
    return sum(weight.numel() * weight.element_size() for weight in model.parameters())


class GathersItsWeights:
    """`weights()` all-gathers the master chunks, and does not read the model's values."""

    def __init__(self, model, group=None, zero=1):
        self.is_sharded, self.group, self.named = True, group, dict(model.named_parameters())
        masters = master_chunks(model, group)
        self.shards = dict(zip(self.named, masters.values(), strict=True))
        self.run = partial({1: zero1_step, 2: zero2_step}[zero], masters=masters, group=group)

    def step(self, losses, optimizer, count):
        self.run((loss for loss in losses), optimizer=optimizer)

    def weights(self):
        full = {}
        for name, weight in self.named.items():
            flat = gathered(self.shards[name], self.group)
            full[name] = flat[: weight.numel()].view_as(weight).to(weight.dtype)
        return full


def gathered(shard, group):
    flat = shard.new_empty(len(shard) * dist.get_world_size(group))
    all_gather_single(flat, shard.detach(), group=group)
    return flat


class RemembersTheShapes:
    """`weights()` splits its own all-gather of each shard, and never unshards a unit."""

    is_sharded = True

    def __init__(self, model, group=None):
        self.group, self.shards, self.shapes, layers = group, {}, {}, []
        for module, names, is_layer in fsdp_units(model):
            shapes = [reduce(getattr, name.split("."), model).shape for name in names]
            self.shapes[names[0]] = dict(zip(names, shapes, strict=True))
            unit = Zero3Unit(module, group=group)
            self.shards[names[0]] = unit.shard
            layers += [unit] * is_layer
        prefetch(layers)

    def step(self, losses, optimizer, count):
        for _ in map(torch.Tensor.backward, losses):
            pass
        optimizer.step()
        for shard in self.shards.values():
            shard.grad = None

    def weights(self):
        full = {}
        for key, shard in self.shards.items():
            flat = gathered(shard, self.group)
            for name, shape in self.shapes[key].items():
                full[name], flat = flat[: shape.numel()].view(shape), flat[shape.numel() :]
        return full


def from_a_table(model, zero, group=None):
    sharded = [partial(ShardedOptimizer, zero=stage) for stage in (1, 2)]
    return [Replicated, *sharded, FullySharded][zero](model, group=group)


class CountsItsOwnTokens:
    """It slices the batch itself, all-reduces its count of tokens, and sums Python floats."""

    def __init__(self, model, layout, recipe):
        def finish(masters):
            clip = clip_sharded_gradients if layout.zero else torch.nn.utils.clip_grad_norm_
            return clip([*masters.values()], recipe.max_norm)

        dtype, self.model, self.layout = next(model.parameters()).dtype, model, layout
        self.strategy = make_strategy(model, layout.zero, dist.group.WORLD)
        self.optimizer = MixedPrecisionOptimizer(self.strategy.shards, finish, recipe, dtype)

    def loss(self, tokens, targets):
        loss = summed_loss(self.model(tokens), targets)
        self.total += loss.item()
        return loss * (self.optimizer.scale / self.valid)

    def step(self, tokens, targets):
        layout = self.layout
        tokens, targets = (rows.chunk(layout.dp)[dist.get_rank()] for rows in (tokens, targets))
        valid = targets.ne(IGNORE).sum()
        dist.all_reduce(valid)
        self.valid, self.total = max(int(valid), 1), 0.0
        losses = map(self.loss, *(rows.split(layout.largest_pass) for rows in (tokens, targets)))
        self.strategy.step(losses, self.optimizer, layout.micro_batches)
        total = torch.tensor(self.total, dtype=torch.float64, device=tokens.device)
        dist.all_reduce(total)
        return total.item() / self.valid, self.optimizer.norm


def fully_sharded_entry(model, recipe):
    return DataParallelTrainer(model, CHALLENGE.layout(dp=dist.get_world_size(), zero=3), recipe)


ALTERNATIVES = {
    "Replicated": [CountsDown],
    "ShardedOptimizer": [GathersItsWeights],
    "FullySharded": [RemembersTheShapes],
    "make_strategy": [from_a_table],
    "DataParallelTrainer": [CountsItsOwnTokens],
    "data_parallel_entry": [fully_sharded_entry],
}
