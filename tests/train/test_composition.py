import gc
import weakref
from dataclasses import replace

import pytest
from layouts import build, covering_layouts
from oracle import AWKWARD, assert_layouts_match, batch

from labsupport.launch import current_device
from labsupport.specs import Layout, SpecError
from labsupport.train import Trainer


@pytest.fixture(scope="module")
def covering():
    return covering_layouts()


@pytest.mark.parametrize(
    "ranks", [(1, 2), (4,), pytest.param((8,), marks=pytest.mark.full)], ids=str
)
def test_every_pair_of_options_equals_one_device(launch, covering, ranks):
    cases = [case for case in covering if case[1].world_size in ranks]
    assert cases
    for size in {layout.world_size for _, layout in cases}:
        assert_layouts_match(launch, [case for case in cases if case[1].world_size == size])


def test_all_five_axes_on_sixteen_ranks(launch):
    degrees = dict.fromkeys(["dp", "ep", "pp", "cp", "tp"], 2)
    options = {"schedule": "dualpipe", "zero": 2, "sequence_parallel": True, "experts": 4}
    assert_layouts_match(launch, [build(degrees | options)])


def test_uneven_micro_batches_and_stages_equal_one_device(launch):
    config = replace(AWKWARD, heads=2, kv_heads=2, layers=4, experts=2)
    uneven = {"global_batch": 8, "seq_len": 4, "dp": 2, "micro_batch_sizes": (3, 1)}
    layouts = [
        Layout(**uneven, zero=3, ep=2, tp=2),
        Layout(**uneven, pp=2, stage_layers=(1, 3), schedule="zb-h1"),
    ]
    assert_layouts_match(launch, [(config, layout) for layout in layouts])
    with pytest.raises(SpecError, match="multiple of 5. Try 20 or 25"):
        Layout(dp=2, micro_batch_sizes=(3, 2))
    with pytest.raises(SpecError, match="must assign 2 layers to 2 stages"):
        build({"pp": 2, "stage_layers": (1, 3)})


def test_a_trainer_that_is_dropped_frees_its_weights(launch):
    config = replace(AWKWARD, heads=2, kv_heads=2, experts=2)
    options = [{"dp": 2, "zero": zero} for zero in range(4)]
    options += [{"dp": 2, "ep": 2, "recompute": "full", "offload": "activations"}]
    options += [{"tp": 2, "sequence_parallel": True}, {"pp": 2, "schedule": "zb-h1"}, {"cp": 2}]

    def survivors(options):
        trainer = Trainer(config, Layout(global_batch=2, seq_len=4, **options), current_device())
        trainer.step(*batch(config, 2, 4, step=0))
        weights = [weakref.ref(parameter) for parameter in trainer.model.parameters()]
        del trainer
        gc.collect()
        return sum(weight() is not None for weight in weights)

    assert launch(lambda: list(map(survivors, options)), 2).values == [[0] * len(options)] * 2
