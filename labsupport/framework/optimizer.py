"""The optimizer: AdamW on fp32 master weights, with loss scaling for float16.

Both techniques are from Micikevicius et al., "Mixed Precision Training" (2018).
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer
from torch.profiler import record_function

from labsupport.parallel.optimizer import LossScale, master_dtype


class Recipe(NamedTuple):
    """The settings of a training run that do not depend on the layout.

    Args:

    - `lr`: the learning rate.
    - `max_norm`: the largest global gradient norm. `math.inf` turns clipping off.
    - `algorithm`: creates the PyTorch optimizer, as in `algorithm(tensors, lr=lr)`.
    - `loss_scale`: the first loss scale. The default is 65,536 in float16, and 1 otherwise.
    """

    lr: float
    max_norm: float = 1.0
    algorithm: Callable[..., Optimizer] = partial(AdamW, fused=True)
    loss_scale: float | None = None


class MixedPrecisionOptimizer(Optimizer):
    """Updates a strategy's shards in at least float32, and lets you finish the gradients first.

    Multiply every loss by `scale` before its backward pass. `step()` then does four things:

    1. It gives each shard's master weight the shard's gradient, divided by `scale`.
    2. It calls `finish(masters)`, where `masters` maps a shard's name to its master weight. That
       function changes each `.grad` in place, and returns the global norm before clipping.
    3. It stores that norm, a float, as `norm`.
    4. If the norm is finite, it updates the master weights and copies them into the shards.

    Args:

    - `shards`: the tensors to update, by name. Each must have a gradient when `step()` is called.
    - `finish`: the function of step 2.
    - `recipe`: gives the algorithm and the learning rate.
    - `dtype`: the dtype in which the model computes.
    """

    def __init__(
        self,
        shards: Mapping[str, Tensor],
        finish: Callable[[dict[str, Tensor]], Tensor],
        recipe: Recipe,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(list(shards.values()), {})
        self.shards, self.finish, self.norm = dict(shards), finish, math.nan
        # A shard of 32 or 64 bits shares its memory with its master weight.
        self.masters = {name: x.detach().to(master_dtype(x)) for name, x in shards.items()}
        self.inner = recipe.algorithm(list(self.masters.values()), lr=recipe.lr)
        self.loss_scale = LossScale(dtype)
        self.loss_scale.value = recipe.loss_scale or self.loss_scale.value

    @property
    def scale(self) -> float:
        """The factor by which to multiply each loss of this step."""
        return self.loss_scale.value

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Finish the gradients and update the shards, as described above."""
        for name, shard in self.shards.items():
            if shard.grad is None:
                raise RuntimeError(f"The optimizer was called, but {name} has no gradient.")
            gradient = shard.grad.to(master_dtype(shard)).contiguous()
            self.masters[name].grad = gradient if self.scale == 1 else gradient.div_(self.scale)
        self.norm = float(self.finish(self.masters))
        # The norm is the same on every rank, so all ranks agree on whether to skip the update.
        overflowed = not math.isfinite(self.norm)
        self.loss_scale.update(overflowed)
        if not overflowed:
            with record_function("optimizer"):
                self.inner.step()
            for name, shard in self.shards.items():
                if shard.dtype != self.masters[name].dtype:
                    shard.copy_(self.masters[name])
        self.inner.zero_grad()
