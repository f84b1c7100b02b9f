"""Lab 20: a data-parallel training framework from the answers of labs 04 to 06.

This package exports the reference answers of those labs, which `load_answers` replaces with the
student's own, and the lab's challenge.
"""

from labsupport.checks.one_device import train_alone
from labsupport.labs.lab04_data_parallel.answers import BucketedDDP, average_gradients, deal_batch
from labsupport.labs.lab05_zero_1_2.answers import (
    clip_sharded_gradients,
    master_chunks,
    zero1_step,
    zero2_step,
)
from labsupport.labs.lab06_zero_3.answers import Zero3Unit, prefetch
from labsupport.labs.lab20_project_data_parallel.challenge import CHALLENGE

__all__ = [
    "CHALLENGE",
    "BucketedDDP",
    "Zero3Unit",
    "average_gradients",
    "clip_sharded_gradients",
    "deal_batch",
    "master_chunks",
    "prefetch",
    "train_alone",
    "zero1_step",
    "zero2_step",
]
