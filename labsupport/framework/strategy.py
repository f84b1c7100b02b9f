"""The protocol that makes DDP and the three ZeRO stages interchangeable."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer


class Strategy(Protocol):
    """One kind of data parallelism, applied to a model and a process group.

    Every rank of the group starts with the same weights. All weights are trainable and have one
    dtype, and every backward pass uses all of them.
    """

    @property
    def shards(self) -> Mapping[str, Tensor]:
        """The tensors that this rank's optimizer updates. Each has the name of a weight in it."""

    @property
    def is_sharded(self) -> bool:
        """Whether the ranks hold different parts of the gradient, as opposed to copies of it."""

    def step(self, losses: Iterable[Tensor], optimizer: Optimizer, count: int | None) -> None:
        """Take one optimizer step on the sum of the `losses` of all ranks.

        It calls `backward()` on each loss, unchanged, before it asks for the next one. Then it
        calls `optimizer.step()` once. At that moment, each shard's `.grad` is this rank's part of
        the summed gradient. Afterwards the model uses the new weights, and no gradient is left.

        `count` is the number of losses. It is None if the iterator may add to the gradients after
        the last backward pass, which only DDP and ZeRO-1 have to support.
        """

    def weights(self) -> dict[str, Tensor]:
        """Return copies of the model's unsharded weights, by name. All ranks must call this."""


class UnitPlan(NamedTuple):
    """One FSDP unit of a model.

    Args:

    - `module`: the module to wrap. The unit takes the weights that no earlier unit has taken.
    - `names`: the names of those weights in the model.
    - `is_layer`: whether it is an attention layer or an MLP. These units are the large ones. They
      are listed in forward order, and none contains another, so they can be prefetched.
    """

    module: nn.Module
    names: list[str]
    is_layer: bool


def fsdp_units(model: nn.Module) -> list[UnitPlan]:
    """Partition the weights of a transformer into FSDP units, and return them in wrapping order.

    The weights of a unit share one flat gradient, so all later steps must treat them alike. Each
    router, attention layer and MLP is therefore a unit. A block's unit then has only its two
    norms, and the model's own unit only the embedding and the output layer.
    """
    modules = dict(model.named_modules())
    layers = [path for path in modules if path.endswith((".attention", ".mlp"))]
    routers = [path for path in modules if path.endswith(".router")]
    blocks = [path.removesuffix(".mlp") for path in layers if path.endswith(".mlp")]
    plans, taken = [], set[str]()
    for path in [*routers, *layers, *blocks, "norm", ""]:
        if (module := modules.get(path)) is not None:
            names = [name for name, _ in module.named_parameters(path) if name not in taken]
            if names:
                plans.append(UnitPlan(module, names, path in layers))
                taken.update(names)
    return plans
