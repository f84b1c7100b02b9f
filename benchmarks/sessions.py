"""The latency of a trivial cell in a session of 4 ranks, against ipyparallel's `%%px`.

Both keep their processes between cells, and both do one all-reduce with Gloo. Each is timed from
the request to a real kernel until its reply, in alternating rounds. Then 500 more cells run in the
session, which must not leak resources.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
from pathlib import Path

from _kernel import IMPORTS, WORK, kernel, leaks_nothing

SESSION = "%%torchrun -n 4 --device cpu --session s"
# PyTorch keeps this many calls. Until that buffer is full, its growth looks like a leak.
FLIGHT_RECORDER_CALLS = 2000
CELLS = {"%%torchrun": f"{SESSION}\n{WORK}", "%%px": f"%%px\n{WORK}"}
START_ENGINES = """import os, ipyparallel
os.environ["IPYTHONDIR"] = os.getcwd()
cluster = ipyparallel.Cluster(n=4, profile_dir=os.getcwd())
client = cluster.start_and_connect_sync(activate=True)
client[:].scatter("rank", range(4), flatten=True, block=True)"""
JOIN_ENGINES = f"""%%px
{IMPORTS}torch.set_num_threads(1)
dist.init_process_group("gloo", store=dist.FileStore("store", 4), rank=rank, world_size=4)"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="of 20 cells of each kind")
    parser.add_argument("--cells", type=int, default=500, help="for the test of leaks")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ours, process = stack.enter_context(kernel(folder))
        for cell in ("%load_ext labsupport", IMPORTS, CELLS["%%torchrun"]):
            ours(cell)
        ours("%%torchrun -n 1 --device cpu\npass")  # The spare fork server has then warmed up.
        theirs, _ = stack.enter_context(kernel(folder))
        theirs(START_ENGINES)
        stack.callback(theirs, "cluster.stop_cluster_sync()")
        theirs(JOIN_ENGINES)
        times: dict[str, list[float]] = {name: [] for name in CELLS}
        for _ in range(arguments.rounds):
            for run, (name, cell) in zip((ours, theirs), CELLS.items(), strict=True):
                times[name] += [run(cell) for _ in range(20)]
        ours(f"{SESSION}\nfor _ in range({FLIGHT_RECORDER_CALLS}): dist.all_reduce(x)")
        met = leaks_nothing(ours, CELLS["%%torchrun"], arguments.cells, process, folder)

    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    for name, seconds in medians.items():
        print(f"{name:<12}{1000 * seconds:7.1f} ms")
    ratio = medians["%%torchrun"] / medians["%%px"]
    print(f"a session's cell takes {ratio:.2f} times as long (target: at most 1)")
    met &= ratio <= 1
    print("targets met" if met else "TARGET MISSED")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
