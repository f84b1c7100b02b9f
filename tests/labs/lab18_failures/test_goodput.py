import math
import random

import pytest

from labsupport.labs.lab18_failures.answers import steps_between_saves
from labsupport.labs.lab18_failures.goodput import LLAMA3_INTERRUPTIONS, Reliability
from labsupport.specs import SpecError


@pytest.mark.parametrize(
    ("save", "mtbf", "young", "daly"),
    [(10, 11135, 471.9, 465.3), (60, 11135, 1155.9, 1116.3), (300, 86400, 7200.0, 7001.4)],
)
def test_worked_examples(save, mtbf, young, daly):
    assert steps_between_saves(0.1, save, 8 * mtbf, 8) == round(10 * young)
    assert round(Reliability(mtbf=mtbf, save=save).daly_interval, 1) == daly


def test_the_counts_give_table_5s_percentages_but_for_its_misprint():
    printed = [30.1, 17.2, 12.9, 8.4, 7.6, 4.5, 4.1, 1.7, 1.7, 1.4, 1.4, 0.7, 0.7, *[0.5] * 5]
    assert sum(LLAMA3_INTERRUPTIONS.values()) == 419
    shares = [round(100 * count / 419, 1) for count in LLAMA3_INTERRUPTIONS.values()]
    assert shares == [35.3, *printed[1:]]


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(8))
def test_the_formulas_agree_with_the_simulator(seed):
    draw = random.Random(seed)
    job = Reliability(mtbf=1000, save=10 ** draw.uniform(1, 2.5), restart=draw.choice([0, 50, 700]))
    best = job.daly_interval
    intervals = [best / 3, best, 3 * best]
    short, middle, long = simulated = [job.simulated_goodput(t, 4e6, seed) for t in intervals]
    assert simulated == pytest.approx([job.goodput(t) for t in intervals], abs=0.015)
    assert short < middle > long


@pytest.mark.parametrize("save", [0.1, 10, 500, 1900, 2100, 9000])
def test_dalys_interval_is_nearly_the_best(save):
    job = Reliability(mtbf=1000, save=save, restart=100)
    assert job.goodput(job.daly_interval) > 0.998 * max(map(job.goodput, range(1, 2000)))


def test_a_history_depends_on_the_seed_alone():
    job = Reliability(mtbf=100, save=5, restart=20)
    assert job.simulate(30, 5000, 1) == job.simulate(30, 5000, 1) != job.simulate(30, 5000, 2)
    assert 5000 <= sum(period.seconds for period in job.simulate(30, 5000)) <= 5055


def test_a_hopeless_job_has_no_goodput():
    job = Reliability(mtbf=1, save=1000)
    assert job.goodput(1000) == job.simulated_goodput(1000, 100) == 0


def test_bad_times_are_refused():
    for times in ({"mtbf": 0}, {"save": math.nan}, {"restart": -1}):
        with pytest.raises(SpecError, match=f"{next(iter(times))} must be"):
            Reliability(**{"mtbf": 1, "save": 1} | times)
    with pytest.raises(SpecError, match="interval must be"):
        Reliability(mtbf=1, save=1).goodput(0)
    with pytest.raises(SpecError, match="Shorten"):
        Reliability(mtbf=1, save=1).simulate(1, 1e9)
