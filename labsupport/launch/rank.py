"""The entry point of a rank's process. Both engines use it."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import faulthandler
import fcntl
import io
import os
import signal
import sys
import threading
import time
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from labsupport import trace
from labsupport.launch import agent, display, interpreter, serialization, tracebacks, world
from labsupport.launch.debugger import breakpoints
from labsupport.launch.debugger.saving import FrameSaver
from labsupport.launch.job import Job, Spec
from labsupport.launch.sessions import parameters
from labsupport.launch.sessions.control import RankControl
from labsupport.trace import fake

SEED = 1000
# How long a rank stays alive after exit(0). This lets its peers finish when a script ends with
# sys.exit(main()).
EXIT_GRACE_SECONDS = 3


def main(job: Job, rank: int, worker: int | None = None) -> NoReturn:
    """Run the job's program as `rank`, report the outcome, and wait to be killed.

    On the torchrun engine, `worker` is the process id of the parent, `agent.worker`.
    """
    spec = job.spec()
    pid = os.getpid()
    capture_output(job, rank)
    interpreter.forget_exit_handlers()
    threading.Thread(target=end_with_run, args=(job, spec, worker), daemon=True).start()
    job.report(rank, "started", pid)
    state = RankState()
    control = RankControl(job, rank) if spec.session else None
    frames = FrameSaver(job, rank, len(spec.ranks), state.definitions)
    if spec.saves_frames:
        frames.start()
    while True:
        try:
            outcome = run(job, spec, rank, state)
        except BaseException as error:
            outcome, frames.error = describe(error), error
        if os.getpid() != pid:  # The student's code forked, and this is the child.
            os._exit(0)
        interpreter.flush_files()
        if spec.srun:
            agent.sync_files(job, rank, everything=False)
        if control:
            state.parameters = parameters.received()
            outcome["names"], outcome["groups"] = list(state.namespace or ()), dist.get_pg_count()
            outcome["parameters"] = list(state.parameters)
        job.report(rank, "outcome", outcome)
        job.ring()
        if not (control and control.wait_for_cell(state.device, outcome["kind"] == "finished")):
            break
        spec, frames.error = job.spec(), None
    if outcome["kind"] == "exited":
        time.sleep(EXIT_GRACE_SECONDS)
        os._exit(0)
    # Exiting would close sockets that peers still use, and their errors would hide the root cause.
    while True:
        time.sleep(3600)


@dataclass
class RankState:
    """What a rank keeps from one program to the next. Only a session has more than one."""

    device: torch.device | None = None
    namespace: dict[str, Any] | None = None
    definitions: dict[int, Any] = field(default_factory=dict)
    parameters: dict[int, Any] = field(default_factory=dict)
    """Keeps alive, until the next program is loaded, the parameters that it may refer to."""


def run(job: Job, spec: Spec, rank: int, state: RankState | None = None) -> dict[str, Any]:
    state = state or RankState()
    if state.device is None:
        adopt_environment(spec, rank)
        if spec.device == "cpu":
            avoid_wakeup_preemption()
        state.device = join(job, spec, rank)
    tracebacks.register(spec.sources)
    with (
        fake.without_values() if spec.dry_run else contextlib.nullcontext(),
        breakpoints.in_rank(job, rank, spec.can_prompt),
    ):
        return run_program(job, spec, rank, state.device, state)


def run_program(
    job: Job, spec: Spec, rank: int, device: torch.device, state: RankState | None = None
) -> dict[str, Any]:
    state = state or RankState()
    is_first = state.namespace is None
    namespace = state.namespace = state.namespace or interpreter.main_module()
    with job.program.open("rb") as file:
        program, definitions = serialization.unpack(
            file, namespace=namespace, display=display.display, set_trace=breakpoints.set_trace
        )
    state.definitions.update(definitions)
    state.parameters = {}
    for name, given in {"rank": rank, "world_size": spec.world_size, "device": device}.items():
        namespace.setdefault(name, given)
    if is_first:
        interpreter.seed(SEED + rank, device)
    with trace.recording(job.trace, rank, spec.record, device):
        job.report(rank, "ready", True)
        value = program()
        if device.type == "cuda":
            # On CUDA, wait() blocks only the stream, so work may still be running.
            torch.cuda.synchronize()
        interpreter.join_threads(keep_pools=spec.session)
    display.show_figures()
    try:
        with job.file(rank, "value").open("wb") as file:
            serialization.dump_value(value, file, state.definitions)
    except Exception as error:
        return {"kind": "unreturnable", "type": type(value).__name__, "reason": str(error)}
    if not spec.session:
        atexit._run_exitfuncs()
    return {"kind": "finished"}


def describe(error: BaseException) -> dict[str, Any]:
    """The outcome to report for an exception, which may be a `SystemExit`."""
    if isinstance(error, SystemExit):
        return {
            "kind": "exited" if error.code in (None, 0) else "quit",
            "call": "exit()" if error.code is None else f"exit({error.code!r})",
            "lines": tracebacks.describe_stack(tracebacks.frames_of(error)),
        }
    return {
        "kind": "raised",
        "time": time.time(),
        "lines": tracebacks.describe_error(error),
        "undefined": error.name if isinstance(error, NameError) else None,
    }


def capture_output(job: Job, rank: int) -> None:
    """Redirect stdout and stderr to one file, including those of C++ and child processes."""
    output = os.open(job.file(rank, "output"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    os.close(output)
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    display.destination = job.file(rank, "displays")
    vars(builtins)["display"] = display.display
    display.draw_bars_as_text()
    warnings.formatwarning = format_warning
    # faulthandler does not need the GIL, so it can dump the stack even during a C++ call.
    stack = os.open(job.file(rank, "stack"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.enable(stack)
    faulthandler.register(signal.SIGUSR1, stack)


def format_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, line: Any = None
) -> str:
    where = (
        f"{tracebacks.short_name(filename)}, line {lineno}: "
        if tracebacks.is_shown(filename)
        else ""
    )
    return f"{where}{category.__name__}: {tracebacks.scrub(str(message))}\n"


def end_with_run(job: Job, spec: Spec, worker: int | None) -> None:
    """Block until the process that supervises this rank is gone, and then kill the rank."""
    # The fork server is on another machine, and a cluster's file system may not support locks.
    if spec.srun:
        while os.getppid() == worker:
            time.sleep(0.2)
    else:
        with contextlib.suppress(FileNotFoundError), job.lifeline.open() as lifeline:
            fcntl.flock(lifeline, fcntl.LOCK_SH)
    os.killpg(0, signal.SIGKILL)  # Each rank is started in its own process group.


def adopt_environment(spec: Spec, rank: int) -> None:
    """Apply the launcher's current environment, working directory and import path.

    These may have changed since the fork server started.
    """
    without_torchrun = spec.engine == "fork" or spec.dry_run
    present = dict(os.environ)
    # This includes CUDA_VISIBLE_DEVICES, which names the leased GPUs.
    os.environ.update(spec.environ.items() - present.items())
    if without_torchrun:
        for name in present.keys() - spec.environ.keys():
            del os.environ[name]
        for name in ("RANK", "LOCAL_RANK", "ROLE_RANK"):
            os.environ[name] = str(rank)
        for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"):
            os.environ[name] = str(spec.world_size)
        os.environ.update(GROUP_RANK="0", GROUP_WORLD_SIZE="1", TORCHELASTIC_RUN_ID="none")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    if spec.nodes == 1:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    os.environ.update(
        MPLBACKEND="module://labsupport.launch.matplotlib_backend",
        OMP_NUM_THREADS=str(spec.threads),
        TORCHELASTIC_RESTART_COUNT=str(spec.restart_count),
        TORCHELASTIC_MAX_RESTARTS=str(spec.max_restarts),
    )
    if spec.share_gpu:
        # NCCL refuses two ranks on one GPU unless they appear to be on different hosts. NCCL 2.30
        # also has a setting that allows it. NVLink SHARP is turned off because it needs one GPU per
        # rank.
        os.environ["NCCL_HOSTID"] = f"labsupport-rank-{rank}"
        os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_NVLS_ENABLE="0")
    torch.set_num_threads(spec.threads)
    with contextlib.suppress(OSError):
        # When memory runs out, Linux should kill a rank rather than the notebook's kernel.
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.chdir(spec.cwd)
    sys.argv = ["torchrun"]
    sys.path[:] = spec.path
    interpreter.see_edited_modules()


def avoid_wakeup_preemption() -> None:
    """Stop this thread, and those that it starts, from preempting another when they wake up.

    Gloo's socket thread spins while another thread holds a connection's lock. If it has preempted
    that thread, it wastes a time slice, and small collectives take twice as long. Linux's batch
    policy prevents this, and leaves the rank's share of the CPU unchanged.
    """
    with contextlib.suppress(OSError):  # A sandbox may refuse.
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def join(job: Job, spec: Spec, rank: int) -> torch.device:
    """Initialize the default process group, and return this rank's device."""
    index = int(os.environ["LOCAL_RANK"])
    if spec.device == "cuda" and spec.share_gpu:
        index %= torch.cuda.device_count()
    options: dict[str, Any] = {"rank": rank, "world_size": spec.world_size}
    if spec.dry_run:
        options.update(backend=fake.backend(), store=dist.HashStore())
    elif spec.is_local:
        # A TCPStore would listen on every interface.
        options["store"] = dist.FileStore(str(job.store), spec.world_size)
        options["store"].set_timeout(world.TIMEOUT)
    excepthook = sys.excepthook
    device = world.init_world(spec.device, index, timeout=world.TIMEOUT, **options)
    # torch installs a hook that would label each line with the rank a second time.
    sys.excepthook = excepthook
    world.patch_group_setup()
    return device


if __name__ == "__main__":
    main(Job(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
