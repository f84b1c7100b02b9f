from answers import mistake_tests, rejects
from labs.lab20_project_data_parallel import mistakes

from labsupport.train import Trainer


def test_wrapping_the_course_s_trainer_is_rejected():
    class Wrapper(Trainer):
        pass

    rejects("DataParallelTrainer", Wrapper, "the course's Trainer")


# For each exercise: the answer with a switch, and the message that each mistake must produce.
MISTAKES = {
    ("Replicated", mistakes.replicated_with): {
        "averages": "3 times too small.*must give the sum",
        "scales the loss": "multiplies a loss by 3.*unchanged",
        "counts the losses in a list": "asks for a loss before the backward pass",
        "stops at the count": "before the iterator has ended",
        "ignores count=None": "count=None.*only when it has ended",
        "one bucket": "One bucket holds the entire model",
    },
    ("ShardedOptimizer", mistakes.sharded_optimizer_with): {
        "chunks twice": "has no gradient.*the very tensors",
        "always stage 1": "keeps the full gradients.*zero2_step",
        "state_dict": "should not have 'last.weight'.*tied weight appears once",
        "no copy": "not copies",
    },
    ("FullySharded", mistakes.fully_sharded_with): {
        "prefetches every unit": "only the units whose plan has `is_layer`",
        "no prefetching": "does not prefetch",
        "model.zero_grad": "still has a gradient after the step",
        "returns views": "memory has been freed",
        "does not free": "stays unsharded after `weights",
    },
    ("make_strategy", mistakes.make_strategy_with): {
        "no stage": "keeps the full gradients",
        "no group": "Pass `group`",
    },
    ("DataParallelTrainer", mistakes.trainer_with): {
        "counts the copies": "counted exactly once",
        "no loss scale": "multiply it by `optimizer.scale`",
        "its own loss": "the loss of the global batch on every rank",
        "a list of losses": "one micro-batch at a time.*generator",
        "the shards' dtype": "float16 model has no loss scale",
    },
    ("data_parallel_entry", mistakes.entry_with): {
        "its own recipe": "counts only if the result equals one device's",
    },
}
test_no_mistake_is_accepted, test_a_mistake_is_rejected = mistake_tests(MISTAKES)
