"""Whether a run needs GPUs, or would give the same answer on the CPU.

On a busy machine only the first kind has to queue. The run's own code decides: the cell, and the
notebook's functions that it uses. `--wait-for-gpus` covers what this cannot see.
"""

import dis
from collections.abc import Iterable
from itertools import pairwise
from types import CodeType

# Clocks, the profiler, the labs' size for a timed run, and CUDA itself.
NAMES = {"time_it", "perf_counter", "perf_counter_ns", "monotonic", "timeit", "profile", "lab_size"}
ATTRIBUTES = {"time", "time_ns", "cuda", "accelerator", "pin_memory"}
TEXT_PREFIXES = ("cuda", "nccl")


def needs_gpus(code: Iterable[CodeType]) -> bool:
    """Whether this code, or any code defined inside it, reads a clock or asks for CUDA."""
    return any(_is_sign(*pair) for each in code for pair in pairwise(dis.get_instructions(each)))


def _is_sign(instruction: dis.Instruction, following: dis.Instruction) -> bool:
    value, operation = instruction.argval, instruction.opname
    if isinstance(value, CodeType):
        return needs_gpus([value])
    if not isinstance(value, str):
        return False
    if operation == "LOAD_CONST":  # Code that tests `device.type == "cuda"` can do without.
        return value.lower().startswith(TEXT_PREFIXES) and following.opname != "COMPARE_OP"
    if operation in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
        return value in NAMES or value in ATTRIBUTES
    return operation.startswith("LOAD_") and value in NAMES
