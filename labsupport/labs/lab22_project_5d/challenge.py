"""The open problem of lab 22: the fastest step of a model with experts, under a memory cap."""

from labsupport.checks.scoring import Challenge, Target
from labsupport.specs import Cluster, ModelConfig

_MEMORY_CAP = 22_000_000

CHALLENGE = Challenge(
    ModelConfig(
        vocab=256, width=128, layers=2, heads=4, kv_heads=4, head_dim=32, mlp_width=256, experts=4
    ),
    ranks=4,
    global_batch=8,
    seq_len=128,
    cluster=Cluster.preset("teaching"),
    medals={
        "gold": Target(0.0218, _MEMORY_CAP),
        "silver": Target(0.024, _MEMORY_CAP),
        "bronze": Target(0.028, _MEMORY_CAP),
    },
)
