import resource
from dataclasses import replace

import pytest
import torch
from oracle import AWKWARD, assert_layouts_match, batch

from labsupport.launch import RunFailed, current_device
from labsupport.model import Transformer
from labsupport.specs import TINY, Layout
from labsupport.train import Trainer

UNTIED = replace(AWKWARD, tied=False)
DEEP = replace(TINY, vocab=64, width=32, layers=8, head_dim=4, mlp_width=64)  # 4 divides all
PSI = sum(p.numel() for p in Transformer(DEEP).parameters())
BLOCK = sum(p.numel() for p in Transformer(DEEP).blocks[0].parameters())


def small(dp, **options):
    return Layout(dp=dp, global_batch=12, seq_len=6, **options)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_each_stage_equals_one_device(launch, ranks):
    cases = [(AWKWARD, small(ranks, zero=zero, micro_batch=1)) for zero in (1, 2, 3)]
    cases += [(UNTIED, small(ranks, zero=zero)) for zero in (1, 2, 3)]
    cases += [(AWKWARD, small(ranks, zero=3, reshard_after_forward=False))]
    assert_layouts_match(launch, cases)


def test_hybrid_sharding_equals_one_device(launch):
    layouts = [small(4, zero=zero, dp_replicate=2, micro_batch=1) for zero in (1, 2, 3)]
    assert_layouts_match(launch, [(AWKWARD, layout) for layout in layouts])


@pytest.mark.parametrize("zero", [0, 3])
def test_recomputation_and_offload_equal_one_device(launch, zero):
    options = [{"recompute": "selective"}, {"recompute": "full", "offload": "activations"}]
    options += [{"offload": kind} for kind in ("optimizer", "disk", "activations")]
    assert_layouts_match(launch, [(AWKWARD, small(3, zero=zero, **each)) for each in options])


def second_step(launch, layout, config=DEEP, **options):
    """The trace of a step in bfloat16, once the optimizer's state exists."""

    def steps():
        trainer = Trainer(config, layout, current_device(), dtype=torch.bfloat16, **options)
        data = batch(config, layout.global_batch, layout.seq_len, step=0)
        trainer.step(*data)
        with torch.profiler.record_function("second"):
            with torch.profiler.record_function("gradients"):
                trainer.compute_gradients(*data)
            trainer.update()

    return launch(steps, layout.world_size, record="full").trace.within("second")


def model_state(trace):
    held = trace.within("gradients").memory(0).end
    return [held[kind] / PSI for kind in ("parameters", "gradients", "optimizer")]


def elements_sent(trace, size=2):
    """In units of Ψ, without the ring's (N - 1)/N, and without the loss and the norm."""
    return (trace.bytes_sent(0) / (3 / 4) - 2 * 2 * 4) / size / PSI


@pytest.mark.sampled
@pytest.mark.parametrize("m", [1, 3])
@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_bytes_held_and_sent_are_the_paper_s(launch, zero, m):
    layout = Layout(dp=4, zero=zero, global_batch=4 * m, micro_batch=1, seq_len=4)
    trace = second_step(launch, layout)
    held = [(2, 2, 12), (2, 2, 12 / 4), (2, 2 / 4, 12 / 4), (2 / 4, 2 / 4, 12 / 4)][zero]
    assert model_state(trace) == list(held)
    assert elements_sent(trace) == [2, 2, m + 1, 3 * m][zero]
    peak = trace.memory(0).peak_by_kind
    if zero >= 2:  # the unsharded gradient never exists all at once
        assert peak["gradients"] <= 2 * (PSI / 4 + 2 * BLOCK)
    if zero == 3:
        assert peak["parameters"] <= 2 * (PSI / 4 + BLOCK)


def test_not_resharding_saves_one_gather_and_tying_adds_none(launch):
    layout = Layout(dp=4, zero=3, global_batch=4, seq_len=4)
    assert elements_sent(second_step(launch, replace(layout, reshard_after_forward=False))) == 2
    tied = elements_sent(second_step(launch, layout, replace(DEEP, tied=True)))
    assert tied == pytest.approx(3 * (1 - DEEP.vocab * DEEP.width / PSI), abs=1e-12)


def test_fp32_gradients_double_their_memory_and_traffic(launch):
    trace = second_step(launch, Layout(dp=4, zero=2, global_batch=4), fp32_gradients=True)
    assert model_state(trace) == [2, 4 / 4, 12 / 4]
    assert elements_sent(trace, size=1) == 4 + 2


def test_stage_3_never_builds_the_whole_model(launch):
    def build():
        Trainer(DEEP, Layout(dp=4, zero=3), current_device())

    assert launch(build, 4, record="full").trace.memory(0).peak < 4 * (PSI / 4 + BLOCK)


def test_offload_moves_the_optimizer_s_state(launch):
    layout = Layout(global_batch=1, seq_len=4)
    host, disk = (second_step(launch, replace(layout, offload=to)) for to in ("optimizer", "disk"))
    assert model_state(host) == model_state(disk) == [2, 2, 0]
    assert host.memory(0).host_peak >= 12 * PSI > 2 * disk.memory(0).host_peak


def test_recomputation_and_offload_shrink_the_activations(launch):
    def measure(**options):
        trace = second_step(launch, Layout(global_batch=2, seq_len=32, **options))
        return trace.memory(0).peak_by_kind["activations"], trace.flops(0)

    plain, selective, full = (measure(recompute=kind) for kind in ("none", "selective", "full"))
    offloaded = measure(offload="activations")
    assert selective[0] < 0.8 * plain[0]
    assert max(full[0], offloaded[0]) < 0.3 * plain[0]
    assert selective[1] == offloaded[1] == plain[1]
    assert 1.25 < full[1] / plain[1] < 4 / 3


def test_a_full_disk_is_a_clear_error(launch, tmp_path):
    def step():
        layout = Layout(global_batch=1, seq_len=4, offload="disk")
        trainer = Trainer(DEEP, layout, current_device(), offload_dir=tmp_path)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        trainer.step(*batch(DEEP, 1, 4, step=0))

    message = rf"OffloadError: .*needs {12 * PSI:,} bytes there.*--offload-dir"
    with pytest.raises(RunFailed, match=message):
        launch(step, 1, record="off")
    assert not list(tmp_path.iterdir())
