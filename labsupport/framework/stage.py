"""One pipeline stage of the transformer."""

from typing import Any

from torch import Tensor, nn

from labsupport.model.decoder import Transformer, rotation_at
from labsupport.schedules.catalogue import split_layers


class Stage(nn.Module):
    """Stage `index` of the `stages` into which a pipeline splits `model`. It shares its modules.

    Every weight keeps the name that it has in the full model. The stages differ by at most one
    block. A module that this stage does not have is None:

    - `embedding`: on the first stage. If the model is tied, the last stage has it too, but uses
      only its weight, which is also `head.weight`.
    - `blocks`: an `nn.ModuleDict` of this stage's blocks.
    - `norm`, `head`: on the last stage.
    """

    # These are `Any` because each kind of parallelism replaces modules with others.
    embedding: Any
    blocks: Any
    head: Any

    def __init__(self, model: Transformer, index: int, stages: int) -> None:
        super().__init__()
        self.config, self.is_first, self.is_last = model.config, index == 0, index == stages - 1
        has_embedding = self.is_first or (self.is_last and self.config.tied)
        layers = split_layers(self.config.layers, stages)[index]
        self.embedding = model.embedding if has_embedding else None
        self.blocks = nn.ModuleDict({str(layer): model.blocks[layer] for layer in layers})
        self.norm = model.norm if self.is_last else None
        self.head = model.head if self.is_last else None

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        """Map tokens, or the previous stage's output, to this stage's output or to the logits.

        `positions` gives RoPE the position of each token that attention sees. It is on the device.
        """
        if self.is_first:
            x = self.embedding(x)
        rotation = rotation_at(positions, self.config, x.dtype)
        for block in self.blocks.values():
            x = block(x, rotation)
        return x if self.norm is None else self.head(self.norm(x))
