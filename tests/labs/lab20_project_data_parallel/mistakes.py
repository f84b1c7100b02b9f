"""Answers to lab 20 with a switch for each likely mistake. With None, each is right."""

from itertools import islice
from operator import attrgetter

import torch
import torch.distributed as dist

from labsupport.framework import MixedPrecisionOptimizer, fsdp_units
from labsupport.labs.lab20_project_data_parallel import (
    CHALLENGE,
    BucketedDDP,
    Zero3Unit,
    answers,
    average_gradients,
    clip_sharded_gradients,
    deal_batch,
    master_chunks,
    prefetch,
    zero1_step,
    zero2_step,
)
from labsupport.model import IGNORE, summed_loss


def replicated_with(mistake):
    class Answer:
        is_sharded = False

        def __init__(self, model, group=None):
            self.model, self.group, self.shards = model, group, dict(model.named_parameters())
            self.ddp = BucketedDDP(model, group, 2**20 if mistake == "one bucket" else 300)

        def step(self, losses, optimizer, count):
            size = dist.get_world_size(self.group)
            if mistake == "counts the losses in a list":
                losses = list(losses)
                count = len(losses)
            if mistake == "stops at the count":
                losses = islice(losses, count)
            for index, loss in enumerate(losses):
                self.ddp.sync = index + 1 == count
                (loss * size if mistake == "scales the loss" else loss).backward()
            if count:
                self.ddp.finish()
            elif mistake != "ignores count=None":
                average_gradients(self.model, self.group)
            if mistake not in ("averages", "scales the loss"):
                for weight in self.shards.values():
                    weight.grad.mul_(size)
            optimizer.step()
            self.model.zero_grad()

        def weights(self):
            return {name: weight.data.clone() for name, weight in self.shards.items()}

    return Answer


def sharded_optimizer_with(mistake):
    class Answer:
        is_sharded = True

        def __init__(self, model, group=None, zero=1):
            self.model, self.group, self.zero = model, group, zero
            self.masters = master_chunks(model, group)
            chunks = master_chunks(model, group) if mistake == "chunks twice" else self.masters
            self.shards = {name: chunks[weight] for name, weight in model.named_parameters()}

        def step(self, losses, optimizer, count):
            is_first = self.zero == 1 or mistake == "always stage 1"
            (zero1_step if is_first else zero2_step)(losses, self.masters, optimizer, self.group)

        def weights(self):
            if mistake == "state_dict":
                return self.model.state_dict()
            named = self.model.named_parameters()
            return {name: x.data if mistake == "no copy" else x.data.clone() for name, x in named}

    return Answer


def fully_sharded_with(mistake):
    class Answer:
        is_sharded = True

        def __init__(self, model, group=None):
            self.model, self.plans = model, fsdp_units(model)
            self.units = {plan.names[0]: Zero3Unit(plan.module, group) for plan in self.plans}
            self.shards = {name: unit.shard for name, unit in self.units.items()}
            chosen = [p for p in self.plans if p.is_layer or mistake == "prefetches every unit"]
            if mistake != "no prefetching":
                prefetch([self.units[plan.names[0]] for plan in chosen])

        def step(self, losses, optimizer, count):
            for loss in losses:
                loss.backward()
            optimizer.step()
            (self.model if mistake == "model.zero_grad" else optimizer).zero_grad()

        def weights(self):
            full = {}
            for plan, unit in zip(self.plans, self.units.values(), strict=True):
                unit.before_forward()
                for name in plan.names:
                    view = attrgetter(name)(self.model).detach()
                    full[name] = view if mistake == "returns views" else view.clone()
                if mistake != "does not free":
                    unit.free()
            return full

    return Answer


def make_strategy_with(mistake):
    def answer(model, zero, group=None):
        if zero in (1, 2):
            return answers.ShardedOptimizer(model, group, 1 if mistake == "no stage" else zero)
        kind = answers.FullySharded if zero else answers.Replicated
        return kind(model, None if mistake == "no group" else group)

    return answer


def trainer_with(mistake):
    class Answer:
        def __init__(self, model, layout, recipe):
            def finish(masters):
                is_sharded = layout.zero or mistake == "counts the copies"
                clip = clip_sharded_gradients if is_sharded else torch.nn.utils.clip_grad_norm_
                return clip(list(masters.values()), recipe.max_norm)

            self.model, self.layout, dtype = model, layout, model.norm.weight.dtype
            self.strategy = answers.make_strategy(model, layout.zero)
            if mistake == "the shards' dtype":
                dtype = next(iter(self.strategy.shards.values())).dtype
            self.optimizer = MixedPrecisionOptimizer(self.strategy.shards, finish, recipe, dtype)

        def step(self, tokens, targets):
            layout, terms = self.layout, []
            batches = deal_batch(tokens, targets, layout.largest_pass, dist.get_rank(), layout.dp)
            valid = max(int((targets != IGNORE).sum()), 1)

            def scaled_loss(x, y):
                loss = summed_loss(self.model(x), y) / valid
                terms.append(loss.detach())
                return loss if mistake == "no loss scale" else loss * self.optimizer.scale

            losses = (scaled_loss(x, y) for x, y in batches)
            losses = list(losses) if mistake == "a list of losses" else losses
            self.strategy.step(losses, self.optimizer, len(batches))
            total = sum(terms)
            if mistake != "its own loss":
                dist.all_reduce(total)
            return total.item(), self.optimizer.norm

    return Answer


def entry_with(mistake):
    def answer(model, recipe):
        if mistake == "its own recipe":
            recipe = recipe._replace(lr=2 * recipe.lr)
        return answers.DataParallelTrainer(model, CHALLENGE.layout(dp=4), recipe)

    return answer
