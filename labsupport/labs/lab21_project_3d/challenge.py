"""The problem that lab 21 scores: one model on four nodes with two GPUs each."""

from dataclasses import replace

from labsupport.checks.scoring import Challenge, Target
from labsupport.specs import TINY, Cluster

CHALLENGE = Challenge(
    replace(TINY, tied=True),
    ranks=8,
    global_batch=8,
    seq_len=64,
    cluster=Cluster.preset("teaching"),
    medals={
        "gold": Target(0.0141, 7_400_000),
        "silver": Target(0.015, 10_000_000),
        "bronze": Target(0.017, 12_000_000),
    },
)
