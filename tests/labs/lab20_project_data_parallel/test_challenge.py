import pytest

from labsupport.labs.lab20_project_data_parallel import CHALLENGE
from labsupport.labs.lab20_project_data_parallel.answers import (
    DataParallelTrainer,
    data_parallel_entry,
)


def test_the_reference_entry_reaches_gold_with_a_small_margin():
    score, gold = CHALLENGE.score(data_parallel_entry), CHALLENGE.medals["gold"]
    assert score.medal == "gold"
    assert 1.03 <= gold.seconds / score.seconds <= 1.05
    assert 1.03 <= gold.peak_bytes / score.peak_bytes <= 1.05


@pytest.mark.full
@pytest.mark.parametrize(("zero", "micro_batch", "medal"), [(3, 6, "bronze"), (2, 3, "silver")])
def test_other_layouts_reach_the_other_medals(zero, micro_batch, medal):
    layout = CHALLENGE.layout(dp=4, zero=zero, micro_batch=micro_batch)
    score = CHALLENGE.score(lambda model, recipe: DataParallelTrainer(model, layout, recipe))
    assert score.medal == medal
