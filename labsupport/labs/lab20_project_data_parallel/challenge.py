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
        "gold": Target(0.0382, 16_750_000),
        "silver": Target(0.05, 19_000_000),
        "bronze": Target(0.062, 23_000_000),
    },
)
