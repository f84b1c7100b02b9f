"""Checks for the two functions that change a stage in place: tensor parallelism and the split."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from labsupport.checks import Wrong, calling, expect_close, judges, models, random_tensor
from labsupport.checks.groups import Group, GroupResult, SubgroupCase, group_argument, run_in_groups
from labsupport.checks.one_device import rank_part
from labsupport.checks.trials import limit_traffic
from labsupport.framework import Stage
from labsupport.labs.lab11_zero_bubble.answers import weight_pass
from labsupport.labs.lab21_project_3d import answers
from labsupport.model.decoder import CausalAttention, Transformer, fused_attention
from labsupport.specs import Layout, ModelConfig
from labsupport.trace.host_tensors import unwatched

# Two and three ranks divide the heads and the sequence, but not the vocabulary or the MLP.
CONFIG = ModelConfig(vocab=11, width=5, layers=1, heads=6, kv_heads=6, head_dim=2, mlp_width=7)
BATCH, SEQ_LEN = 2, 6

_OUTPUT_HINT = (
    "Enter a region once, before its column-parallel layers, and leave it after its row-parallel "
    "layer. With sequence parallelism, the first block gets only this rank's tokens, and the "
    "output layer needs all of them."
)
_HEAD_HINT = "The output layer is column-parallel, so its input must enter a region."
_EMBEDDING_HINT = (
    "A rank's rows of the embedding need the gradients of all tokens. With sequence parallelism, "
    "it computes only those of its own tokens. Add an operator that combines them in backward."
)
_GRADIENT_HINT = "The output is right, so look at the backward pass of the entry to each region."


@dataclass(frozen=True)
class ShardedStageCase(SubgroupCase):
    """Stage `index` of `stages`, of a model that has `blocks` blocks per stage."""

    sequence_parallel: bool
    index: int = 0
    stages: int = 1
    blocks: int = 1
    tied: bool = False
    experts: int = 0

    def stage(self) -> Stage:
        layers = self.stages * self.blocks
        config = replace(CONFIG, layers=layers, tied=self.tied, experts=self.experts)
        return Stage(models.randomised(Transformer(config), "stage"), self.index, self.stages)

    def tensors(self) -> tuple[Tensor, Tensor]:
        """Return the unsharded input of the stage, and the gradient of its output."""
        tokens = torch.arange(BATCH * SEQ_LEN).view(BATCH, SEQ_LEN) * 4 % CONFIG.vocab
        x = random_tensor((BATCH, SEQ_LEN, CONFIG.width), "x") if self.index else tokens
        width = CONFIG.vocab if self.index == self.stages - 1 else CONFIG.width
        return x, random_tensor((BATCH, SEQ_LEN, width), "grad")

    def part(self, x: Tensor, rank: int, t: int) -> Tensor:
        """Return what `rank` has of a stage's input or output, or of their gradients."""
        if x.shape[-1] == CONFIG.vocab:
            return x[..., CONFIG.vocab * rank // t : CONFIG.vocab * (rank + 1) // t]
        return x.chunk(t, 1)[rank] if self.sequence_parallel and x.ndim == 3 else x

    def __str__(self) -> str:
        return self.describe(
            f"stage {self.index} of {self.stages}" if self.stages > 1 else "one stage",
            "sequence parallelism" if self.sequence_parallel else "",
            "tied" if self.tied else "",
            "MLPs that are not of the class MLP" if self.experts else "",
        )


class StagePass(NamedTuple):
    """What one rank found in one forward and backward pass through a sharded stage."""

    weights: dict[str, Tensor]
    views: list[str]
    """The weights that keep a larger tensor in memory."""
    unused: list[str]
    """The modules that were not called, or that have changed their name or their class."""
    output: Any
    input_gradient: Tensor | None
    gradients: dict[str, Tensor]


def _change_as_later_steps_do(stage: nn.Module) -> None:
    """Replace the weights as ZeRO-3 does, and the computation as the other techniques do."""
    with unwatched():
        copies = {weight: nn.Parameter(weight.detach().clone()) for weight in stage.parameters()}
    for module in stage.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, copies[weight])
        if isinstance(module, nn.Linear):
            module.forward = partial(lambda own, x: F.linear(x, own.weight), module)  # type: ignore[method-assign]
        elif isinstance(module, CausalAttention):
            module.forward = partial(fused_attention, causal=True)  # type: ignore[method-assign]


def _run_stage(answer: Any, case: ShardedStageCase, group: Group) -> StagePass:
    stage = case.stage()
    unused = {
        name: type(module)
        for name, module in stage.named_modules()
        if name not in ("blocks", "embedding")
    }
    answer(stage, case.sequence_parallel, *group_argument(group))
    views = [n for n, w in stage.named_parameters() if w.untyped_storage().nbytes() > w.nbytes]
    _change_as_later_steps_do(stage)

    def mark_used(name: str, *_: Any) -> None:
        unused.pop(name, None)

    for name, module in stage.named_modules():
        if issubclass(type(module), unused.get(name, ())):
            module.register_forward_hook(partial(mark_used, name))
    rank, t = dist.get_rank(group), dist.get_world_size(group)
    x, grad = (case.part(tensor, rank, t).clone() for tensor in case.tensors())
    y = stage(x.requires_grad_(x.is_floating_point()), torch.arange(SEQ_LEN))
    if y.shape == grad.shape:
        y.backward(grad)
    weights, gradients = models.weights(stage), models.gradients(stage)
    return StagePass(weights, views, list(unused), y.detach(), x.grad, gradients)


def _expect_structure(result: GroupResult[ShardedStageCase], want: list[dict[str, Tensor]]) -> None:
    for got, expected in zip(result.member_values, want, strict=True):
        if result.case.tied and "head.weight" in got.weights:
            hint = "`head.weight` must be the same parameter object as `embedding.weight`."
            raise Wrong("the output layer is no longer tied to the embedding", result, hint)
        for name in sorted(got.weights.keys() ^ expected.keys()):
            what = f"the weight {name} is {'missing' if name in expected else 'new'}"
            raise Wrong(what, result, "Every weight must keep its name.")
        for name in got.views:
            raise Wrong(f"{name} keeps the full matrix in memory", result, "Clone the slice.")
        for name in got.unused:
            hint = "Keep each module, with its name and class, and add hooks to it."
            raise Wrong(f"the module {name} was replaced, or is not called", result, hint)
    hint = "Shard attention, each MLP of the class `MLP`, and the rows of the vocabulary. No more."
    held = [got.weights for got in result.member_values]
    models.expect_named("shard", held, want, result, hint=hint)


def _judge_stage(result: GroupResult[ShardedStageCase]) -> None:
    case, got, t = result.case, result.member_values, len(result.members)
    stage, (x, grad) = case.stage(), case.tensors()
    y = stage(x.requires_grad_(x.is_floating_point()), torch.arange(SEQ_LEN))
    y.backward(grad)

    def shards(named: dict[str, Tensor]) -> list[dict[str, Tensor]]:
        return [rank_part(named, stage.config, Layout(tp=t), rank) for rank in range(t)]

    _expect_structure(result, shards(models.weights(stage)))
    want = [case.part(y.detach(), rank, t) for rank in range(t)]
    hint = case.hint_or(_OUTPUT_HINT)
    expect_close("the output", [each.output for each in got], want, result, hint=hint)
    full = models.gradients(stage)
    gradients = shards(full)
    for name in reversed(full):  # in the order of the backward pass
        values, want = [each.gradients[name] for each in got], [each[name] for each in gradients]
        hints = {"norm.weight": _HEAD_HINT, "embedding.weight": _EMBEDDING_HINT}
        hint = case.hint_or(hints.get(name, _GRADIENT_HINT))
        if case.sequence_parallel and want[0].shape == full[name].shape:
            values, want = [sum(values)], want[:1]  # Each rank has the term of its own tokens.
        expect_close(f"the gradient of {name}", values, want, result, hint=hint)
    if x.grad is not None:
        values, want = [each.input_gradient for each in got], []
        want += [case.part(x.grad, rank, t) for rank in range(t)]
        expect_close("the input's gradient", values, want, result, hint=_GRADIENT_HINT)
    all_reduces = case.blocks * (2 if case.experts else 4) + 2 * stage.is_first + 2 * stage.is_last
    allowed = all_reduces * 2 * (t - 1) * 8 * BATCH * SEQ_LEN * CONFIG.width // t
    hint = "The layers that read the same input must share one entry to their region."
    limit_traffic(result, dict.fromkeys(result.members, allowed), "this stage", hint)


@judges(answers.tensor_parallel_stage)
def _tensor_parallel_stage(answer: Callable[..., Any]) -> str:
    cases = [
        ShardedStageCase(False),
        ShardedStageCase(True),
        ShardedStageCase(False, index=1, stages=3, blocks=2),
        ShardedStageCase(True, index=1, stages=2, tied=True),
        ShardedStageCase(True, index=0, stages=2, tied=True, experts=2),
        ShardedStageCase(False, tied=True, group=(0, 2)),
        ShardedStageCase(True, group=(1, 2)),
    ]
    for result in run_in_groups(partial(_run_stage, answer), {3: cases}):
        with unwatched():
            _judge_stage(result)
    return (
        "equals the unsharded stage in both passes, with and without sequence parallelism, and "
        "keeps the modules that later steps need"
    )


def _small_stage() -> nn.Module:
    """Return nested linear layers, of which two have hooks and one is tied to the embedding."""
    inner = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh(), nn.Linear(4, 4, bias=False))
    embedding, head = nn.Embedding(4, 4), nn.Linear(4, 4, bias=False)
    head.weight = embedding.weight
    head.register_forward_pre_hook(lambda _module, args: (args[0].sin(),))
    inner[2].register_forward_hook(lambda _module, _args, y: 2 * y)
    return models.randomised(nn.Sequential(embedding, inner, nn.RMSNorm(4), head))


@judges(answers.split_backward)
def _split_backward(answer: Callable[..., Any]) -> str:
    case = "an embedding, three linear layers and a norm"
    plain, stage, other = _small_stage(), _small_stage(), _small_stage()
    weights = dict(stage.named_parameters())
    with calling(case):
        postponed, other_list = answer(stage), answer(other)
    if not isinstance(postponed, list) or postponed or postponed is other_list:
        raise Wrong("it must return a new, empty list for each stage", case)
    if [(n, id(w)) for n, w in stage.named_parameters()] != [
        (n, id(w)) for n, w in weights.items()
    ]:
        raise Wrong("it changes the stage's parameters", case, "Keep the same objects and names.")
    for step in range(2):
        tokens, grad = torch.tensor([[step, 2, 3]]), random_tensor((1, 3, 4), step)
        (want := plain(tokens)).backward(grad)
        with calling(case):
            (y := stage(tokens)).backward(grad)
        hint = (
            "Each layer must use its own weight, and its hooks must still run. A function that is "
            "defined in a loop sees the last value of the loop's variable."
        )
        expect_close("the output", [y], want, case, hint=hint)
        if len(postponed) != 3:
            what = f"after a backward pass, the list has length {len(postponed)}, and not 3"
            hint = "Change every `nn.Linear` in `stage.modules()`, and give all the same list."
            raise Wrong(what, case, hint)
        with calling(case):
            weight_pass(postponed)
        hint = "Pass the parameter itself to `SplitLinear`, so that W finds its `.grad`."
        got = [models.gradients(stage)]
        models.expect_named("gradient", got, models.gradients(plain), case, hint=hint)
    return "postpones every linear layer's weight gradient, and keeps the weights and the hooks"
