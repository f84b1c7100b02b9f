import pytest
from answers import mistake_tests
from labs.lab21_project_3d import alternatives, mistakes

from labsupport.checks.composition import TrainerCase, expect_single_device_result
from labsupport.labs.lab21_project_3d import CHALLENGE, answers

# For each exercise: the answer with a switch, and the message that each mistake must produce.
MISTAKES = {
    ("tensor_parallel_stage", mistakes.tensor_parallel_with): {
        "only slices the embedding": "gradient of embedding.weight.*gradients of all tokens",
        "breaks the tie": "no longer tied",
        "no f before the output layer": "gradient of norm.weight.*output layer is column-parallel",
        "replaces the output layer": "module head was replaced",
        "shards the experts": "experts.*each MLP of the class",
    },
    ("split_backward", mistakes.split_with): {
        "only the top level": "length 1.*stage.modules",
        "one layer for all": "defined in a loop",
        "returns a copy": "length 0.*the same list",
    },
    ("run_schedule", mistakes.executor_with): {
        "sends before the yield": "only after the `yield`",
        "drops the stage's loss": "a loss on every stage.*stage's own loss",
        "one list for all": "a list of their own",
        "keeps every micro-batch": "memory grows with m",
    },
    ("make_schedule", mistakes.schedule_with): {
        "the size for the number": "`micro_batches`",
        "h1 for h2": "call `zb_h2_schedule`",
    },
    ("finish_gradients_3d", mistakes.finish_with): {
        "always sums the norm layers": "2 times too large.*only with sequence parallelism",
        "counts the tied weight twice": "norm is wrong.*pp=4, tied.*each value once",
        "takes ZeRO's shards for copies": "norm is wrong.*zero=1",
    },
    ("Trainer3D", mistakes.trainer_with): {
        "counts every tp rank": "loss is wrong.*2 times too large.*fails: tp=2. ",
        "never overlaps": "does not overlap",
        "never splits": "W computes nothing",
        "keeps the model": "keeps the other stage",
    },
    ("entry_3d", mistakes.entry_with): {"another learning rate": "equals one device's"},
}

test_no_mistake_is_accepted, test_a_mistake_is_rejected = mistake_tests(MISTAKES)


@pytest.mark.full
def test_the_reference_entry_wins_gold_by_a_small_margin():
    score, gold = CHALLENGE.score(answers.entry_3d), CHALLENGE.medals["gold"]
    assert score.medal == "gold"
    assert 1.03 < gold.seconds / score.seconds < 1.05
    assert 1.03 < gold.peak_bytes / score.peak_bytes < 1.05


@pytest.mark.full
@pytest.mark.parametrize("trainer", [answers.Trainer3D, alternatives.AlwaysTensorParallel])
def test_all_three_dimensions_work_together(trainer):
    shared = {"dp": 2, "pp": 2, "tp": 2, "sequence_parallel": True, "tied": True}
    cases = [TrainerCase.of(**shared, zero=3), TrainerCase.of(**shared, zero=1, schedule="zb-h1")]
    assert len(expect_single_device_result(trainer, cases)) == 2
