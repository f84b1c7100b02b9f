"""JupyterHub for the course: Unix passwords, and a server of their own for each student.

Leave this file as it is. A machine's own configuration loads it and then overrides what it must,
as local_config.py does. docs/hub.md has the steps.
"""

import os
import pwd
import sys
from pathlib import Path

from jupyterhub.spawner import Spawner

c = get_config()  # noqa: F821 (JupyterHub provides it)
deploy = Path(__file__).resolve().parent
# The environment's own programs come first: the proxy for the hub, and torchrun for the labs.
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

# Passwords must not cross a network unencrypted, so a public address comes with a certificate.
c.JupyterHub.bind_url = "http://127.0.0.1:8000"

c.JupyterHub.authenticator_class = "pam"
c.PAMAuthenticator.allowed_groups = {"labs-students", "labs-staff"}
c.PAMAuthenticator.admin_groups = {"labs-staff"}
c.Authenticator.allow_existing_users = False  # Leaving the group ends access.
c.Authenticator.delete_invalid_users = True  # A deleted account must not trouble the hub's start.


def require_member(spawner: Spawner) -> None:
    """The admin page can start a server under any name, and a login outlives a membership."""
    name = spawner.user.name
    if pwd.getpwnam(name).pw_uid == 0 or not spawner.authenticator.check_allowed_groups(name):
        raise PermissionError(f"{name} is not a member of this course.")


c.JupyterHub.spawner_class = "localprocess"
c.Spawner.pre_spawn_hook = require_member
c.Spawner.cmd = [sys.executable, str(deploy / "start_server.py")]
c.Spawner.environment = {
    "JUPYTER_CONFIG_PATH": str(deploy / "jupyter"),
    "PYTHONSTARTUP": str(deploy / "kernel_startup.py"),
}
# A whole class logs in within a minute.
c.Spawner.start_timeout = c.Spawner.http_timeout = 300

# The labs must see the same GPUs, limits, NCCL settings and model cache as the hub was given.
# The hub's own access token for Hugging Face is not for students.
passed_on = ("CUDA_VISIBLE_DEVICES", "LABSUPPORT_CONFIG", "LD_LIBRARY_PATH")
for name, value in os.environ.items():
    is_setting = name.startswith(("NCCL_", "TORCH_NCCL_", "HF_")) and "TOKEN" not in name.split("_")
    if name in passed_on or is_setting:
        c.Spawner.environment[name] = value
