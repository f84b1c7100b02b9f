"""The checks of `Trainer5D` and of the entry for the challenge."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.profiler import record_function

from labsupport.checks import Wrong, judges
from labsupport.checks.composition import (
    CONFIG,
    TrainerCase,
    expect_single_device_result,
    refuse_course_trainers,
)
from labsupport.checks.trials import Result
from labsupport.framework import Recipe, is_zero_bubble
from labsupport.labs.lab22_project_5d import answers
from labsupport.labs.lab22_project_5d.challenge import CHALLENGE
from labsupport.labs.lab22_project_5d.checks.mesh import ranks_along
from labsupport.model import Block, Transformer
from labsupport.specs import Layout

_ONE, _TWO = replace(CONFIG, layers=1), replace(CONFIG, layers=2)
_EIGHT_RANKS: dict[str, Any] = {"pp": 2, "cp": 2, "tp": 2, "sequence_parallel": True}
CASES = [
    TrainerCase.of(_TWO, pp=2),
    TrainerCase.of(_ONE, dp=4, ep=2, experts=2, zero=2, global_batch=8, seq_len=5),
    TrainerCase.of(_ONE, cp=2, tp=2, experts=3, global_batch=2),
    TrainerCase.of(_ONE, dp=2, ep=2, cp=2, experts=4, zero=3, tied=True, global_batch=4),
    TrainerCase.of(dp=2, ep=2, pp=2, experts=2, zero=1, schedule="gpipe"),
    TrainerCase.of(_TWO, **_EIGHT_RANKS, experts=3, schedule="zb-h1", tied=True, global_batch=2),
]
_INPUT, _UPDATES = "a block's input is ", "the optimizer updates "
_HAS_W, _NO_W = "B has computed a weight gradient", "B has computed no weight gradient"


def _note(text: str) -> None:
    """Record an observation in this rank's trace, as the name of an empty span."""
    with record_function(text):
        pass


def _observed(answer: Any, model: Transformer, layout: Layout, recipe: Recipe) -> Any:
    """Create the trainer, and note what shows whether the work really is divided."""

    def before_block(block: Block, args: tuple[Tensor, ...]) -> None:
        _note(f"{_INPUT}{tuple(args[0].shape[:2])}")
        if is_zero_bubble(layout):
            args[0].register_hook(lambda _: after_block_backward(block))

    def after_block_backward(block: Block) -> None:
        gradient = block.attention.out.weight.grad
        _note(_HAS_W if gradient is not None and gradient.any() else _NO_W)

    for block in model.blocks:
        block.register_forward_pre_hook(before_block)
    trainer = answer(model, layout, recipe)
    _note(f"{_UPDATES}{sum(shard.numel() for shard in trainer.strategy.shards.values())}")
    return trainer


def _expect_divided_work(result: Result[TrainerCase]) -> None:
    layout, notes = result.case.layout, [span.name for span in result.trace.spans(0)]
    tokens = layout.seq_len // layout.cp // (layout.tp if layout.sequence_parallel else 1)
    want = layout.largest_pass, tokens
    for note in notes:
        if note.startswith(_INPUT) and note != f"{_INPUT}{want}":
            evidence = f"In (sequences, tokens), {note}, and should be {want}."
            raise Wrong("the result is right, but the batch is not divided", result, evidence)
    if next((note for note in notes if note in (_HAS_W, _NO_W)), _NO_W) == _HAS_W:
        hint = "Apply `split_backward` under a zero-bubble schedule, as in your `Trainer3D`."
        raise Wrong("the result is right, but B computes the weight gradients", result, hint)
    can_overlap = layout.cp > 1 and not layout.zero and not is_zero_bubble(layout)
    replicas = tuple(ranks_along(layout, 0, "dp", "cp"))
    early = [c for c in result.trace.comms(0) if c.in_backward and c.op == "all_reduce"]
    if can_overlap and not any(comm.group == replicas for comm in early):
        hint = "Give the strategy the number of micro-batches, unless the schedule has W."
        raise Wrong("the result is right, but DDP overlaps no backward pass", result, hint)
    held = sum(weight.numel() for weight in result.values[0][0].before.values())
    (updated,) = (int(note.removeprefix(_UPDATES)) for note in notes if note.startswith(_UPDATES))
    if layout.zero and len(replicas) > 1 and updated > 0.75 * held:
        evidence = f"rank 0 updates {updated:,} of its {held:,} values"
        hint = "Give `make_strategy` the layout's ZeRO stage and `mesh.replicas`."
        raise Wrong("the result is right, but ZeRO shards nothing", result, evidence, hint)


@judges(answers.Trainer5D)
def _trainer_5d(answer: Any) -> str:
    refuse_course_trainers(answer)
    for result in expect_single_device_result(partial(_observed, answer), CASES):
        _expect_divided_work(result)
    return f"equals one device in {len(CASES)} layouts of 2 to 8 ranks, which use every dimension"


@judges(answers.entry_5d)
def _entry_5d(answer: Any) -> str:
    return CHALLENGE.verdict(answer)
