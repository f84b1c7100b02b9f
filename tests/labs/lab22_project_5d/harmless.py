"""The mutants of lab 22's reference answers that are still right answers."""

MORE_GROUPS = "It only creates more groups, with the same members."
INTEGERS = "The positions are integers, which this change leaves alone."
ALONE = "In a group of one rank, every collective returns its input."

HARMLESS = {
    "build_mesh": {
        "(axis for axis in axes if sizes[axis] > 1) -> (axis for axis in axes)": MORE_GROUPS,
        "sizes[axis] > 1 -> sizes[axis] >= 1": MORE_GROUPS,
    },
    "context_parallel_stage": {
        "positions[dist.get_rank(group)] -> rounded(positions[dist.get_rank(group)])": INTEGERS,
        "positions[dist.get_rank(group)] -> widened(positions[dist.get_rank(group)])": INTEGERS,
    },
    "ParallelExperts": {
        "[group for group in groups if group.size() > 1] -> [group for group in groups]": ALONE,
        "group.size() > 1 -> group.size() >= 1": ALONE,
        "y.reshape(x.shape) -> y.view(x.shape)": "Splitting one dimension never needs a copy.",
    },
    "Trainer5D": {
        "if layout.tp > 1: -> tensor_parallel_stage(stage, layout.sequence_parallel, mesh.tp)": (
            ALONE
        ),
        "layout.tp > 1 -> layout.tp >= 1": ALONE,
        "term.detach() -> term": "No backward pass starts from the reported loss.",
        "None if stage.is_last else y -> y": "The mailbox sends nothing from the last stage.",
    },
}
