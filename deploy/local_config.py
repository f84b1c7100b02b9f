"""This machine's hub. Copy it to /etc/labsupport-hub.py, where a course update leaves it alone."""

c = get_config()  # noqa: F821 (JupyterHub provides both)
load_subconfig("/opt/labs/deploy/jupyterhub_config.py")  # noqa: F821

# As it stands, the hub listens on 127.0.0.1:8000, for an SSH tunnel or a reverse proxy that ends
# TLS. To serve the network directly, give it a certificate:
# c.JupyterHub.bind_url = "https://:443"
# c.JupyterHub.ssl_cert = "/etc/ssl/certs/labs.pem"
# c.JupyterHub.ssl_key = "/etc/ssl/private/labs.key"

# To give every student an NCCL setting, such as one that `labsupport doctor` asks for:
# c.Spawner.environment["NCCL_P2P_DISABLE"] = "1"

# To keep some GPUs for other work:
# c.Spawner.environment["CUDA_VISIBLE_DEVICES"] = "0,1,2,3"
