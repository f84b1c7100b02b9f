"""The parts of the student's framework that the course provides, for labs 20 to 22.

The student writes the rest. `labsupport framework` copies these parts into the exported project.
"""

from labsupport.framework.layouts import check_layout, is_zero_bubble
from labsupport.framework.mailbox import Mailbox
from labsupport.framework.mesh import Mesh, all_reduce_together
from labsupport.framework.optimizer import MixedPrecisionOptimizer, Recipe
from labsupport.framework.stage import Stage
from labsupport.framework.strategy import Strategy, UnitPlan, fsdp_units
from labsupport.framework.weights import gather_model

__all__ = [
    "Mailbox",
    "Mesh",
    "MixedPrecisionOptimizer",
    "Recipe",
    "Stage",
    "Strategy",
    "UnitPlan",
    "all_reduce_together",
    "check_layout",
    "fsdp_units",
    "gather_model",
    "is_zero_bubble",
]
