"""Sessions and the debugger on the stand-in for NCCL, with its leases and limits."""

import contextlib

import pytest
import stand_in_nccl
from stand_in_gpus import StandInGpus

from labsupport.launch.gpu_queue.leases import claims
from labsupport.launch.settings import Settings

CELL = "%%torchrun --session s -n 2"
AHEAD = "import stand_in_nccl; stand_in_nccl.run_ahead(); x = torch.ones(1)"


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    return StandInGpus(tmp_path_factory.mktemp("gpus"), count=4)


@pytest.fixture(scope="module")
def hub_kernel(gpus, kernel_class, tmp_path_factory):
    environ = gpus.environ | stand_in_nccl.environ()
    with contextlib.closing(kernel_class(tmp_path_factory.mktemp("hub"), environ=environ)) as own:
        yield own


@pytest.fixture
def kernel(hub_kernel, gpus):
    yield hub_kernel
    gpus.configure("")
    hub_kernel.run("%sessions --close")
    assert held(gpus) == []


def held(gpus):
    return [claim.count for claim in claims(Settings(lease_folder=gpus.leases))]


def test_a_deadlock_keeps_the_variables_and_no_gpu(kernel, gpus):
    deadlock = "dist.recv(x, 1 - rank); torch.cuda.synchronize()"
    error = kernel.receive(kernel.send(f"%%torchrun -n 2\n{AHEAD}\nmine = rank\n{deadlock}")).error
    assert error.startswith("Deadlock")
    assert (held(gpus), kernel.ranks()) == ([], [])
    kernel.run("import labsupport; assert labsupport.rank_variables(1)['mine'] == 1")


def test_a_session_holds_its_lease_and_survives_with_work_still_queued(kernel, gpus):
    assert "on GPUs with NCCL" in kernel.run(f"{CELL}\n{AHEAD}").text
    assert held(gpus) == [2]
    error = kernel.receive(
        kernel.send(f"{CELL}\ntime.sleep(rank); dist.all_reduce(x)\n1 / 0")
    ).error
    assert "still open" in error
    loop = "print('running')\nwhile True:\n    dist.all_reduce(x.clone())\n    time.sleep(0.01)"
    request = kernel.send(f"{CELL}\n{loop}")
    result = kernel.receive(request, lambda result: "running" in result.text)
    kernel.manager.interrupt_kernel()
    assert "still open" in kernel.receive(request, result=result).error
    result = kernel.run(f"{CELL}\ndist.all_reduce(x); torch.cuda.synchronize(); x.item()")
    assert (result.lines, held(gpus)) == (["[rank 0] 4.0", "[rank 1] 4.0"], [2])


@pytest.mark.parametrize(("settings", "ranks"), [("", 3), ("max_gpus = 3", 2)])
def test_a_run_never_waits_for_gpus_that_its_own_notebook_holds(kernel, gpus, settings, ranks):
    gpus.configure(settings)
    kernel.run(f"{CELL}\npass")
    refused = kernel.receive(kernel.send(f"%%torchrun -n {ranks} --device cuda\npass")).error
    assert "session s holds 2 GPUs" in refused
    assert "%sessions --close s" in refused
    assert "CPU with Gloo (session s holds" in kernel.run(f"%%torchrun -n {ranks}\npass").text


@pytest.mark.full
def test_a_session_cannot_keep_gpus_beyond_the_limit_by_staying_active(kernel, gpus):
    gpus.configure("max_minutes = 0.1")
    kernel.run(f"{CELL}\npass")
    for _ in range(12):
        result = kernel.receive(kernel.send(f"{CELL}\ntime.sleep(0.5)"))
        if result.error or "was closed" in result.text:
            break
    assert "time limit" in (result.error or "") or "longest time" in result.text


def test_killing_the_kernel_at_a_breakpoint_with_a_session_open_leaves_nothing(
    gpus, new_kernel, assert_gone
):
    kernel = new_kernel(environ=gpus.environ | stand_in_nccl.environ())
    kernel.run(f"{CELL}\nimport subprocess; child = subprocess.Popen(['sleep', '1000'])")
    kernel.send("%%torchrun -n 2\ndist.breakpoint()", watched=True)
    assert kernel.prompt() == "(rank 0) "
    family = kernel.process.children(recursive=True)
    assert (len(family), held(gpus)) == (8, [2, 2])  # two servers, four ranks and two children
    kernel.process.kill()
    assert_gone([kernel.process, *family])
    assert held(gpus) == []
    assert list(kernel.temp.glob("labsupport-*")) == []
