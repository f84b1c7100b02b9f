"""What holds for the checks of all exercises. A new exercise joins these tests by itself."""

import inspect
import random

import pytest
from answers import accepts
from mutation import mutants
from mutation.mutants import lab_of

from labsupport.checks.conventions import USAGES
from labsupport.checks.registry import exercises

SEED = 0
NAMES = list(exercises())
each_exercise = pytest.mark.parametrize("name", NAMES, ids=lambda name: f"{lab_of(name)}-{name}")


def alternatives(name):
    return mutants.table_of(lab_of(name), "alternatives").get(name, [])


def right_answers():
    """Each exercise's first alternative is a quick test, and its others are slow ones."""
    for name in NAMES:
        for index, answer in enumerate(alternatives(name)):
            marks = [pytest.mark.full] if index else []
            yield pytest.param(name, answer, id=f"{lab_of(name)}-{name}-{index}", marks=marks)


def sample():
    """One harmful mutant per exercise. The choice does not change when exercises are added."""
    for name in NAMES:
        harmful = [m for m in mutants.mutants_of(name) if m.change not in mutants.harmless(name)]
        if harmful:
            yield random.Random(f"{SEED} {name}").choice(harmful)


@pytest.mark.sampled
@pytest.mark.parametrize(("name", "answer"), list(right_answers()))
def test_a_differently_written_right_answer_passes(name, answer):
    accepts(name, answer)


@pytest.mark.parametrize("mutant", list(sample()), ids=str)
def test_a_mutant_is_rejected(mutant):
    outcome, message = mutants.outcome(mutant.exercise, mutant.source)
    assert outcome == mutants.KILLED, message
    assert "NameError" not in message  # that would be a fault of the mutant, not a mistake


@each_exercise
def test_it_has_a_differently_written_right_answer(name):
    assert alternatives(name), f"Add one to tests/labs/{lab_of(name)}/alternatives.py."


@each_exercise
def test_the_conventions_apply_wherever_it_takes_tensors_or_containers(name):
    reference = exercises()[name].reference
    if inspect.isclass(reference):
        assert reference in USAGES
        return
    parameters = inspect.signature(reference).parameters.values()
    types = " ".join(str(parameter.annotation) for parameter in parameters)
    words = ("Tensor", "Module", "Block", "list", "dict", "Sequence", "Mapping", "Collection")
    assert reference in USAGES or not any(word in types for word in words), types


@each_exercise
def test_its_harmless_mutants_exist_and_have_reasons(name):
    listed = mutants.harmless(name)
    assert listed.keys() <= {mutant.change for mutant in mutants.mutants_of(name)}
    assert all(len(reason.split()) >= 4 for reason in listed.values())
