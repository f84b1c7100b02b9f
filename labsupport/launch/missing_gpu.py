"""Recognising an error that means "there is no GPU" in a run on the CPU, and saying what to do.

PyTorch raises many different errors for this, depending on the call and on how it was built.
"""

import re
import sys
from pathlib import Path
from traceback import FrameSummary, extract_tb

_LAUNCH = Path(__file__).parent
_GPU_MODULE = re.compile(r"/torch/(cuda|accelerator)/")
_NO_GPU = re.compile(
    # A build without CUDA
    r"not compiled with CUDA|without ATen_cuda|not linked with support for cuda"
    r"|instantiate dummy base class|have NCCL built in|'torch\._C' has no attribute '_cuda_"
    # A build with CUDA, whose GPUs are hidden, absent or without a usable driver
    r"|No CUDA GPUs are available|no CUDA-capable device|no NVIDIA driver|no GPUs found"
    r"|NVIDIA driver on your system is too old|CUDA driver (version is insuff|initialization fail)"
    r"|CUDA unknown error|Unexpected error from cudaGetDeviceCount"
    # Either build
    r"|Cannot access accelerator device|deserialize object on (a )?CUDA device"
    r"|device_ids and output_device arguments only work|FSDP needs a non-CPU"
)
# Errors that the user's own line raises. They are kept, because a missing GPU is only likely.
_SUSPECT_LINES: dict[type[BaseException], str] = {
    ZeroDivisionError: r"(%|/) *[\w.]*(device_count|gpus?\b)",
    AssertionError: r"cuda\.is_available\(|device_count\(|\.is_cuda\b",
    AttributeError: r"current_accelerator\(\)\.",
}
# The first pattern that matches the error's message, or the line of code, selects the fix.
_FIXES = {
    r"device_ids and output_device": "Remove `device_ids` and `output_device`. DDP needs neither.",
    r"FSDP needs": "Pass `device_id=device` to FSDP.",
    r"NCCL": "Remove the backend argument, so that the group uses the run's backend.",
    r"deserialize": "Pass `map_location=device` to torch.load.",
    r"pin_memory\(": "Pin memory only `if torch.cuda.is_available()`.",
    r"set_device(_index)?\(": "Remove the call, or put it under `if torch.cuda.is_available():`.",
    r"\b(cuda|accelerator)\.[\w.]+\(": "Put the line under `if torch.cuda.is_available():`.",
}
_USE_DEVICE = 'Write `device` in place of "cuda" or a GPU\'s number, as in x.to(device).'
# How to get `device`, by the file that runs the program.
_DEVICE = {
    "cell.py": "The cell is given `device`, which is this rank's GPU or the CPU. Do not assign it.",
    "script_file.py": 'Define it as torch.device(f"cuda:{local_rank}" if torch.cuda.is_available() '
    'else "cpu").',
    "rank.py": "labsupport.launch.current_device() returns it: this rank's GPU, or the CPU.",
}


def explain(error: BaseException, line: str, summary: list[str]) -> list[str]:
    """The lines to show for `error`: a hint if it is due to a missing GPU, or else `summary`.

    `line` is the user's line of code that failed.
    """
    world = sys.modules.get("labsupport.launch.world")
    if world is None or world._device is None or world._device.type != "cpu":
        return summary
    frames = extract_tb(error.__traceback__)
    if (runner := _runner(frames)) is None:
        return summary
    if _GPU_MODULE.search(frames[-1].filename) or _NO_GPU.search(str(error)):
        lines = ["This line needs a GPU, but this run is on the CPU."]
    elif (suspect := _SUSPECT_LINES.get(type(error))) and re.search(suspect, line):
        lines = [*summary, "This run is on the CPU, so its ranks see no GPU."]
    else:
        return summary
    lines += [fix for cause, fix in _FIXES.items() if re.search(cause, f"{error}\n{line}")][:1]
    lines += [_USE_DEVICE, _DEVICE[runner]]
    if not world.is_dry_run():
        option = 'device="cuda"' if runner == "rank.py" else "--device cuda"
        lines.append(f"Or pass {option}, on a machine with one GPU per rank.")
    return lines


def _runner(frames: list[FrameSummary]) -> str | None:
    """The key in `_DEVICE` of the file that called the user's code.

    It is None for a check or an experiment, whose device the student does not choose.
    """
    runner = None
    for frame in frames:
        path = Path(frame.filename)
        if path.parent != _LAUNCH:
            return None if path.is_relative_to(_LAUNCH.parent) else runner
        if path.name in _DEVICE:
            runner = path.name
    return None
