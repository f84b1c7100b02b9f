"""The scored challenge of lab 20: choose a ZeRO stage and a micro-batch size for four ranks."""

from dataclasses import replace

from labsupport.checks.scoring import Challenge, Target
from labsupport.specs import TINY, Cluster

CHALLENGE = Challenge(
    config=replace(TINY, layers=3),
    ranks=4,
    global_batch=24,
    seq_len=32,
    cluster=Cluster.preset("teaching"),
    medals={
        "gold": Target(0.1, 16_000_000),
        "silver": Target(0.1, 18_000_000),
        "bronze": Target(0.2, 24_000_000),
    },
)
