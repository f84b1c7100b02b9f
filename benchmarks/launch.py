"""The latency of a trivial cell on 4 ranks, against `!torchrun` and `notebook_launcher`.

The fork server is already warm, and `notebook_launcher` is accelerate's. Each launcher is timed as
a user experiences it, from the request to a real kernel until its reply. All three do one
all-reduce on the CPU. Then 500 cells run in one kernel, which must not leak resources.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
from pathlib import Path

from _kernel import IMPORTS, WORK, kernel, leaks_nothing

FASTER_THAN_TORCHRUN, FASTER_THAN_ACCELERATE = 75, 1
OWN_GROUP = f"dist.init_process_group('gloo'); {WORK}; dist.destroy_process_group()"
OURS = f"%%torchrun -n 4 --device cpu\n{WORK}"
TORCHRUN = (
    f"!{sys.executable} -m torch.distributed.run --nproc-per-node 4 --rdzv-backend c10d "
    "--rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 job.py\nassert _exit_code == 0"
)
ACCELERATE_SETUP = f"""{IMPORTS}
import socket
from accelerate import notebook_launcher
def job():
    {OWN_GROUP}
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])
"""
ACCELERATE = "notebook_launcher(job, num_processes=4, use_port=free_port())"


def time_accelerate(folder: Path, cells: int, attempts: int = 3) -> list[float]:
    """Time `notebook_launcher`, retrying after a hang.

    It forks the multithreaded kernel, so a child occasionally deadlocks on an inherited lock.
    """
    with kernel(folder) as (run, _):
        run(ACCELERATE_SETUP)
        try:
            return [run(ACCELERATE) for _ in range(1 + cells)][1:]
        except TimeoutError:
            if attempts == 1:
                raise
    print("notebook_launcher hung. Its cells are timed again in a new kernel.")
    return time_accelerate(folder, cells, attempts - 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="of 1 !torchrun and 10 of the others")
    parser.add_argument("--cells", type=int, default=500, help="for the test of leaks")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "job.py").write_text(IMPORTS + OWN_GROUP)
        run, process = stack.enter_context(kernel(folder))
        loading = run("%load_ext labsupport")
        first = run(IMPORTS) + run(OURS)
        other, _ = stack.enter_context(kernel(folder))
        times: dict[str, list[float]] = {"%%torchrun": [], "!torchrun": [], "accelerate": []}
        for _ in range(arguments.rounds):
            times["!torchrun"].append(other(TORCHRUN))
            times["%%torchrun"] += [run(OURS) for _ in range(10)]
            times["accelerate"] += time_accelerate(folder, 10)
        met = leaks_nothing(run, OURS, arguments.cells, process, folder)

    print(f"%load_ext {loading:.2f} s; importing torch and the first cell {first:.1f} s")
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    print(f"{'%%torchrun':<12}{medians['%%torchrun']:7.3f} s")
    for name, target in (
        ("!torchrun", FASTER_THAN_TORCHRUN),
        ("accelerate", FASTER_THAN_ACCELERATE),
    ):
        ratio = medians[name] / medians["%%torchrun"]
        met &= ratio >= target
        print(f"{name:<12}{medians[name]:7.3f} s  {ratio:5.1f} times as long (target: {target})")
    print("targets met" if met else "TARGET MISSED")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
