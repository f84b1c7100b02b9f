"""Joining the ranks' weights into one model."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from labsupport.framework.strategy import Strategy
from labsupport.model.decoder import Transformer
from labsupport.specs import Layout, ModelConfig


def gather_model(strategy: Strategy, config: ModelConfig, layout: Layout) -> Transformer | None:
    """Return the full model on rank 0's CPU, and None on the other ranks. All must call this."""
    rank, local = dist.get_rank(), strategy.weights()
    # dp is the outermost dimension of the mesh, so the first ranks hold one copy of every weight.
    is_sender = rank < layout.world_size // layout.dp * layout.ep
    sent = {name: weight.cpu() for name, weight in local.items() if is_sender}
    by_rank: list[dict[str, Tensor]] = [{}] * layout.world_size
    dist.gather_object(sent, by_rank if rank == 0 else None)
    if rank != 0:
        return None
    shards: dict[str, dict[int, Tensor]] = defaultdict(dict)  # by name, then by tp coordinate
    for sender, weights in enumerate(by_rank):
        for name, weight in weights.items():
            shards[name].setdefault(sender % layout.tp, weight)
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in Transformer(config).named_parameters()}
    full = {name: _join(list(shards[name].values()), shape) for name, shape in shapes.items()}
    return Transformer.from_weights(config, full)


def _join(shards: list[Tensor], shape: torch.Size) -> Tensor:
    """Concatenate tensor-parallel shards along the dimension in which they are too short."""
    short = [dim for dim, size in enumerate(shape) if shards[0].shape[dim] != size]
    return torch.cat(shards, short[0]) if short else shards[0]
