import pytest
from answers import mistake_tests, rejects
from labs.lab22_project_5d import mistakes

from labsupport.checks.examination import examine
from labsupport.checks.registry import exercises
from labsupport.labs.lab22_project_5d import CHALLENGE, answers
from labsupport.train import Trainer


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    ["build_mesh", "context_parallel_stage", "ParallelExperts", "finish_gradients_5d", "Trainer5D"],
)
def test_the_reference_passes(name):
    examine(exercises()[name].reference, exercises()[name])


def test_the_reference_entry_wins_gold_by_a_few_percent():
    score, gold = CHALLENGE.score(answers.entry_5d), CHALLENGE.medals["gold"]
    assert score.medal == "gold"
    assert 1.03 <= gold.seconds / score.seconds <= 1.05
    assert {target.peak_bytes for target in CHALLENGE.medals.values()} == {gold.peak_bytes}


def test_the_course_s_trainer_is_not_an_answer():
    class Wrapper:
        def __init__(self, model, layout, recipe):
            self.inner = Trainer(model.config, layout)

    rejects("Trainer5D", Wrapper, "uses the course's Trainer")


# For each exercise: the answer with a switch, and the message that each mistake must produce.
MISTAKES = {
    ("build_mesh", mistakes.mesh_with): {
        "replicas along ep": "`mesh.replicas` is wrong.*not along ep",
        "creates only its own ends": "every rank must create every group",
        "no barrier": "Call a barrier on `mesh.pp`",
    },
    ("context_parallel_stage", mistakes.context_with): {
        "one block only": "the output is wrong.*Every block",
        "a new attention module": r"replaces or adds blocks\.2\.attention.*Change only",
        "returns all rows": "this rank's row",
    },
    ("ParallelExperts", mistakes.experts_with): {
        "renumbers the experts": r"no weight called experts\.2.*would renumber",
        "keeps moe": "stay in memory",
        "forgets tp": "`balance` terms is wrong.*sequence_parallel.*full sequences",
        "skips empty experts": "has no gradient.*even on no rows",
        "reads the router's weight": "as a module",
    },
    ("finish_gradients_5d", mistakes.finish_with): {
        "sums over the replicas again": "4 times.*which the strategy has done",
        "counts the copies along tp": "the norm is wrong.*tp=2.*with or without",
        "takes shards for copies": "the norm is wrong.*zero=1.*different shards",
    },
    ("Trainer5D", mistakes.trainer_with): {
        "local positions": "positions that each rank reads.*Smallest layout that fails: cp=2",
        "ep reads the same sequences": "the sequences.*Smallest layout that fails: .*ep=2",
        "no overlap": "overlaps no backward pass",
    },
    ("entry_5d", mistakes.entry_with): {"another learning rate": "equals one device"},
}

test_no_mistake_is_accepted, test_a_mistake_is_rejected = mistake_tests(MISTAKES)
