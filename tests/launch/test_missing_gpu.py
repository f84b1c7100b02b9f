"""Code that names a GPU, in a run on the CPU. `make test-torch` runs this with a CUDA build too."""

import pytest
import torch

from labsupport import CheckFailed, check, torchrun
from labsupport.launch import RunFailed

MAGIC = "%%torchrun -n 2 --device cpu\n"
SET_UP = """\
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.nn.parallel import DistributedDataParallel as DDP
x, model = torch.ones(2), torch.nn.Linear(2, 2)
"""
GUARD, MOVE = "under `if torch.cuda.is_available():`", "x.to(device)"


def error_of(kernel, cell):
    return kernel.receive(kernel.send(cell)).error


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("torch.cuda.set_device(rank)", GUARD),
        ("torch.cuda.set_device(device)", GUARD),
        ("torch.cuda.synchronize()", GUARD),
        ("torch.cuda.Event().record()", GUARD),
        ("torch.accelerator.set_device_index(rank)", GUARD),
        ("x.cuda()", MOVE),
        ("model.to('cuda')", MOVE),
        ("model.to(rank)", MOVE),
        ("torch.ones(1, device=f'cuda:{rank}')", MOVE),
        ("x.pin_memory()", "Pin memory only"),
        ("DDP(model, device_ids=[rank])", "Remove `device_ids`"),
        ("dist.new_group(backend='nccl')", "Remove the backend"),
    ],
)
def test_the_report_has_the_line_and_the_fix_instead_of_the_error(kernel, line, fix):
    error = error_of(kernel, MAGIC + SET_UP + line)
    assert f"line 5:  {line}\n  This line needs a GPU, but this run is on the CPU." in error
    assert fix in error and "--device cuda" in error and "Error" not in error


def test_the_advice_works(kernel):
    kernel.run(
        f"{MAGIC}{SET_UP}if torch.cuda.is_available():\n    torch.cuda.set_device(rank)\n"
        "DDP(model.to(device))(x.to(device)).sum().backward()\n"
        "FSDP(torch.nn.Linear(2, 2), device_id=device);"
    )


@pytest.mark.parametrize(
    ("line", "message", "has_hint"),
    [
        ("rank % torch.cuda.device_count()", "ZeroDivisionError", True),
        ("assert torch.cuda.is_available(), 'mine'", "AssertionError: mine", True),
        ("rank % 0", "ZeroDivisionError", False),
        ("torch.cuda.set_devise(0)", "has no attribute 'set_devise'", False),
        ("raise ValueError('no cuda here')", "ValueError: no cuda here", False),
    ],
)
def test_the_student_s_own_error_is_kept(kernel, line, message, has_hint):
    error = error_of(kernel, MAGIC + line)
    assert message in error and ("on the CPU" in error) == has_hint


def test_a_dry_run_is_not_told_to_use_gpus(kernel):
    error = error_of(kernel, "%%torchrun -n 8 --dry-run\ntorch.cuda.set_device(device)")
    assert GUARD in error and "--device cuda" not in error


def test_a_function_gets_its_own_advice_and_a_check_gets_none():
    with pytest.raises(RunFailed, match=r'(?s)current_device\(\).*device="cuda"'):
        torchrun(lambda: torch.cuda.set_device(0), 1, device="cpu", quiet=True)
    with pytest.raises(CheckFailed, match="Expected a cuda device") as failure:
        check(lambda x, group=None: torch.cuda.set_device("cpu"), against="ring_shift")
    assert "this run is on the CPU" not in str(failure.value)
