"""The instructor's settings for a shared machine. Without a settings file, there are no limits."""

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
# For each key, a validator and a description of the valid values. The validators use `type` because
# `isinstance` would accept true and false as integers.
KEYS = {
    "version": (
        lambda v: type(v) is int and v == VERSION,
        f"{VERSION}, the version that this labsupport reads",
    ),
    "max_gpus": (lambda v: type(v) is int and v >= 0, "a whole number, such as 4"),
    **dict.fromkeys(
        ("max_minutes", "session_idle_minutes"),
        (lambda v: type(v) in (int, float) and 0 < v < math.inf, "a number above zero, such as 10"),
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
    # /dev exists on every machine and every user can open it. Leases write nothing to it.
    lease_folder: Path = Path("/dev")
    source: Path | None = None
    """The file that the settings were read from, if there is one."""
    cpu_when_busy: bool = False
    """Whether a run that measures nothing uses the CPU instead of waiting for GPUs."""
    session_idle_minutes: float = 5
    """How long a session on a shared machine stays open after its latest cell."""

    @property
    def shared(self) -> bool:
        """Whether several users share this machine, which is assumed if it has a settings file."""
        return self.source is not None

    def allows(self, gpus: int) -> bool:
        return self.max_gpus is None or gpus <= self.max_gpus

    @property
    def max_seconds(self) -> float | None:
        return None if self.max_minutes is None else 60 * self.max_minutes


def load_settings() -> Settings:
    """Read the settings. They are not cached, so an edit applies to every student's next run."""
    named = os.environ.get(VARIABLE)
    path = Path(named or FILE)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not named:
            return Settings()
        raise _settings_error(
            path, f"{error.strerror}. Every user must be able to read it"
        ) from None
    values = _parse(path, content)
    values.pop("version", None)
    if "lease_folder" in values:
        values["lease_folder"] = Path(values["lease_folder"])
    return Settings(**values, source=path)


def _parse(path: Path, content: bytes) -> dict[str, Any]:
    if len(content) > MAX_BYTES:
        raise _settings_error(path, f"it is larger than {MAX_BYTES // 1024} KB")
    try:
        values = tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise _settings_error(path, "it is not saved as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise _settings_error(
            path, f"{error}. The file must be TOML, with lines such as max_gpus = 4"
        ) from None
    for key, value in values.items():
        if key not in KEYS:
            raise _settings_error(
                path, f"there is no setting {key!r}. The settings are {', '.join(KEYS)}"
            )
        is_valid, wanted = KEYS[key]
        if not is_valid(value):
            raise _settings_error(path, f"{key} must be {wanted}, not {value!r}")
    return values


def _settings_error(path: Path, reason: str) -> LaunchError:
    return LaunchError(
        f"The settings in {path} cannot be used: {reason}.\n"
        "  Ask this machine's administrator to fix that file."
    )
