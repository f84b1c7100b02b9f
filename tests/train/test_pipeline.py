from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from oracle import (
    AWKWARD,
    assert_layouts_match,
    assert_matches_one_device,
    assert_same,
    batch,
    train_steps,
)
from schedule_maker import random_schedule
from torch.distributed import pipelining

from labsupport.launch import current_device
from labsupport.model import IGNORE, Transformer, summed_loss
from labsupport.parallel import assemble
from labsupport.parallel.placement import init_placements, placement
from labsupport.parallel.stages import cut_stage
from labsupport.schedules import ScheduleError
from labsupport.schedules.catalogue import GENERATORS, named_schedule
from labsupport.specs import Layout
from labsupport.train import Trainer

NARROW = replace(AWKWARD, heads=2, kv_heads=2)


@pytest.mark.sampled
@pytest.mark.parametrize("p", [2, 3, 4])
def test_every_schedule_equals_one_device(launch, p):
    config = replace(NARROW, layers=2 * p + 1)  # tied, and no number of stages divides it
    names = [name for name in GENERATORS if name != "dualpipe" or p != 3]
    layouts = [Layout(pp=p, schedule=name, global_batch=2 * p, seq_len=4) for name in names]
    assert_layouts_match(launch, [(config, layout) for layout in layouts])


def test_fewer_micro_batches_than_stages_with_replicas(launch):
    config = replace(NARROW, layers=6, tied=False)
    names = ["1f1b", "zb-h2", "zb-v"]
    layouts = [Layout(dp=2, pp=3, schedule=name, global_batch=4, seq_len=4) for name in names]
    assert_layouts_match(launch, [(config, layout) for layout in layouts])


@pytest.mark.parametrize(("p", "m"), [(3, 4), (2, 5)])
def test_a_schedule_for_another_layout_is_refused(p, m):
    layout, schedule = Layout(pp=2, global_batch=4), named_schedule("1f1b", p, m)
    with pytest.raises(ScheduleError, match=f"for {p} ranks and {m} micro-batches.* has 2 and 4"):
        Trainer(NARROW, layout, torch.device("cpu"), schedule=schedule)


def test_with_the_other_axes(launch):
    options = [
        {"dp": 2, "schedule": "dualpipe", "zero": 1},
        {"dp": 2, "schedule": "zb-h1", "zero": 2, "recompute": "full"},
        {"dp": 2, "schedule": "zb-v", "zero": 3, "offload": "activations"},
        {"dp": 2, "schedule": "interleaved", "zero": 3, "reshard_after_forward": False},
        {"dp": 2, "schedule": "zb-h2", "recompute": "selective"},
        {"tp": 2, "schedule": "zb-v", "sequence_parallel": True, "recompute": "full"},
        {"tp": 2, "schedule": "dualpipe"},
    ]
    layouts = [Layout(pp=2, global_batch=8, seq_len=4, **each) for each in options]
    assert_layouts_match(launch, [(replace(NARROW, layers=4), layout) for layout in layouts])


@pytest.mark.parametrize(
    ("p", "seeds"),
    [(2, range(4)), (3, range(6)), pytest.param(4, range(30), marks=pytest.mark.full)],
)
def test_random_valid_schedules_train_the_model_and_keep_nccl_s_rules(launch, p, seeds):
    config, layout = replace(NARROW, layers=6), Layout(pp=p, global_batch=4, seq_len=4)
    schedules = [random_schedule(seed, p, m=4) for seed in seeds]
    run = launch(lambda: [train_steps(config, layout, schedule=each) for each in schedules], p)
    for results in zip(*run.values, strict=True):
        assert_matches_one_device(results, config, layout)


@pytest.mark.parametrize(
    ("name", "theirs", "v"),
    [
        ("gpipe", pipelining.ScheduleGPipe, 1),
        ("1f1b", pipelining.Schedule1F1B, 1),
        ("interleaved", pipelining.ScheduleInterleaved1F1B, 2),
    ],
)
def test_gradients_agree_with_pytorch_s_pipelining(launch, name, theirs, v):
    p, config = 2, replace(NARROW, layers=2 * v, tied=False)

    def both():
        device, rank = current_device(), dist.get_rank()
        tokens, targets = (x.to(device) for x in batch(config, 4, 4, step=0))
        layout = Layout(pp=p, schedule=name, global_batch=4, seq_len=4)
        trainer = Trainer(config, layout, device, dtype=torch.float64)
        trainer.compute_gradients(tokens, targets)
        models, stages = [], []
        for stage in range(rank, p * v, p):
            models.append(model := Transformer(config).to(device, torch.float64))
            init_placements(model)
            cut_stage(model, range(stage, stage + 1))
            stages.append(pipelining.PipelineStage(model, stage, p * v, device))
        schedule = theirs(stages if v > 1 else stages[0], 4, summed_loss, scale_grads=False)
        schedule.step(tokens) if rank == 0 else schedule.step(target=targets)
        valid = (targets != IGNORE).sum()
        want = {placement(w).name: w.grad / valid for m in models for w in m.parameters()}
        return assemble([trainer.gradients()]), want

    for got, want in launch(both, p).values:
        assert_same(got, want)


def test_activations_grow_with_m_under_gpipe_and_stop_at_p_under_1f1b(launch):
    p, config = 3, replace(NARROW, layers=3)
    cases = [(name, m) for name in ("gpipe", "1f1b") for m in (1, 2, 3, 6)] + [("zb-h1", 6)]

    def steps():
        for name, m in cases:
            layout = Layout(pp=p, schedule=name, global_batch=m, seq_len=64)
            trainer = Trainer(config, layout, current_device())
            with torch.profiler.record_function(f"{name} {m}"):
                trainer.step(*batch(config, m, 64, step=0))

    trace = launch(steps, p, record="full").trace
    steps = [trace.within(f"{name} {m}") for name, m in cases]
    peaks = [step.memory(0).peak_by_kind["activations"] for step in steps]
    assert [round(peak / peaks[0]) for peak in peaks] == [1, 2, 3, 6, 1, 2, 3, 3, 3]
    assert steps[-1].flops(1) == steps[-2].flops(1)  # B and W add up to one backward
    assert steps[-1].within("weight gradient").flops(1) > 0
    boundary = 6 * 64 * config.width * 4
    sent = sum(comm.bytes for comm in steps[-2].comms(1) if comm.op == "send")
    assert sent == 2 * boundary  # bsh per micro-batch, in each direction
