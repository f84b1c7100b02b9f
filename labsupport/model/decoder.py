"""A Llama-style decoder: RMSNorm, RoPE, grouped-query attention and SwiGLU.

Shapes use the course's symbols: b sequences of s tokens, width h, a heads of size d.
"""

import hashlib
import math
from collections.abc import Mapping
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from labsupport.model.mlp import MLP, MixtureOfExperts, Projections
from labsupport.specs import ModelConfig

IGNORE = -100  # a target that counts for nothing, such as padding

Rotation = tuple[Tensor, Tensor]


def rotation_at(positions: Tensor, config: ModelConfig, dtype: torch.dtype) -> Rotation:
    """RoPE's cosines and sines, each (s, 1, d), for tokens at these positions."""
    precise = torch.promote_types(dtype, torch.float32)
    pairs = torch.arange(0, config.head_dim, 2, dtype=precise, device=positions.device)
    frequencies = 1 / config.rope_theta ** (pairs / config.head_dim)
    if scaling := config.rope_scaling:
        turns = frequencies * scaling.original_length / (2 * math.pi)
        kept = ((turns - scaling.low_turns) / (scaling.high_turns - scaling.low_turns)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept)
    angles = positions[:, None, None] * frequencies
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turn each pair of features (i, i + d/2) of x, (b, s, a, d), by its position's angle."""
    cos, sin = rotation
    return x * cos + x.roll(x.shape[-1] // 2, dims=-1) * sin


def fused_attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, visible: Tensor | None = None
) -> Tensor:
    """softmax(QKᵀ/√d)V on (b, a, s, d), without ever storing the s × s scores."""
    # Only FlashAttention takes grouped heads on CUDA. It needs 16 bits, no mask, and an A100 or
    # later. For anything else PyTorch would silently fall back on a kernel that is not fused.
    if q.is_cuda and (q.dtype == torch.float32 or visible is not None or _before_ampere(q.device)):
        k, v = repeat_heads(q, k, v)
    return F.scaled_dot_product_attention(q, k, v, visible, is_causal=causal, enable_gqa=True)


def _before_ampere(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) < (8, 0)


def repeat_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Keys and values with a head for each of the queries'."""
    if (repeats := q.shape[1] // k.shape[1]) == 1:
        return k, v
    return k.repeat_interleave(repeats, dim=1), v.repeat_interleave(repeats, dim=1)


class CausalAttention(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return fused_attention(q, k, v, causal=True)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.qkv = Projections(config.width, q=q, k=kv, v=kv)
        self.core = CausalAttention()
        self.out = nn.Linear(q, config.width, bias=False)

    def forward(self, x: Tensor, rotation: Rotation) -> Tensor:
        q, k, v = (y.unflatten(-1, (-1, self.head_dim)) for y in self.qkv(x))
        q, k = rotate(q, rotation), rotate(k, rotation)
        heads = self.core(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return self.out(heads.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(config.width, config.norm_eps)
        self.attention = Attention(config)
        self.mlp_norm = nn.RMSNorm(config.width, config.norm_eps)
        self.mlp = MixtureOfExperts(config) if config.experts else MLP(config)

    def forward(self, x: Tensor, rotation: Rotation) -> Tensor:
        x = x + self.attention(self.attention_norm(x), rotation)
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    """Tokens (b, s) to logits (b, s, V). The same seed always gives the same weights."""

    def __init__(self, config: ModelConfig, seed: int = 0) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocab, config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.width, config.norm_eps)
        self.head = nn.Linear(config.width, config.vocab, bias=False)
        if config.tied:
            self.head.weight = self.embedding.weight
        for name, parameter in self.named_parameters():
            if not parameter.is_meta:
                parameter.detach().copy_(initial_weight(name, parameter.shape, seed))

    @classmethod
    def from_weights(cls, config: ModelConfig, weights: Mapping[str, Tensor]) -> Self:
        """A model that takes these tensors, named as `named_parameters` names them, as its own."""
        with torch.device("meta"):
            model = cls(config)
        state = {name: nn.Parameter(weight) for name, weight in weights.items()}
        if config.tied:
            state["head.weight"] = state["embedding.weight"]
        model.load_state_dict(state, assign=True)
        return model

    def forward(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.embedding(tokens)
        rotation = rotation_at(positions, self.config, x.dtype)
        for block in self.blocks:
            x = block(x, rotation)
        return self.head(self.norm(x))


def initial_weight(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """A parameter's first value, on the CPU. It depends on nothing but these three arguments."""
    if len(shape) == 1:
        return torch.ones(shape, device="cpu")
    return torch.randn(shape, generator=seeded(seed, name), device="cpu").mul_(0.02)


def seeded(*key: object) -> torch.Generator:
    """A CPU generator that is the same for the same key, in every process and on every run."""
    digest = hashlib.sha256(repr(key).encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:7]))


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy summed, not averaged, over the targets that are not `IGNORE`."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(
        logits.flatten(0, -2), targets.flatten(), ignore_index=IGNORE, reduction="sum"
    )
