"""The helper processes that the torchrun engine runs between the fork server and a rank.

    fork server → [srun → `agent node`, once on each node] → torchrun → `agent worker` → rank

A signal cannot reach another machine, so the launcher sends its commands as files.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from labsupport.launch import gpus, placement
from labsupport.launch.engines import PYTHON
from labsupport.launch.errors import LaunchError
from labsupport.launch.job import Job, Spec

POLL_SECONDS = 0.1


def command(job: Job, spec: Spec) -> tuple[list[str], dict[str, str]]:
    """Return the command that the fork server runs to start a job's ranks, and its environment."""
    environ, flags = dict(os.environ), spec.rendezvous
    if spec.srun:
        return [*spec.srun, *PYTHON, __spec__.name, "node", str(job.directory)], environ
    # Rendezvous through files: torchrun's TCP stores would listen on every network interface.
    if spec.is_local:
        environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        flags = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
        flags += [f"--rdzv-endpoint={job.directory / 'rendezvous'}"]
    return [*PYTHON, "torch.distributed.run", *torchrun_arguments(job, spec, flags)], environ


def torchrun_arguments(job: Job, spec: Spec, rendezvous: list[str]) -> list[str]:
    return [
        *(f"--nnodes={spec.nodes}", f"--nproc-per-node={spec.ranks_per_node}", *rendezvous),
        f"--log-dir={job.directory / 'torchrun'}",
        *("--no-python", *PYTHON, __spec__.name, "worker", str(job.directory)),
    ]


def node(job: Job) -> None:
    """Run torchrun on one node under Slurm.

    Node 0 chooses the device and the rendezvous address.
    """
    from torch.distributed import run

    if not job.directory.is_dir():
        sys.exit(
            f"{socket.gethostname()} cannot see {job.directory.parent}. Use --job-dir to choose a "
            "folder that all nodes share."
        )
    spec, index = job.spec(), int(os.environ["SLURM_NODEID"])
    if index == 0:
        try:
            device, _ = placement.choose_device(spec.device, spec.ranks_per_node)
        except LaunchError as error:
            if gpus.survey().problem:
                sys.exit(str(error))
            sys.exit(
                f"Slurm gave this node fewer GPUs than ranks. Ask for them: "
                f'--srun "--gpus-per-node={spec.ranks_per_node}".'
            )
        threads = placement.threads_per_rank(spec.ranks_per_node)
        environ = spec.environ | (placement.WITHOUT_GPUS if device == "cpu" else {})
        job.report("engine", "placed", {"device": device, "threads": threads, "environ": environ})
        host = socket.gethostname() if spec.nodes > 1 else "127.0.0.1"
        job.report("engine", "address", [f"--master-addr={host}", f"--master-port={free_port()}"])
    while "engine.address" not in job.reports():
        time.sleep(POLL_SECONDS)
    flags = [f"--node-rank={index}", *job.read("engine", "address")]
    run.main(torchrun_arguments(job, spec, flags))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def worker(job: Job) -> None:
    """Run one rank as a child of this process, and report its exit status if it dies.

    If torchrun saw the failure, it would kill the other ranks at once, and might blame a rank that
    only lost its connection to the failed one.
    """
    spec, rank, torchrun = job.spec(), int(os.environ["RANK"]), os.getppid()
    if spec.dry_run:
        rank = spec.ranks[rank]
    elif spec.rendezvous:  # The ranks of this node are known only after the rendezvous.
        first = rank - int(os.environ["LOCAL_RANK"])
        ranks = list(range(first, first + spec.ranks_per_node))
        size = int(os.environ["WORLD_SIZE"])
        job.report("engine", "placed", {"ranks": ranks, "world_size": size})
    arguments = [*PYTHON, "labsupport.launch.rank", str(job.directory), str(rank), str(os.getpid())]
    child = subprocess.Popen(arguments, start_new_session=True)
    dumped = False
    while child.poll() is None:
        reports = job.reports()
        if "engine.released" in reports or not reports or os.getppid() != torchrun:
            return
        dumped &= "engine.dump" in reports  # A session's next cell removes the request.
        if not dumped and {"engine.dump", f"{rank}.started"} <= reports:
            child.send_signal(signal.SIGUSR1)
            dumped = True
        time.sleep(POLL_SECONDS)
        if spec.srun:
            sync_files(job, rank, everything=dumped)
    if spec.srun:
        sync_files(job, rank, everything=True)
    job.report(rank, "exit", child.returncode)


def sync_files(job: Job, rank: int, everything: bool) -> None:
    """Flush a rank's output file, and with `everything` its stack dump and trace too.

    A network file system may otherwise hide writes to an open file from other machines for many
    seconds.
    """
    paths: list[Path] = [job.file(rank, "output")]
    if everything:
        paths += [job.file(rank, "stack"), *job.trace.glob(f"rank{rank}.*")]
    for path in paths:
        with contextlib.suppress(OSError), path.open("rb") as file:
            os.fsync(file.fileno())


if __name__ == "__main__":
    {"node": node, "worker": worker}[sys.argv[1]](Job(sys.argv[2]))
