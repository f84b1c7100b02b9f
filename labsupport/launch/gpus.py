"""Which of this machine's GPUs the installed torch can run on, and why it cannot use the others.

The driver lists a GPU even if it is too old for this torch, or if torch has no kernels for it.
Finding that out starts CUDA, after which a process cannot fork, so a child process does it. The
child only reads properties: it opens no context, and takes no GPU from another run.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from dataclasses import asdict, dataclass
from functools import cache

from labsupport.launch.engines import child_environment, import_settings
from labsupport.launch.errors import LaunchError

PROBE_SECONDS = 300  # Importing torch from a network file system can take minutes.
CUDA_12_INDEX = "https://download.pytorch.org/whl/cu126"


@dataclass(frozen=True)
class Card:
    uuid: str
    name: str
    memory_bytes: int
    capability: tuple[int, int]
    """CUDA's compute capability, such as (9, 0) for an H100."""


@dataclass(frozen=True)
class Survey:
    usable: tuple[Card, ...] = ()
    unusable: tuple[Card, ...] = ()
    problem: str = ""
    """Why some or all of the GPUs that the driver lists cannot be used."""
    fix: str = ""
    mig: bool = False
    """Whether CUDA shows a slice of a GPU. It can run a single rank, but NCCL cannot join two."""


def survey() -> Survey:
    """The GPUs that ranks started from this process would see."""
    import torch

    if not (torch.distributed.is_nccl_available() and torch.cuda.device_count()):
        return Survey()
    return _ask_child(tuple(import_settings().items()))


@cache
def _ask_child(settings: object) -> Survey:
    """`settings` only keys the cache: CUDA_VISIBLE_DEVICES, say, changes the answer."""
    command = [sys.executable, "-P", "-m", __spec__.name]
    try:
        child = subprocess.run(
            command, env=child_environment(), capture_output=True, timeout=PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise LaunchError(
            f"CUDA did not answer in {PROBE_SECONDS} s.\n"
            "  Check the driver with nvidia-smi, or use --device cpu."
        ) from None
    if child.returncode:
        problem = f"CUDA crashed as it started, with status {child.returncode}"
        return Survey(problem=problem, fix="Check the driver with nvidia-smi.")
    fields = json.loads(child.stdout.splitlines()[-1])
    for kind in ("usable", "unusable"):
        cards = (card | {"capability": tuple(card["capability"])} for card in fields[kind])
        fields[kind] = tuple(Card(**card) for card in cards)
    return Survey(**fields)


def probe() -> Survey:
    """Start CUDA in this process, and compare each GPU with what torch was built for."""
    import torch

    version = torch.__version__.partition("+")[0]
    older_build = f"pip install --force-reinstall torch=={version} --index-url {CUDA_12_INDEX}"
    try:
        torch.cuda.init()
        # Not `device_count()`, which may count whole cards where CUDA sees slices.
        found = map(torch.cuda.get_device_properties, range(torch._C._cuda_getDeviceCount()))
        cards = [Card(f"GPU-{p.uuid}", p.name, p.total_memory, (p.major, p.minor)) for p in found]
    except Exception as error:
        if re.search("too old|insufficient", str(error)):
            return Survey(
                problem=f"the NVIDIA driver is too old for this torch's CUDA {torch.version.cuda}",
                fix=f"Update the driver, or install a CUDA 12 build: {older_build}",
            )
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        return Survey(
            problem=f"CUDA does not start: {reason}",
            fix="Check nvidia-smi: a GPU in MIG mode, or a driver that needs a reboot, does this.",
        )
    named = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if named.startswith("MIG-") or any("MIG" in card.name.split() for card in cards):
        return Survey(
            problem="the GPU is split into MIG slices, which NCCL does not support",
            fix="Name whole GPUs in CUDA_VISIBLE_DEVICES, or have MIG turned off.",
            mig=True,
        )
    built_for = [] if torch.version.hip else torch.cuda.get_arch_list()
    usable = tuple(card for card in cards if has_kernels(built_for, card.capability))
    if not (unusable := tuple(card for card in cards if card not in usable)):
        return Survey(usable)
    name, (major, minor) = unusable[0].name, unusable[0].capability
    too_old = all(_capability(arch) > (major, minor) for arch in built_for)
    return Survey(
        usable,
        unusable,
        f"this torch has no kernels for the {name} (sm_{major}{minor})",
        f"Install a CUDA 12 build: {older_build}" if too_old else "Install a newer torch.",
    )


def has_kernels(built_for: list[str], capability: tuple[int, int]) -> bool:
    """Whether code for one of these architectures, such as `sm_80`, runs on such a GPU.

    Machine code (`sm`) runs on later GPUs of the same major version, and PTX (`compute`) on all
    later ones. Code marked `a` runs on its own version alone. An empty list rules nothing out.
    """

    def runs(arch: str) -> bool:
        target = _capability(arch)
        if arch.endswith("a"):
            return target == capability
        return target <= capability and (arch.startswith("compute") or target[0] == capability[0])

    return not built_for or any(map(runs, built_for))


def _capability(arch: str) -> tuple[int, int]:
    return divmod(int(re.sub(r"\D", "", arch)), 10)


if __name__ == "__main__":
    print("\n" + json.dumps(asdict(probe())))
