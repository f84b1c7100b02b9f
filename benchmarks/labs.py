"""Each lab from top to bottom, in a fresh kernel: its seconds, and its processes' peak memory.

The labs run with their answers pasted in, so that every check runs too. Memory is that of the
kernel and all that it starts. A page that several of them share counts once.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import nbformat
import psutil

from labsupport.course.build import _Client
from labsupport.course.editions import solved_edition
from labsupport.course.selftest.cells import labs_in_order
from labsupport.specs import SpecError

MAX_SECONDS, MAX_MEAN_SECONDS, MAX_GB = 90, 35, 8
SAMPLE_SECONDS = 0.25  # a sample walks every page table, so more of them would slow the lab


def held_bytes() -> int:
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):  # it ended in the meantime
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.rss)  # only Linux apportions shared pages
    return total


def run(lab: Path) -> tuple[float, float]:
    """Its seconds, from the kernel's start to its end, and its peak in GB."""
    notebook, peak = solved_edition(nbformat.read(lab, 4)), 0
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        client = _Client(notebook, timeout=600, resources={"metadata": {"path": folder}})
        client.extra_arguments = ["--IPKernelApp.log_level=ERROR"]  # or warnings break up the table
        start = time.perf_counter()
        running = pool.submit(client.execute)
        while wait([running], SAMPLE_SECONDS).not_done:
            peak = max(peak, held_bytes())
        running.result()
        return time.perf_counter() - start, peak / 1e9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labs", nargs="*", help="such as 4 or 00-05; by default, all")
    wanted = parser.parse_args().labs
    try:
        labs = sorted(labs_in_order(wanted))
    except SpecError as error:
        parser.error(str(error))
    # Cells such as `!torchrun` must find this environment's programs.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    print(f"| Lab | Seconds | Peak, GB | Under {MAX_SECONDS} s and {MAX_GB} GB |\n{'| --- ' * 4}|")
    times, met = [], []
    for lab in labs:
        seconds, peak = run(lab)
        times.append(seconds)
        met.append(seconds < MAX_SECONDS and peak <= MAX_GB)
        print(f"| {lab.stem} | {seconds:.0f} | {peak:.1f} | {_verdict(met[-1])} |", flush=True)
    if not wanted:
        met.append((mean := statistics.mean(times)) <= MAX_MEAN_SECONDS)
        print(f"\nThe mean is {mean:.0f} s (target: {MAX_MEAN_SECONDS}): {_verdict(met[-1])}")
    return int(not all(met))


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"


if __name__ == "__main__":
    sys.exit(main())
