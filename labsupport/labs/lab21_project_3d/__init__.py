"""Lab 21: a framework with data, tensor and pipeline parallelism, from the student's answers.

Exports the device mesh, the challenge, and the reference answers of earlier labs. In the notebook,
`load_answers` replaces those answers with the student's own.
"""

from labsupport.labs.lab04_data_parallel.answers import deal_batch
from labsupport.labs.lab08_tensor_parallel.answers import (
    CopyToGroup,
    ParallelEmbedding,
    SumOverGroup,
    my_part,
    parallel_cross_entropy,
)
from labsupport.labs.lab09_sequence_parallel.answers import GatherTokens, ScatterTokens, cut_weights
from labsupport.labs.lab10_pipelines.answers import gpipe_schedule, one_f_one_b_schedule
from labsupport.labs.lab11_zero_bubble.answers import (
    Postponed,
    SplitLinear,
    weight_pass,
    zb_h1_schedule,
    zb_h2_schedule,
)
from labsupport.labs.lab20_project_data_parallel.answers import make_strategy
from labsupport.labs.lab21_project_3d.challenge import CHALLENGE
from labsupport.labs.lab21_project_3d.mesh import mesh_3d

__all__ = [
    "CHALLENGE",
    "CopyToGroup",
    "GatherTokens",
    "ParallelEmbedding",
    "Postponed",
    "ScatterTokens",
    "SplitLinear",
    "SumOverGroup",
    "cut_weights",
    "deal_batch",
    "gpipe_schedule",
    "make_strategy",
    "mesh_3d",
    "my_part",
    "one_f_one_b_schedule",
    "parallel_cross_entropy",
    "weight_pass",
    "zb_h1_schedule",
    "zb_h2_schedule",
]
