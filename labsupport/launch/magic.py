"""The `%%torchrun` cell magic, and the IPython extension that registers it."""

from __future__ import annotations

import argparse
import inspect

from IPython.core.interactiveshell import ExecutionResult, InteractiveShell
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class
from traitlets import Unicode

from labsupport.launch import completion, placement, script
from labsupport.launch.arguments import Parser, to_options
from labsupport.launch.cell import RANK_NAMES, TorchrunCell
from labsupport.launch.debugger.post_mortem import extend_debug_magic
from labsupport.launch.engines import start_fork_server
from labsupport.launch.errors import LabError, RunInterrupted
from labsupport.launch.notebook import caller_context
from labsupport.launch.reservation import place
from labsupport.launch.run import launch
from labsupport.launch.serialization import Origin
from labsupport.launch.sessions import registry
from labsupport.launch.settings import load_settings

SHARING = (
    "Define the variable in an ordinary cell, or make it the cell's last expression and keep it "
    "with -o. To use it on the same ranks later, give both cells the same --session NAME."
)


def running_cell(origin: Origin) -> str:
    """The label of the cell that is executing, such as `cell [7]`."""
    frame = inspect.currentframe()
    while frame and not (label := origin.label(frame.f_code.co_filename)):
        frame = frame.f_back
    return label or "cell"


@magics_class
class TorchrunMagics(Magics):
    """Provides `%%torchrun`, and the configurable `defaults` for its options."""

    defaults = Unicode(
        "", help="Default options for every %%torchrun cell, such as '--device cuda'."
    ).tag(config=True)

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self.parser = Parser()
        self.name_hints: dict[str, str] = {}
        """For each name that a `%%torchrun` cell assigned, why it is undefined outside the cell."""

    @cell_magic
    def torchrun(self, line: str, body: str) -> None:
        """Run this cell on several processes that communicate through `torch.distributed`.

        Usage::

            %%torchrun -n 4 -o run
            x = torch.tensor([rank], device=device)
            dist.all_reduce(x)
            x

        Every rank is a new process whose process group is already initialised. It has `rank`,
        `world_size`, `device`, and a copy of the notebook variables that the cell uses. Variables
        assigned in the cell are lost when it ends. Only the last expression is shown, or kept
        with -o. Each rank has its own random seed, which is the same on every run. A script
        written for torchrun runs unchanged.

        -n, --nproc-per-node N
            The number of ranks per node, at most 64. Default: 4, or 2 with two or three GPUs.
        -o, --output NAME
            Keep the run: NAME.values holds each rank's last expression (tensors on the CPU),
            NAME.output what it printed, and NAME.trace what it did.
        --session NAME
            Keep the ranks and their variables for the next cell that names this session.
            `%sessions` lists the open sessions, and `%sessions --close NAME` ends one.
        --device auto|cpu|cuda
            auto uses NCCL if there is one GPU per rank, and otherwise Gloo on the CPU. cuda never
            falls back to the CPU.
        --wait-for-gpus
            On a busy hub, wait in the queue for GPUs. Without it, a cell that neither reads a
            clock nor asks for CUDA may run on the CPU at once.
        --timeout SECONDS
            End the run after this long, and show the line that each rank was on.
        --record off|comm|full
            comm (the default) records communication, which deadlock reports need. full adds
            memory and FLOPs, which projections need.
        --max-restarts N
            When a rank dies or raises an error, restart all ranks, at most N times. The
            environment variable TORCHELASTIC_RESTART_COUNT holds the number of restarts so far.
        --engine auto|fork|torchrun
            fork starts ranks quickly, from a process that has already imported torch. torchrun
            uses the real launcher, which takes several seconds. auto forks wherever that is safe.
        --save FILE
            Also save the cell, with the code that it uses, as a script for the real torchrun. A
            file that you have edited is never overwritten.
        --dry-run [--ranks 0,5000]
            Run only rank 0, or the listed ranks, with a world size of up to 1,048,576. Tensors
            have shapes but no values. The result has those ranks' memory, communication volume
            and projected timeline.
        --slurm [--nnodes N] [--srun "OPTIONS"] [--job-dir DIR]
            Run through srun on N nodes with -n ranks each, in the current allocation or a new one.
            All nodes must share DIR, which is the notebook's folder by default.
        --nnodes N --node-rank R --master-addr HOST [--master-port P]
            Run as one of N nodes. Run the same cell on the others. torchrun's --rdzv-backend,
            --rdzv-endpoint, --rdzv-id, --rdzv-conf and --local-addr work too.
        --share-gpu
            Experimental: let ranks share GPUs when there are too few.
        -- ARG ...
            Give the cell's code these arguments, in sys.argv.

        To debug, put breakpoint() in the cell. After a failure, %debug opens the failed rank's
        frames, and labsupport.rank_variables(N) returns any rank's variables.

        To give every cell some options: %config TorchrunMagics.defaults = "--device cpu"
        """
        assert self.shell is not None
        arguments = self.parser.parse(self.defaults, f" {line}")
        try:
            self.run_cell(arguments, line, body)
        except (LabError, RunInterrupted) as error:
            if arguments.output in self.shell.user_ns:
                error.add_note(f"`{arguments.output}` was left as it was: it is not from this run.")
            raise

    def run_cell(self, arguments: argparse.Namespace, line: str, body: str) -> None:
        assert self.shell is not None
        options = to_options(arguments)
        origin, screen = caller_context()
        source = f"%%torchrun {line}\n" + body.removeprefix("\ufeff").replace("\r\n", "\n")
        keeps_value, argv = arguments.output is not None, tuple(arguments.argv)
        cell = TorchrunCell(source, running_cell(origin), keeps_value, argv=argv)
        if (session := arguments.session) is not None:
            # Imported here because it imports torch, which would make `%load_ext` slow.
            from labsupport.launch.sessions.session import run_cell

            registry.require_usable(session, options, saves=arguments.save is not None)
            run = run_cell(session, cell, options, origin, screen, self.name_hints)
            where = f"session {session}. Only that session's ranks have it, until it ends."
        else:
            program = cell.pack(origin)
            if (path := arguments.save) is not None:
                placed = place(options, load_settings())
                ranks = placed.world_size // placed.nodes
                history = self.shell.user_ns.get("_ih", [])
                screen.write(script.save(path, cell, origin, history, ranks, options.device))
            run = launch(program, options, screen, self.name_hints)
            where = (
                "a %%torchrun cell. Each such cell starts new processes, and their variables are "
                "lost when it ends."
            )
        for name in cell.bound_names() - set(RANK_NAMES):
            self.name_hints[name] = f"`{name}` was set in {cell.label}, {where}\n{SHARING}"
        if arguments.output:
            self.shell.user_ns[arguments.output] = run

    @line_magic
    def sessions(self, line: str) -> None:
        """List the sessions that `%%torchrun --session NAME` has started, or close some.

        Usage::

            %sessions                  list them, with their ranks and variables
            %sessions --close NAME     end this session, and free its memory and GPUs
            %sessions --close          end all of them
        """
        print(*registry.command(line.partition("#")[0].split()), sep="\n")

    def explain_name_error(self, result: ExecutionResult) -> None:
        """Print the hint when an ordinary cell uses a name that only a `%%torchrun` cell set."""
        error = result.error_in_exec if result else None
        if isinstance(error, NameError) and error.name in self.name_hints:
            print(self.name_hints[error.name])


def load_ipython_extension(shell: InteractiveShell) -> None:
    """Register the magic and start a fork server. `%load_ext labsupport` calls this."""
    placement.require_posix()
    start_fork_server()
    magics = TorchrunMagics(shell)
    shell.register_magics(magics)
    completion.register(shell)
    shell.events.register("post_run_cell", magics.explain_name_error)
    extend_debug_magic(shell)
