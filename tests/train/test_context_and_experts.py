from dataclasses import replace

import pytest
from oracle import AWKWARD, assert_layouts_match, batch

from labsupport.launch import current_device
from labsupport.specs import Layout, SpecError
from labsupport.train import Trainer

NARROW = replace(AWKWARD, heads=8, kv_heads=4)
MOE = replace(NARROW, experts=4)


@pytest.mark.sampled
@pytest.mark.parametrize("cp", [2, 3, 4])
def test_context_parallelism_equals_one_device(launch, cp):
    layouts = [
        Layout(cp=cp, cp_attention=form, cp_split=split, global_batch=2, seq_len=4 * cp)
        for form in ("ring", "all-gather", "all-to-all")
        for split in ("zigzag", "contiguous")
    ]
    assert_layouts_match(launch, [(AWKWARD, layout) for layout in layouts])


@pytest.mark.sampled
@pytest.mark.parametrize("ep", [2, 3, 4])
def test_expert_parallelism_equals_one_device(launch, ep):
    layout = Layout(dp=ep, ep=ep, global_batch=2 * ep, seq_len=4)
    cases = [(replace(MOE, experts=2 * ep), layout)]
    cases += [(replace(MOE, experts=ep, top_k=1), replace(layout, micro_batch=1))]
    assert_layouts_match(launch, cases)


def test_context_parallelism_with_the_other_axes(launch):
    options = [
        {"dp": 2, "zero": 3, "recompute": "full"},
        {"dp": 2, "zero": 1, "dp_replicate": 2, "offload": "activations"},
        {"tp": 2, "sequence_parallel": True, "zero": 2, "cp_attention": "all-to-all"},
        {"pp": 2, "schedule": "zb-h1"},
    ]
    layouts = [Layout(cp=2, global_batch=4, seq_len=8, **each) for each in options]
    assert_layouts_match(launch, [(NARROW, layout) for layout in layouts])


def test_experts_with_the_other_axes(launch):
    options = [{"dp": 4, "ep": 2, "zero": zero} for zero in range(4)]  # ep is smaller than dp
    options += [
        {"dp": 4, "ep": 2, "zero": 3, "dp_replicate": 2, "recompute": "selective"},
        {"dp": 2, "ep": 2, "tp": 2, "micro_batch": 1},
        {"dp": 2, "ep": 2, "tp": 2, "sequence_parallel": True, "recompute": "full"},
        {"dp": 2, "ep": 2, "cp": 2, "zero": 3, "offload": "activations"},
        {"dp": 2, "ep": 2, "pp": 2, "schedule": "zb-h2", "zero": 3, "recompute": "full"},
        {"cp": 2, "tp": 2, "sequence_parallel": True},
    ]
    layouts = [Layout(global_batch=4, seq_len=8, **each) for each in options]
    assert_layouts_match(launch, [(MOE, layout) for layout in layouts])


def test_load_statistics_count_each_choice_once(launch):
    def load(config, **options):
        trainer = Trainer(config, Layout(global_batch=4, seq_len=8, **options), current_device())
        trainer.step(*batch(config, 4, 8, step=0))
        return [counts.tolist() for counts in trainer.expert_load()]

    def run():
        capped = replace(MOE, capacity_factor=0.25)
        return load(MOE, dp=2, ep=2), load(MOE, tp=2), load(MOE, pp=2), load(capped, dp=2, ep=2)

    (routed, dropped), *others, capped = launch(run, 2).values[0]
    assert others == [[routed, dropped]] * 2
    assert [sum(layer) for layer in routed] == [4 * 8 * 2] * 2
    assert dropped == [[0] * 4] * 2
    assert sum(capped[1][0]) == 4 * 8 * 2 * 3 / 4


def test_refusals_name_what_would_work():
    for options, config, message in [
        ({"cp": 3}, NARROW, "context parallelism.*Try 60 or 66"),
        ({"cp": 8, "cp_attention": "all-to-all"}, NARROW, "can be 1, 2 or 4"),
        ({"dp": 4, "ep": 3}, MOE, "can be 1, 2 or 4"),
        ({"dp": 3, "ep": 3}, MOE, "4 experts cannot be split evenly"),
        ({"dp": 2, "ep": 2}, NARROW, "tiny-moe"),
    ]:
        with pytest.raises(SpecError, match=message):
            Layout(**options).check(config)


def test_recomputed_experts_hold_one_layer_s_activations_at_a_time(launch):
    def peak(layers):
        def step():
            layout = Layout(global_batch=2, seq_len=16, recompute="full")
            trainer = Trainer(replace(MOE, layers=layers), layout, current_device())
            trainer.step(*batch(MOE, 2, 16, step=0))

        return launch(step, 1, record="full").trace.memory(0).peak_by_kind["activations"]

    # A further layer adds its input, 2 × 16 × h in float32, and a few sums for the balance loss.
    assert (peak(6) - peak(2)) / 4 < 1.5 * 2 * 16 * MOE.width * 4
