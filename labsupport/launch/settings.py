"""The instructor's settings for a shared machine. A machine without the file has no limits."""

from __future__ import annotations

import math
import os
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labsupport.launch.errors import LaunchError

FILE = Path("/etc/labsupport.toml")
VARIABLE = "LABSUPPORT_CONFIG"
VERSION = 1
MAX_BYTES = 65_536
# Each key: whether a value will do, and what will. `type` keeps true and false out.
KEYS = {
    "version": (lambda v: type(v) is int and v == VERSION, f"{VERSION}, which this course reads"),
    "max_gpus": (lambda v: type(v) is int and v >= 0, "a whole number, such as 4"),
    "max_minutes": (
        lambda v: type(v) in (int, float) and 0 < v < math.inf,
        "a number above zero, such as 10",
    ),
    "cpu_when_busy": (lambda v: type(v) is bool, "true or false, without quotes"),
    "lease_folder": (
        lambda v: type(v) is str and v.startswith("/") and "\0" not in v,
        'a full path, such as "/run/labsupport"',
    ),
}


@dataclass(frozen=True)
class Settings:
    max_gpus: int | None = None
    max_minutes: float | None = None
    # Every machine has this folder, every user can open it, and leases write nothing in it.
    lease_folder: Path = Path("/dev")
    source: Path | None = None
    """The file that these came from."""
    cpu_when_busy: bool = False
    """Whether a run that measures nothing takes the CPU instead of waiting for GPUs."""

    @property
    def shared(self) -> bool:
        """A machine without the file is taken to be one person's own."""
        return self.source is not None

    def allows(self, gpus: int) -> bool:
        return self.max_gpus is None or gpus <= self.max_gpus

    @property
    def max_seconds(self) -> float | None:
        return None if self.max_minutes is None else 60 * self.max_minutes


def load_settings() -> Settings:
    """Read the file afresh, so that an edit applies to the next run of every student."""
    named = os.environ.get(VARIABLE)
    path = Path(named or FILE)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not named:
            return Settings()
        raise _refusal(path, f"{error.strerror}. Every user must be able to read it") from None
    values = _parse(path, content)
    values.pop("version", None)
    if "lease_folder" in values:
        values["lease_folder"] = Path(values["lease_folder"])
    return Settings(**values, source=path)


def _parse(path: Path, content: bytes) -> dict[str, Any]:
    if len(content) > MAX_BYTES:
        raise _refusal(path, f"it is larger than {MAX_BYTES // 1024} KB")
    try:
        values = tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise _refusal(path, "it is not saved as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise _refusal(path, f"{error}. It is TOML, with lines such as max_gpus = 4") from None
    for key, value in values.items():
        if key not in KEYS:
            raise _refusal(path, f"there is no setting {key!r}, only {', '.join(KEYS)}")
        will_do, wanted = KEYS[key]
        if not will_do(value):
            raise _refusal(path, f"{key} must be {wanted}, not {value!r}")
    return values


def _refusal(path: Path, reason: str) -> LaunchError:
    return LaunchError(
        f"The settings in {path} cannot be used: {reason}.\n"
        "  Whoever looks after this machine must fix that file."
    )
