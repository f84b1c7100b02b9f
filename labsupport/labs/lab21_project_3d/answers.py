"""Reference answers for lab 21: data, tensor and pipeline parallelism in one trainer.

Tensor parallelism and the split backward pass change a pipeline stage in place, and lab 20's
strategy then wraps the result. The executor is a generator that yields one loss per backward pass,
so every strategy can run it without knowing that there is a pipeline.

Papers: Narayanan et al., "Efficient Large-Scale Language Model Training on GPU Clusters Using
Megatron-LM" (2021), and Qi et al., "Zero Bubble Pipeline Parallelism" (2024).
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.profiler import record_function

from labsupport.framework import (
    Mailbox,
    Mesh,
    MixedPrecisionOptimizer,
    Recipe,
    Stage,
    all_reduce_together,
    is_zero_bubble,
)
from labsupport.labs.lab04_data_parallel.answers import deal_batch
from labsupport.labs.lab08_tensor_parallel.answers import (
    CopyToGroup,
    ParallelEmbedding,
    SumOverGroup,
    my_part,
    parallel_cross_entropy,
)
from labsupport.labs.lab09_sequence_parallel.answers import GatherTokens, ScatterTokens, cut_weights
from labsupport.labs.lab10_pipelines.answers import gpipe_schedule, one_f_one_b_schedule
from labsupport.labs.lab11_zero_bubble.answers import (
    Postponed,
    SplitLinear,
    weight_pass,
    zb_h1_schedule,
    zb_h2_schedule,
)
from labsupport.labs.lab20_project_data_parallel.answers import make_strategy
from labsupport.labs.lab21_project_3d.challenge import CHALLENGE
from labsupport.labs.lab21_project_3d.mesh import mesh_3d
from labsupport.model import IGNORE, MLP, Transformer, summed_loss
from labsupport.schedules import Schedule
from labsupport.specs import Layout


def tensor_parallel_stage(
    stage: Stage, sequence_parallel: bool, group: ProcessGroup | None = None
) -> None:
    """Shard the attention, the dense MLPs and the vocabulary of `stage` over `group`, in place.

    Hooks add the communication, so the modules keep their structure and their names. The split
    backward pass and ring attention can then still replace the parts inside them.
    """
    enter: Any = GatherTokens if sequence_parallel else CopyToGroup
    leave: Any = ScatterTokens if sequence_parallel else SumOverGroup

    def before_region(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return enter.apply(args[0], group), *args[1:]

    def keep_my_tokens(_: nn.Module, _args: Any, x: Tensor) -> Tensor:
        # Each rank computes the gradient of its own tokens only, and f adds up those gradients.
        return CopyToGroup.apply(x, group)[:, my_part(x.shape[1], group)].clone()

    # 1. A region starts with column-parallel layers and ends with a row-parallel one.
    regions = nn.ModuleList()
    for block in stage.blocks.values():
        regions += [block.attention, block.mlp] if isinstance(block.mlp, MLP) else [block.attention]
    cut_weights(regions, group)
    for region in regions:
        region.register_forward_pre_hook(before_region)
        region.register_forward_hook(lambda _module, _args, y: leave.apply(y, group))

    # 2. The embedding and the output layer are sharded along the vocabulary.
    if stage.embedding is not None:
        stage.embedding = ParallelEmbedding(stage.embedding, group)
        if sequence_parallel:
            stage.embedding.register_forward_hook(keep_my_tokens)
    if stage.head is not None:
        rows = stage.head.weight[my_part(stage.config.vocab, group)].detach()
        tied = stage.config.tied
        embedding: Any = stage.embedding
        stage.head.weight = embedding.weight if tied else nn.Parameter(rows.clone())
        stage.head.register_forward_pre_hook(before_region)


def split_backward(stage: nn.Module) -> Postponed:
    """Make every linear layer of `stage` postpone its weight gradient, and return their list."""
    postponed: Postponed = []

    def forward(linear: nn.Linear, x: Tensor) -> Tensor:
        return SplitLinear.apply(x, linear.weight, postponed)

    for module in stage.modules():
        if isinstance(module, nn.Linear):
            module.forward = partial(forward, module)  # type: ignore[method-assign]
    return postponed


def run_schedule(
    schedule: Schedule,
    forward: Callable[[int, Tensor | None], tuple[Tensor | None, Tensor | None]],
    like: Tensor,
    postponed: Postponed,
    group: ProcessGroup | None = None,
) -> Iterator[Tensor]:
    """Run this rank's actions, and yield a loss for each B. The caller calls `backward()` on it.

    `forward(i, x)` returns this stage's output and its own loss for micro-batch i. The first stage
    gets None for `x`, the last returns None for the output, and any stage may have no loss.
    """
    mailbox = Mailbox(schedule, like, group)
    waiting_for_b: dict[int, Any] = {}
    waiting_for_w: dict[int, Postponed] = {}

    def run(kind: str, i: int, received: Tensor | None) -> Iterator[Tensor]:
        if kind == "F":
            x = None if received is None else received.requires_grad_()
            y, loss = forward(i, x)
            waiting_for_b[i] = x, y, loss
            mailbox.send(kind, i, y)
        elif kind == "B":
            x, y, loss = waiting_for_b.pop(i)
            if received is not None:
                # The gradient of this sum with respect to `y` is `received`, so its backward pass
                # is the same as `y.backward(received)`.
                surrogate = (y * received).sum()
                loss = surrogate if loss is None else loss + surrogate
            yield loss
            mailbox.send(kind, i, None if x is None else x.grad)
            waiting_for_w[i] = postponed.copy()
            postponed.clear()
        else:
            weight_pass(waiting_for_w.pop(i))

    # Each action has its own function call, so that its tensors are freed when it ends.
    for kind, i, _ in schedule[dist.get_rank(group)]:
        received = mailbox.receive(kind, i)
        with record_function(f"{kind}{i}"):
            yield from run(kind, i, received)
    mailbox.close()


def make_schedule(layout: Layout) -> Schedule:
    """Return the schedule that `layout` names, for its stages and micro-batches."""
    generators = {
        "gpipe": gpipe_schedule,
        "1f1b": one_f_one_b_schedule,
        "zb-h1": zb_h1_schedule,
        "zb-h2": zb_h2_schedule,
    }
    return generators[layout.schedule](layout.pp, layout.micro_batches)


def finish_gradients_3d(
    masters: dict[str, Tensor], mesh: Mesh, layout: Layout, tied: bool, max_norm: float
) -> Tensor:
    """Add the terms that the strategy has not summed, clip, and return the norm before clipping."""
    gradients: dict[str, Any] = {name: master.grad for name, master in masters.items()}

    # 1. The strategy has summed over the replicas. Two kinds of weight have other copies too.
    if layout.sequence_parallel:
        norms = [g for name, g in gradients.items() if name.endswith("norm.weight")]
        all_reduce_together(norms, mesh.tp)
    if tied and mesh.ends is not None:
        dist.all_reduce(gradients["embedding.weight"], group=mesh.ends)

    # 2. Count every value once: of several copies, only the one at coordinate 0.
    def is_counted(name: str) -> bool:
        axes = [] if layout.zero else ["dp"]
        axes += ["tp"] if name.endswith("norm.weight") else []
        axes += ["pp"] if name == "embedding.weight" else []
        return not any(mesh.place[axis] for axis in axes)

    squares = next(iter(gradients.values())).new_zeros(())
    for name in filter(is_counted, gradients):
        squares += gradients[name].square().sum()
    dist.all_reduce(squares)
    norm = squares.sqrt()

    # 3. Clip: every rank scales by the same factor.
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for gradient in gradients.values():
        gradient.mul_(factor)
    return norm


class Trainer3D:
    """Trains `model` with data, tensor, sequence and pipeline parallelism."""

    def __init__(self, model: Transformer, layout: Layout, recipe: Recipe) -> None:
        self.layout, self.mesh, self.schedule = layout, mesh_3d(layout), make_schedule(layout)
        config, weight = model.config, model.embedding.weight
        tokens = layout.seq_len // (layout.tp if layout.sequence_parallel else 1)
        self.like = weight.new_empty(layout.largest_pass, tokens, config.width)
        # The strategy comes last, because it must see the weights that this rank keeps.
        self.stage = Stage(model, self.mesh.place["pp"], layout.pp)
        if layout.tp > 1:
            tensor_parallel_stage(self.stage, layout.sequence_parallel, self.mesh.tp)
        self.postponed = split_backward(self.stage) if is_zero_bubble(layout) else []
        self.strategy = make_strategy(self.stage, layout.zero, self.mesh.replicas)

        def finish(masters: dict[str, Tensor]) -> Tensor:
            return finish_gradients_3d(masters, self.mesh, layout, config.tied, recipe.max_norm)

        self.optimizer = MixedPrecisionOptimizer(self.strategy.shards, finish, recipe, weight.dtype)

    def step(self, tokens: Tensor, targets: Tensor) -> tuple[float, float]:
        """Train on one global batch. Return its mean loss, and the norm before clipping."""
        layout, mesh, stage = self.layout, self.mesh, self.stage
        micro_batches = deal_batch(
            tokens, targets, layout.largest_pass, mesh.place["dp"], layout.dp
        )
        valid = (targets != IGNORE).sum().clamp(min=1)
        positions = torch.arange(layout.seq_len, device=tokens.device)
        wide = torch.promote_types(self.like.dtype, torch.float32)
        total = self.like.new_zeros((), dtype=wide)

        def forward(i: int, x: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
            inputs, labels = micro_batches[i]
            y = stage(inputs if x is None else x, positions)
            if not stage.is_last:
                return y, None
            if layout.tp == 1:
                loss = summed_loss(y, labels) / valid
            else:
                loss = (
                    parallel_cross_entropy(y.to(wide), labels, stage.config.vocab, mesh.tp) / valid
                )
            total.add_(loss.detach() / layout.tp)  # every rank of the tp group has the same loss
            return None, loss * self.optimizer.scale

        losses = run_schedule(self.schedule, forward, self.like, self.postponed, mesh.pp)
        # Under zero bubble, W adds to the gradients after the last backward pass.
        count = None if is_zero_bubble(layout) else len(micro_batches)
        self.strategy.step(losses, self.optimizer, count)
        dist.all_reduce(total)
        return total.item(), self.optimizer.norm


def entry_3d(model: Transformer, recipe: Recipe) -> Trainer3D:
    """Return a trainer whose layout meets the gold targets of the challenge."""
    layout = CHALLENGE.layout(pp=4, tp=2, sequence_parallel=True, schedule="zb-h1")
    return Trainer3D(model, layout, recipe)
