"""What the harness does for every exercise: devices, conventions and the ranks' output."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from answers import accepts, rejects

from labsupport import CheckFailed, check
from labsupport.checks import Wrong, expect_close, explaining
from labsupport.checks.conventions import USAGES, expect_conventions, usage
from labsupport.checks.devices import DeviceWatch, watching_devices, without_device_watch
from labsupport.checks.verdict import DTYPE_HINT
from labsupport.launch import gpus
from labsupport.parallel import ring_shift
from labsupport.trace.host_tensors import Fault


def gather_with(allocate):
    def ring_all_gather(x, group=None):
        rank, size = dist.get_rank(group), dist.get_world_size(group)
        rows = allocate(x, (size, *x.shape))
        for hop in range(size):
            x = ring_shift(x, group) if hop else x
            rows[(rank - hop) % size] = x
        return rows

    return ring_all_gather


def shift_with(allocate):
    def shift(x, group=None):
        rank, size = dist.get_rank(group), dist.get_world_size(group)
        if size == 1:
            return x
        arriving = allocate(x)
        send = dist.P2POp(dist.isend, x.contiguous(), group=group, group_peer=(rank + 1) % size)
        receive = dist.P2POp(dist.irecv, arriving, group=group, group_peer=(rank - 1) % size)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()
        return arriving

    return shift


def test_a_host_tensor_in_a_message_is_refused_with_both_lines():
    answer = shift_with(lambda x: torch.empty(x.shape, dtype=x.dtype))
    lines = r"put on the CPU at \S*test_conventions.py, line \d+: .*torch.empty.*used at .*batch_is"
    rejects("ring_shift", answer, f"would not on GPUs.*which NCCL cannot do.*{lines}.*new_empty")


@pytest.mark.parametrize(("backend", "faults"), [("gloo", []), (None, [Fault.COMMUNICATED])])
def test_only_a_group_that_asks_for_gloo_takes_host_tensors(launch, backend, faults):
    def answer():
        dist.all_reduce(torch.ones(()), group=dist.new_group(backend=backend))

    def on_rank():
        mistakes = []
        with DeviceWatch(answer, print).in_this_process(mistakes):
            answer()
        return [mistake.fault for mistake in mistakes]

    assert launch(on_rank, 2, device="cpu", share_gpu=False).values == [faults, faults]


def test_a_result_left_on_the_host_is_refused():
    answer = gather_with(lambda x, shape: torch.empty(shape, dtype=x.dtype))
    rejects(
        "ring_all_gather", answer, "would not on GPUs.*a result is left on the CPU.*torch.empty"
    )


def test_a_branch_for_gpus_passes_with_a_note(capsys):
    def allocate(x):
        device = "cuda" if torch.cuda.is_available() and x.is_cuda else "cpu"
        return torch.empty(x.shape, dtype=x.dtype, device=device)

    accepts("ring_shift", shift_with(allocate))
    assert "ran only its CPU branch" in capsys.readouterr().out


def test_every_ranks_output_is_shown(capsys):
    def allocate(x):
        print(f"I am rank {dist.get_rank()}" if dist.get_rank() < 2 else "I am another")
        return x.new_empty(x.shape)

    accepts("ring_shift", shift_with(allocate))
    shown = capsys.readouterr().out
    assert "rank 0 printed\n    I am rank 0\n" in shown
    assert "rank 1 printed\n    I am rank 1\n" in shown
    assert "ranks 2 and 3 printed\n    I am another\n" in shown


def test_a_failed_run_shows_the_end_of_every_ranks_output():
    def answer(x):
        for number in range(100):
            print(dist.get_rank(), "line", number)
        dist.barrier()
        raise ValueError

    rejects(
        "ping_pong", answer, "0 line 0\n.*80 more lines.*0 line 99\n.*rank 1 printed.*1 line 99"
    )


@pytest.mark.skipif(bool(gpus.survey().usable), reason="this machine has a GPU")
def test_a_check_on_missing_gpus_says_what_to_do():
    with pytest.raises(CheckFailed, match="(?s)needs a GPU.*Leave out `device`"):
        check(lambda x: x, against="ping_pong", device="cuda")


def test_an_unknown_device_is_refused():
    with pytest.raises(CheckFailed, match='"cpu" or "cuda", not \'gpu\''):
        check(lambda x: x, against="ping_pong", device="gpu")


ON_GPUS = """
from labsupport import check
from labsupport.checks.registry import exercises
from mutation.mutants import compiled, reference_source

for name in exercises():
    check(compiled(name, reference_source(name)), device="cuda")
"""


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_every_check_runs_on_the_stand_in_for_gpus():
    tests = Path(__file__).parents[1]
    command = [sys.executable, "stand_in_nccl.py", sys.executable, "-c", ON_GPUS]
    run = subprocess.run(command, cwd=tests, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("matches the reference answer on CUDA") == len(USAGES)


@pytest.mark.gpu
@pytest.mark.timeout(7200)
def test_every_check_runs_on_gpus(capsys):
    exec(ON_GPUS, {})
    assert capsys.readouterr().out.count("matches the reference answer on CUDA") == len(USAGES)


# The remaining tests use a small exercise of their own, with one mistake per convention.
def log_total(x, rows, group, mistake=None, kept={}):  # noqa: B006
    """Return the log-sum-exp of each row of `x` (batch, n), summed over the ranks, and a copy."""
    kept["group"] = None if mistake == "ignores its group" else group
    if mistake == "sorts a list":
        rows.sort(reverse=True)
    flat = x.view(-1) if mistake == "needs contiguous inputs" else x.reshape(-1)
    copy = flat if mistake == "returns a view" else flat.clone()
    largest = x.amax(-1, keepdim=True)
    if mistake == "assumes a positive maximum":
        largest = largest.clamp(min=0)
    shifted = x.sub_(largest) if mistake == "works in place" else x - largest
    total = (shifted.exp().sum(-1, keepdim=True).log() + largest).squeeze(-1)
    total = {
        "rounds to float32": total.float().to(x.dtype),
        "returns float64": total.double(),
        "squeezes": total.squeeze(),
    }.get(mistake, total)
    if mistake == "adds a host tensor":
        copy = copy + torch.zeros(len(copy), dtype=x.dtype)
    if mistake == "reuses a buffer":
        total = kept.setdefault((total.shape, total.dtype), total).copy_(total)
    yield
    if rows[dist.get_rank(group)] or mistake != "skips an empty rank":
        is_shared = mistake in ("keeps its group in a global", "ignores its group")
        dist.all_reduce(total, group=kept["group"] if is_shared else group)
    return {"the total": total, "the copy": copy}


@pytest.fixture
def typical():
    @usage(log_total, on_ranks=True)
    def use(answer, inputs):
        x = inputs.tensor("x", inputs.batch, 4, extreme=True)
        return answer(x, inputs.track("rows", inputs.rows), inputs.group)

    return USAGES.pop(log_total)


def examine(mistake, typical):
    def answer(*arguments):
        return (yield from log_total(*arguments, mistake))

    with watching_devices(answer, typical.use):
        expect_conventions(answer, typical)


def test_an_answer_that_follows_the_conventions_passes(typical):
    assert examine(None, typical) is None


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("works in place", "it changes its input `x`.*Work on a copy"),
        ("sorts a list", "it changes its input `rows`"),
        ("returns a view", "the copy shares memory with its input `x`"),
        ("rounds to float32", "float64 inputs.*passes through float32"),
        ("returns float64", r"float32 inputs.*its dtype is torch.float64[^\n]*\n[^\n]*`dtype=`.$"),
        ("needs contiguous inputs", "not contiguous.*Use `reshape`"),
        ("squeezes", r"a batch of one.*its shape is \(\)"),
        ("assumes a positive maximum", "values near -2,000.*NaN or infinite"),
        ("skips an empty rank", "the first rank has no data.*must still join"),
        ("ignores its group", "in the group of ranks.*Pass `group` to every call"),
        ("adds a host tensor", "combines a tensor on the CPU.*torch.zeros"),
        ("reuses a buffer", "the total is wrong"),
        ("keeps its group in a global", "two groups in use at once.*not in a class or a global"),
    ],
)
def test_each_convention_is_enforced(typical, mistake, message):
    with pytest.raises(Wrong, match=f"(?s){message}"):
        examine(mistake, typical)


@pytest.mark.parametrize(
    ("got", "hint", "ending"),
    [
        (torch.ones(2), "Sum the chunks.", DTYPE_HINT),
        (torch.ones(2), "Keep lse in float32.", "Keep lse in float32."),
        (torch.ones(3), "Sum the chunks.", "Sum the chunks."),
        (torch.zeros(2).double(), "Sum the chunks.", "Sum the chunks."),
    ],
)
def test_a_wrong_dtype_ends_with_a_hint_about_dtypes(got, hint, ending):
    with pytest.raises(Wrong) as verdict:
        expect_close("the sum", [got], torch.ones(2).double(), "", hint=hint)
    assert str(verdict.value).endswith(ending)


def test_a_hint_for_any_verdict_is_not_added_to_a_wrong_dtype():
    with pytest.raises(Wrong) as verdict, explaining("", "Sum the chunks."):
        expect_close("the sum", [torch.ones(2)], torch.ones(2).double(), "")
    assert str(verdict.value).endswith(DTYPE_HINT)


def test_the_watch_pauses_in_both_passes_and_then_resumes():
    def answer(x):
        x.register_hook(lambda grad: grad + torch.zeros(2))
        (x + torch.zeros(2)).sum().backward()

    mistakes = []
    with DeviceWatch(answer, None).in_this_process(mistakes):
        with without_device_watch():
            answer(torch.ones(2, requires_grad=True))
            with torch.device("meta"):
                assert torch.ones(2).is_meta
        assert mistakes == []
        answer(torch.ones(2, requires_grad=True))
    assert [mistake.fault for mistake in mistakes] == [Fault.MIXED]


def test_a_misspelt_variation_is_refused():
    with pytest.raises(ValueError, match="stride"):
        usage(log_total, without=["stride"])
