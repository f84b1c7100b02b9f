"""What a run needs before it can start: a place for its ranks, an engine, and any GPUs."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from labsupport.launch import gpus, placement, serialization
from labsupport.launch.dry_run import choose_ranks
from labsupport.launch.engines import DEFAULTS, Engine, engine_for, start_fork_server
from labsupport.launch.errors import LaunchError
from labsupport.launch.gpu_queue.leases import GpusBusy, Lease, lease_gpus
from labsupport.launch.job import Spec
from labsupport.launch.measuring import needs_gpus
from labsupport.launch.nodes import Nodes
from labsupport.launch.notebook import running_shell
from labsupport.launch.options import Limits, Options
from labsupport.launch.placement import RankPlacement
from labsupport.launch.screen import Screen, is_grading
from labsupport.launch.sessions import registry
from labsupport.launch.settings import Settings, load_settings

BUSY = "the GPUs are busy and this cell measures nothing; add --wait-for-gpus to wait for them"


@dataclass(frozen=True)
class Reservation:
    """Everything that is needed to start a job's ranks."""

    where: RankPlacement
    engine: Engine
    spec: Spec
    limits: Limits
    folder: Path | None
    """Where to create the job's directory, if not among the temporary files."""


@contextmanager
def reserve(
    program: serialization.SerializedProgram, options: Options, screen: Screen
) -> Iterator[Reservation]:
    """Place a run's ranks and say where. Hold an engine and any GPUs until the block ends."""
    nodes = Nodes() if options.dry_run else options.nodes
    choice = "torchrun" if nodes.slurm or nodes.joins else options.engine
    if choice != "torchrun":
        # The server warms up while this process imports torch to count the GPUs.
        start_fork_server()
    settings = Settings() if nodes.slurm else load_settings()  # Slurm has limits of its own.
    planned = _beside_sessions(program, options, place(options, settings), settings)
    folder = nodes.shared_folder()
    srun = nodes.srun_command(planned.ranks_per_node) if nodes.slurm else []

    @contextmanager
    def reserve_at(where: RankPlacement, wait: bool) -> Iterator[Reservation]:
        unusable = [card.uuid for card in gpus.survey().unusable] if where.gpus else []
        leasing = lease_gpus(where.gpus, settings, screen.status, wait=wait, exclude=unusable)
        with engine_for(choice, where.device) as engine:
            if not nodes.slurm:
                placement.require_room(where.ranks_per_node, engine.name)
            # Lease only after the engine has warmed up, so that no GPU is held idle.
            with leasing as lease:
                limits = Limits.from_now(options.timeout, settings)
                screen.write([str(where)])
                if where.gpus and (warning := placement.shared_memory_warning()):
                    screen.write([f"Warning: {warning}"])
                spec = _spec(program, options, nodes, where, engine.name, lease)
                spec = replace(spec, srun=srun, **debugging_options(screen))
                yield Reservation(where, engine, spec, limits, folder)

    with ExitStack() as stack:
        try:
            wait = not (settings.cpu_when_busy and _may_use_cpu(program, options, planned))
            reservation = stack.enter_context(reserve_at(planned, wait))
        except GpusBusy:
            on_cpu = replace(planned, device="cpu", reason=BUSY, gpus=0)
            reservation = stack.enter_context(reserve_at(on_cpu, wait=False))
        yield reservation


def debugging_options(screen: Screen) -> dict[str, Any]:
    """The fields of a `Spec` that depend on who is watching the run."""
    has_notebook = running_shell() is not None and not is_grading()
    return {"can_prompt": screen.can_ask, "saves_frames": has_notebook}


def _beside_sessions(
    program: serialization.SerializedProgram,
    options: Options,
    where: RankPlacement,
    settings: Settings,
) -> RankPlacement:
    """Keep a run from queueing for GPUs that its own notebook holds, which would never end.

    A notebook's sessions also count towards the instructor's limit on GPUs.
    """
    if not where.gpus or not (held := registry.gpus_held()):
        return where
    total = where.gpus + sum(held.values())
    if total <= placement.gpu_count() and settings.allows(total):
        return where
    name = max(held, key=held.__getitem__)
    reason = f"session {name} holds {placement.count(held[name], 'GPU')}"
    if _may_use_cpu(program, options, where):
        return replace(where, device="cpu", reason=reason, gpus=0)
    raise LaunchError(
        f"This run needs {placement.count(where.gpus, 'GPU')}, but {reason}.\n"
        f"  Close it with `%sessions --close {name}`, or use --session {name} or --device cpu."
    )


def _may_use_cpu(
    program: serialization.SerializedProgram, options: Options, where: RankPlacement
) -> bool:
    """Whether the run may use the CPU instead of queueing for busy GPUs.

    A multi-node run may not, because all of its nodes must use the same backend.
    """
    allowed = options.device == "auto" and not options.wait_for_gpus
    return allowed and where.gpus > 0 and where.nodes == 1 and not needs_gpus(program.code)


def place(options: Options, settings: Settings) -> RankPlacement:
    """Decide the world size and the device type of a run, without starting anything."""
    nodes, ranks = options.nodes, options.nproc_per_node and int(options.nproc_per_node)
    size = (ranks or placement.DEFAULT_RANKS) * nodes.nnodes
    if options.dry_run:
        reason = "tensors have shapes but no values, and nothing is sent"
        return RankPlacement(size, "cpu", reason, dry_ranks=choose_ranks(options.ranks, size))
    if nodes.slurm:  # The device is chosen later, because only the nodes know which GPUs they have.
        return RankPlacement(size, options.device, "through Slurm", nodes=nodes.nnodes)
    nodes.require_rendezvous()
    here = placement.place(ranks, options.device, options.share_gpu, settings.max_gpus)
    return replace(here, world_size=here.world_size * nodes.nnodes, nodes=nodes.nnodes)


def _spec(
    program: serialization.SerializedProgram,
    options: Options,
    nodes: Nodes,
    where: RankPlacement,
    engine: str,
    lease: Lease,
) -> Spec:
    # torchrun sets up its ranks' environment itself. A forked rank inherits the fork server's,
    # which may be out of date, so it needs a copy of the current one.
    inherited = DEFAULTS | dict(os.environ) if engine == "fork" or options.dry_run else {}
    return Spec(
        world_size=where.world_size,
        ranks=[] if nodes.joins else list(where.dry_ranks or range(where.world_size)),
        ranks_per_node=where.ranks_per_node,
        nodes=where.nodes,
        rendezvous=nodes.rendezvous(),
        dry_run=options.dry_run,
        device=where.device,
        engine=engine,
        record="full" if options.dry_run else options.record,
        share_gpu=where.device == "cuda" and 0 < where.gpus < where.ranks_per_node,
        threads=placement.threads_per_rank(where.ranks_per_node),
        max_restarts=int(options.max_restarts),
        cwd=str(Path.cwd()),
        path=[str(entry) for entry in sys.path],
        environ=inherited
        | (placement.WITHOUT_GPUS if where.device == "cpu" else {})
        | lease.environ,
        sources=program.sources,
    )
