"""Create .venv and install the course into it, with the build of torch that suits this machine.

The Makefile runs this with the system's Python, so it uses the standard library alone.
"""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
from pathlib import Path

TORCH = "2.13.0"
INDEX = "https://download.pytorch.org/whl"
# That version's CUDA builds, best first: the oldest driver, and the range of compute capabilities.
# The ranges follow PYTORCH_RELEASES_CODE_CC in torch/cuda/__init__.py.
CUDA_BUILDS = {"cu130": (580, 7.5, 12.9), "cu126": (525, 5.0, 9.9), "cu129": (525, 7.5, 12.9)}
ON_PYPI = "cu130"
ROOT = Path(__file__).resolve().parents[1]
PYTHON = ROOT / ".venv" / "bin" / "python"


def succeeds(*command: object, quiet: bool = False) -> bool:
    return subprocess.run([str(part) for part in command], capture_output=quiet).returncode == 0


def pip_install(*arguments: object, quiet: bool = False) -> bool:
    return succeeds(PYTHON, "-m", "pip", "install", *arguments, quiet=quiet)


def nvidia_gpus() -> list[tuple[int, float]]:
    """Each GPU's major driver version and compute capability. An old driver reports 0 for it."""
    for fields in ("driver_version,compute_cap", "driver_version"):
        command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
        answer = subprocess.run(command, capture_output=True, text=True).stdout
        if rows := re.findall(r"(?m)^(\d+)\.[\d.]+(?:, (\d+\.\d+))?", answer):
            return [(int(driver), float(capability or 0)) for driver, capability in rows]
    return []


def choose_build(gpus: list[tuple[int, float]]) -> str:
    """The build of torch that runs on the most GPUs, or "cpu" if none runs on any."""

    def usable(build: str) -> int:
        oldest_driver, lowest, highest = CUDA_BUILDS[build]
        return sum(driver >= oldest_driver and lowest <= card <= highest for driver, card in gpus)

    best = max(CUDA_BUILDS, key=usable)
    return best if usable(best) else "cpu"


def install_torch() -> bool:
    if succeeds(PYTHON, "-m", "pip", "show", "torch", quiet=True):
        return True
    gpus = nvidia_gpus() if shutil.which("nvidia-smi") else []
    build = choose_build(gpus)
    if build == ON_PYPI or sys.platform == "darwin":
        return pip_install(f"torch=={TORCH}")
    if build != "cpu":
        print(f"This driver and these GPUs need torch's {build} build.", flush=True)
        return pip_install("-i", f"{INDEX}/{build}", f"torch=={TORCH}+{build}")
    if gpus:
        print(
            f"No build of torch {TORCH} runs on these GPUs with driver {gpus[0][0]}, so the labs "
            "will use the CPU. It needs driver 525 or later, and compute capability 5.0 or more.",
            flush=True,
        )
    # On Linux, PyPI's torch is a CUDA build of several GB. Take a CPU wheel that pip already
    # holds, if there is one, or else the one from PyTorch's own index.
    cpu = ("--no-deps", f"torch=={TORCH}+cpu")
    return pip_install("--no-index", *cpu, quiet=True) or pip_install("-i", f"{INDEX}/cpu", *cpu)


def main(extras: str = "") -> None:
    if sys.platform == "win32":
        sys.exit("The labs need Linux or macOS. On Windows, run them in WSL: `wsl --install`.")
    if sys.version_info < (3, 11):  # noqa: UP036 (the system's Python may be older)
        sys.exit("The labs need Python 3.11 or later. Name one: make PYTHON=python3.12 lab")
    ready = PYTHON.exists() and succeeds(PYTHON, "-m", "pip", "--version", quiet=True)
    if not ready and not succeeds(sys.executable, "-m", "venv", ROOT / ".venv"):
        sys.exit("Could not create .venv. On Debian and Ubuntu, install python3-venv first.")
    print("Installing the course into .venv. The first time takes a few minutes.", flush=True)
    if not (install_torch() and pip_install("--quiet", "--editable", f"{ROOT}{extras}")):
        sys.exit("The installation failed. pip's message is above.")


if __name__ == "__main__":
    main(*sys.argv[1:])
