"""The framework runs the student's saved answers: a mistake in any lab changes its result."""

import pytest
from framework.composing import build, train
from oracle import one_device
from submissions import answered, right, save, shipped

from labsupport import load_answers
from labsupport.course.editions import student_copy
from labsupport.course.framework.sources import lab_of, read_modules
from labsupport.labs.lab22_project_5d.answers import Trainer5D

# For each lab: an exercise, a change to its reference answer, and a layout that uses it.
MISTAKES = [
    ("BucketedDDP", "flat /= ", "flat *= ", {"dp": 2}),
    ("zero1_step", "chunk.to(master.dtype)", "2 * chunk", {"dp": 2, "zero": 1}),
    ("Zero3Unit", "self.shard.grad + chunk", "chunk", {"dp": 2, "zero": 3}),
    ("SumOverGroup", "return grad, None", "return 2 * grad, None", {"tp": 2}),
    ("all_gather_tokens", "unbind()", "unbind()[::-1]", {"tp": 2, "sequence_parallel": True}),
    ("gpipe_schedule", "range(m)", "range(m - 1)", {"pp": 2, "schedule": "gpipe"}),
    ("weight_pass", "weight.grad.add_(term)", "term", {"pp": 2, "schedule": "zb-h1"}),
    ("ring_attention_backward", "grad_q += dq", "grad_q = dq", {"cp": 2}),
    ("combine", "(weights.unsqueeze", "(weights.flip(1).unsqueeze", {"ep": 2, "experts": 4}),
    ("gradient_axes", 'axes.add("pp")', "pass", {"pp": 2, "tied": True}),
    ("Replicated", "weight.grad *= ", "weight.grad /= ", {"dp": 2}),
    ("run_schedule", "(y * received).sum()", "(y * received).mean()", {"pp": 2}),
    ("Trainer5D", "total.item()", "2 * total.item()", {"dp": 2}),
]  # fmt: skip


def test_there_is_a_mistake_for_every_lab_that_the_framework_uses():
    used = [module.lab for module in read_modules(None, ["Trainer5D"])]
    assert [lab_of(name) for name, *_ in MISTAKES] == used


@pytest.mark.sampled
@pytest.mark.parametrize(("name", "old", "new", "options"), MISTAKES, ids=[m[0] for m in MISTAKES])
def test_a_wrong_answer_changes_the_result(launch, tmp_path, monkeypatch, name, old, new, options):
    monkeypatch.delenv("NBGRADER_EXECUTION", raising=False)
    lab, loaded = lab_of(name), []
    for source in (right(name), right(name).replace(old, new)):
        save(answered(student_copy(shipped(lab.stem[:2])), **{name: source}), tmp_path / lab.name)
        load_answers(namespace := {"Trainer5D": Trainer5D}, tmp_path)
        loaded.append({"Trainer5D": namespace["Trainer5D"]})
    config, layout = build(**options)
    run = launch(lambda: [train(config, layout, each)[0] for each in loaded], 2)
    losses, norms, *_ = one_device(config, layout.global_batch, layout.seq_len)
    right_error, wrong_error = (
        max(
            abs(a - loss) + abs(b - norm)
            for (a, b), loss, norm in zip(s, losses, norms, strict=True)
        )
        for s in run.values[0]
    )
    assert right_error < 1e-10
    assert wrong_error > 1e-8
