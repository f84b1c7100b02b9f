"""Compare estimates with the traces of real runs of the trainer."""

from dataclasses import replace

import pytest
import torch
from oracle import batch
from torch.profiler import record_function

from labsupport.cost import estimate
from labsupport.launch import current_device
from labsupport.specs import TINY, Layout
from labsupport.train import Trainer

# 4 does not divide the vocabulary, so tensor parallelism and ZeRO have uneven shards.
PLAIN = replace(TINY, vocab=250, width=64, heads=4, kv_heads=4, mlp_width=176)
TIED, DEEP = replace(PLAIN, tied=True), replace(PLAIN, tied=True, layers=8)
GROUPED = replace(PLAIN, heads=8, kv_heads=2, head_dim=8)
EVEN_MOE = replace(PLAIN, experts=2, top_k=2)  # every expert gets every token, so the load is even
SP = {"sequence_parallel": True}


def case(config, m=1, *, full=False, dtype=torch.bfloat16, fp32_gradients=False, **options):
    layout = Layout(global_batch=m * options.get("dp", 1), micro_batch=1, seq_len=32, **options)
    return pytest.param(
        config,
        layout,
        {"dtype": dtype, "fp32_gradients": fp32_gradients},
        id="-".join(f"{name}={value}" for name, value in options.items()),
        marks=[pytest.mark.full] if full else [],
    )


CASES = [
    case(GROUPED, dp=2, dtype=torch.float32),
    case(TIED, 2, dp=3, zero=2, recompute="selective", fp32_gradients=True),
    case(TIED, dp=2, zero=3, recompute="full"),
    case(GROUPED, tp=2),
    case(GROUPED, cp=2),
    case(EVEN_MOE, dp=2, ep=2, zero=1),
    case(TIED, 3, pp=2),
    case(TIED, 2, pp=2, tp=2, schedule="zb-h1", **SP),
    case(PLAIN, 2, dp=4, zero=3, dp_replicate=2, reshard_after_forward=False, full=True),
    case(PLAIN, dp=2, tp=2, recompute="full", full=True),
    case(TIED, tp=4, recompute="full", full=True, **SP),
    case(PLAIN, cp=4, cp_attention="all-gather", zero=1, full=True),
    case(PLAIN, cp=4, cp_attention="all-to-all", full=True),
    case(PLAIN, cp=2, tp=2, recompute="full", full=True, **SP),
    case(EVEN_MOE, dp=2, ep=2, tp=2, zero=3, recompute="full", full=True, **SP),
    case(PLAIN, 2, dp=2, offload="optimizer", full=True),
    case(PLAIN, 4, pp=2, stage_layers=(3, 1), schedule="gpipe", full=True),
    case(DEEP, 8, pp=4, schedule="interleaved", full=True),
    case(PLAIN, 8, pp=4, schedule="zb-h2", full=True),
    case(DEEP, 8, pp=4, schedule="zb-v", full=True),
    case(TIED, 8, pp=4, schedule="dualpipe", full=True),
    case(TIED, 2, dp=2, pp=2, tp=2, zero=1, full=True, **SP),
]


def tensor_bytes_sent(trace, rank):
    """Without the loss, the norm and the experts' counts, which the estimate leaves out."""
    calls = [call for call in trace.comms(rank) if call.bytes > 8 and "int" not in call.dtype]
    return sum(sum(call.sends().values()) for call in calls)


@pytest.mark.sampled
@pytest.mark.parametrize(("config", "layout", "numerics"), CASES)
def test_state_and_traffic_are_exact_and_activations_close(launch, config, layout, numerics):
    def step():
        trainer = Trainer(config, layout, current_device(), **numerics)
        data = batch(config, layout.global_batch, layout.seq_len, step=0)
        trainer.update()  # the optimizer's state appears at its first step
        with record_function("step"):
            with record_function("gradients"):
                trainer.compute_gradients(*data)
            trainer.update()
        return current_device().type

    run = launch(step, layout.world_size, record="full")
    trace, fused = run.trace.within("step"), run.values[0] == "cuda"
    for stage in range(layout.pp):
        rank = stage * layout.ep * layout.cp * layout.tp
        found = estimate(config, layout, **numerics, fused_norms=fused, pipeline_rank=stage)
        held = trace.within("gradients").memory(rank).end
        for kind in ("parameters", "gradients", "optimizer"):
            assert found.memory[kind] == held[kind], kind
        assert sum(found.traffic.values()) == tensor_bytes_sent(trace, rank)
        measured = trace.memory(rank)
        activations = measured.peak_by_kind["activations"]
        assert found.memory["activations"] == pytest.approx(activations, rel=0.05)
        assert 0.95 < found.memory_bytes / measured.peak < 1.35


def test_offloaded_activations_leave_two_blocks_whatever_the_depth():
    layout = Layout(global_batch=4, offload="activations")
    offloaded = {estimate(replace(TINY, layers=n), layout).memory["activations"] for n in (4, 40)}
    kept = [estimate(replace(TINY, layers=n), Layout(global_batch=4)) for n in (1, 2)]
    (held,) = offloaded
    assert kept[0].memory["activations"] < held <= kept[1].memory["activations"]
