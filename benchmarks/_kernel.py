"""A real kernel for the benchmarks that time cells, and a test of what its cells leak."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
from jupyter_client.manager import KernelManager

PATIENCE = 60  # seconds for one cell
MAX_GROWTH_MB = 10
IMPORTS = "import torch\nimport torch.distributed as dist\n"
WORK = "x = torch.ones(1); dist.all_reduce(x); assert x == 4"


@contextlib.contextmanager
def kernel(folder: Path) -> Iterator[tuple[Callable[[str], float], psutil.Process]]:
    """Start a kernel. Yield a function that runs and times a cell, and the kernel's process."""
    manager = KernelManager()
    manager.kernel_spec.argv[0] = sys.executable
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environ = {**os.environ, "TMPDIR": str(folder), "GLOO_SOCKET_IFNAME": loopback}
    manager.start_kernel(cwd=folder, env=environ)
    client = manager.client()
    client.start_channels()

    def run(code: str) -> float:
        start = time.perf_counter()
        reply = client.execute_interactive(code, timeout=PATIENCE, output_hook=lambda message: None)
        if reply["content"]["status"] != "ok":
            raise RuntimeError(f"{code}\n{reply['content']['evalue']}")
        return time.perf_counter() - start

    try:
        client.wait_for_ready(120)
        yield run, psutil.Process(manager.provisioner.pid)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def footprint(process: psutil.Process, folder: Path) -> dict[str, float]:
    family = [process, *process.children(recursive=True)]
    return {
        "processes": len(family),
        "threads": sum(each.num_threads() for each in family),
        "descriptors": sum(each.num_fds() for each in family),
        "job folders": len(list(folder.glob("labsupport-*"))),
        "MB": sum(each.memory_info().rss for each in family) / 1e6,
    }


def leaks_nothing(
    run: Callable[[str], float], cell: str, repeats: int, process: psutil.Process, folder: Path
) -> bool:
    """Run a cell many times, and print how the kernel and all its descendants have grown."""
    before = footprint(process, folder)
    for _ in range(repeats):
        run(cell)
    growth = {name: now - before[name] for name, now in footprint(process, folder).items()}
    changes = ", ".join(f"{round(change, 1):+g} {name}" for name, change in growth.items())
    print(f"after {repeats} cells: {changes}")
    return growth.pop("MB") <= MAX_GROWTH_MB and max(growth.values()) <= 0
