"""Runs on a shared machine: they lease their GPUs, and keep to the instructor's limits.

There is no GPU here, so the leases are of a stand-in inventory and the ranks compute on the CPU.
"""

import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from stand_in_gpus import StandInGpus

from labsupport import torchrun
from labsupport.launch import LaunchError, RunFailed, placement
from labsupport.launch.gpu_queue.leases import claims, lease_gpus
from labsupport.launch.settings import load_settings

AS_IF_ON_GPUS = """
import dataclasses
from labsupport.launch import placement
real = placement.place
placement.place = lambda ranks, *rest: dataclasses.replace(real(ranks, *rest), gpus=ranks)
"""


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    return StandInGpus(tmp_path / "gpus", count=4).install(monkeypatch)


@pytest.fixture
def leasing(gpus, monkeypatch):
    real = placement.place
    monkeypatch.setattr(placement, "place", lambda n, *rest: replace(real(n, *rest), gpus=n))


@pytest.mark.usefixtures("leasing")
@pytest.mark.parametrize("engine", ["fork", pytest.param("torchrun", marks=pytest.mark.full)])
def test_ranks_see_the_leased_gpus_and_keep_them_over_a_restart(gpus, engine):
    def program():
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise RuntimeError
        return os.environ["CUDA_VISIBLE_DEVICES"], [c.count for c in claims(load_settings())]

    with lease_gpus(2, load_settings()) as other:
        run = torchrun(program, 2, device="cpu", engine=engine, max_restarts=1)
    free = ",".join(name for name in gpus.uuids if name not in {gpu.uuid for gpu in other.gpus})
    assert run.values == [(free, [2, 2])] * 2
    assert claims(load_settings()) == []
    assert "CUDA_VISIBLE_DEVICES" not in os.environ


@pytest.mark.usefixtures("leasing")
def test_a_failed_or_refused_run_holds_nothing(gpus):
    with pytest.raises(RunFailed):
        torchrun(lambda: 1 / 0, 2, device="cpu")
    gpus.configure("max_gpus = 1")
    with pytest.raises(LaunchError, match="allows at most 1 per run"):
        torchrun(print, 2, device="cpu")
    assert claims(load_settings()) == []


@pytest.mark.full
def test_a_cell_shows_its_place_in_the_queue_and_can_leave_it(gpus, new_kernel):
    kernel = new_kernel()
    kernel.run(AS_IF_ON_GPUS)

    def queue(code):
        request = kernel.send(code, watched=True)
        shown = "Waiting for 2 GPUs: number 1 in the queue"
        return request, kernel.receive(request, until=lambda r: shown in str(r.displays))

    with lease_gpus(3, load_settings()):
        request, result = queue("%%torchrun -n 2 --device cpu\nrank")
        kernel.manager.interrupt_kernel()
        assert (
            "while waiting for GPUs" in kernel.failed(kernel.receive(request, result=result)).error
        )
        quietly = "torchrun(lambda: 7, 2, device='cpu', quiet=True).values"
        request, result = queue(f"from labsupport import torchrun\nprint({quietly})")
    assert kernel.receive(request, result=result).text == "[7, 7]\n"
    assert claims(load_settings()) == []


@pytest.mark.full
def test_the_train_command_queues_too(gpus):
    arguments = ["train", "--dp", "2", "--steps", "1", "--device", "cpu"]
    code = f"{AS_IF_ON_GPUS}\nfrom labsupport.cli import main\nraise SystemExit(main({arguments}))"
    with lease_gpus(4, load_settings()):
        command = subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True)
        line = command.stderr.readline()
    command.communicate()
    assert line.startswith("Waiting for 2 GPUs")
    assert command.returncode == 0


def test_the_instructors_minutes_end_a_run_and_its_restarts(gpus):
    gpus.configure("max_minutes = 0.02")
    with pytest.raises(
        RunFailed, match=r"Stopped after 0.02 minutes, the time limit per run in .*toml"
    ):
        torchrun(lambda: time.sleep(1000), 1, device="cpu", timeout=900, max_restarts=5)


@pytest.mark.parametrize(
    ("ranks", "device", "share", "most", "expected"),
    [
        (None, "auto", False, 2, (2, "cuda", 2)),
        (None, "auto", False, None, (4, "cuda", 4)),
        (4, "auto", False, 2, (4, "cpu", 0)),
        (None, "auto", False, 0, (4, "cpu", 0)),
        (4, "cuda", False, 2, (4, "cuda", 4)),  # which the lease then refuses
        (4, "cuda", True, 2, (4, "cuda", 2)),
        (4, "cpu", True, 2, (4, "cpu", 0)),
    ],
)
def test_the_instructors_gpus_decide_the_placement(
    monkeypatch, ranks, device, share, most, expected
):
    monkeypatch.setattr(placement, "gpu_count", lambda: 8)
    where = placement.place(ranks, device, share, most)
    assert (where.world_size, where.device, where.gpus) == expected


def test_a_jobs_files_are_closed_to_other_users():
    def program():
        (output,) = [file for file in psutil.Process().open_files() if file.fd == 1]
        status = Path(output.path).parent.stat()
        return status.st_uid, status.st_mode & 0o777

    before = os.umask(0)
    try:
        assert torchrun(program, 1, device="cpu").values == [(os.getuid(), 0o700)]
    finally:
        os.umask(before)
