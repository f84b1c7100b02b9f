"""The mutants of lab 20 that are still right answers, and why."""

_CLIP = "nn.utils.clip_grad_norm_(masters.values(), self.recipe.max_norm)"

HARMLESS = {
    "Replicated": {
        "25 * 2 ** 20 -> 2 ** 20": "the contract leaves the bucket size open",
        "total_bytes // 8 -> total_bytes / 8": "the bucket size is only compared with other sizes",
    },
    "DataParallelTrainer": {
        f"{_CLIP} -> {_CLIP.replace('norm_(', 'norm(')}": "this old name also clips in place",
        f"{_CLIP} -> widened({_CLIP})": "the optimizer converts the norm to a float",
        "loss.detach() -> loss": "the backward pass has already freed the graph's tensors",
    },
}
