"""The mutants of lab 21's reference answers that are still right answers."""

_TOKENS = "CopyToGroup.apply(x, group)[:, my_part(x.shape[1], group)]"
_ROWS = "stage.head.weight[my_part(stage.config.vocab, group)]"
_ALONE = "Tensor parallelism in a group of one rank changes nothing."

HARMLESS = {
    "tensor_parallel_stage": {
        f"{_TOKENS}.clone() -> {_TOKENS}.contiguous()": "It differs only for one sequence, where "
        "a view keeps one activation in memory. The contract allows that.",
        f"{_ROWS}.detach() -> {_ROWS}": "`nn.Parameter` detaches its argument anyway.",
    },
    "Trainer3D": {
        "if layout.tp > 1: -> tensor_parallel_stage(self.stage, layout.sequence_parallel, "
        "self.mesh.tp)": _ALONE,
        "layout.tp > 1 -> layout.tp >= 1": _ALONE,
        "loss.detach() -> loss": "The results are the same. The last stage keeps its received "
        "inputs until the step ends, which the contract allows and the score counts.",
    },
}
