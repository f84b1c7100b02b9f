"""Lab 22: the student's framework with data, pipeline, expert, context and tensor parallelism.

Exports the challenge, the given helpers, and the earlier labs' reference answers that the notebook
uses. `load_answers` replaces those with the student's own.
"""

from labsupport.checks.one_device import train_alone
from labsupport.labs.lab04_data_parallel.answers import deal_batch
from labsupport.labs.lab08_tensor_parallel.answers import parallel_cross_entropy
from labsupport.labs.lab09_sequence_parallel.answers import GatherTokens
from labsupport.labs.lab12_ring_attention.answers import (
    ring_attention_backward,
    ring_attention_forward,
    zigzag_positions,
)
from labsupport.labs.lab13_expert_parallel.answers import (
    balance_loss,
    combine,
    dispatch,
    route_tokens,
)
from labsupport.labs.lab14_composition.answers import (
    gradient_axes,
    grid_gradient_norm,
    grid_group,
    grid_lines,
)
from labsupport.labs.lab14_composition.mesh import coordinates
from labsupport.labs.lab20_project_data_parallel.answers import make_strategy
from labsupport.labs.lab21_project_3d.answers import (
    make_schedule,
    run_schedule,
    split_backward,
    tensor_parallel_stage,
)
from labsupport.labs.lab22_project_5d.challenge import CHALLENGE
from labsupport.model.mlp import MixtureOfExperts

__all__ = [
    "CHALLENGE",
    "GatherTokens",
    "MixtureOfExperts",
    "balance_loss",
    "combine",
    "coordinates",
    "deal_batch",
    "dispatch",
    "gradient_axes",
    "grid_gradient_norm",
    "grid_group",
    "grid_lines",
    "make_schedule",
    "make_strategy",
    "parallel_cross_entropy",
    "ring_attention_backward",
    "ring_attention_forward",
    "route_tokens",
    "run_schedule",
    "split_backward",
    "tensor_parallel_stage",
    "train_alone",
    "zigzag_positions",
]
