"""Under every layout, `train.py` must compute what plain PyTorch computes on one device."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from labsupport.model import Text, Transformer, summed_loss
from labsupport.model.mlp import MixtureOfExperts
from labsupport.specs.presets import MODELS

TRAIN = Path(__file__).parents[1] / "train.py"
STEPS, BATCH, SEQ_LEN, LR = 3, 8, 16, 1e-3
CASES = {  # the number of ranks, the model and the layout
    "ddp": (2, "tiny", "--dp 2 --micro-batch 2"),
    "zero1-zero-bubble": (4, "tiny", "--dp 2 --zero 1 --pp 2 --schedule zb-h1"),
    "zero3-tensor-sequence": (4, "tiny", "--dp 2 --zero 3 --tp 2 --sequence-parallel"),
    "tensor-1f1b": (4, "tiny", "--tp 2 --pp 2"),
    "zero2-context-experts": (4, "tiny-moe", "--dp 2 --zero 2 --ep 2 --cp 2"),
}


def train_on_one_device(name: str) -> list[tuple[float, float]]:
    """Return the loss and the gradient norm of each step."""
    config, text, history = MODELS[name], Text(), []
    model = Transformer(config).double()
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR)
    for step in range(1, STEPS + 1):
        tokens, targets = text.batch(step, BATCH, SEQ_LEN)
        loss = summed_loss(model(tokens), targets) / targets.numel()
        if config.experts:
            layers = [layer for layer in model.modules() if isinstance(layer, MixtureOfExperts)]
            routings = [layer.routing for layer in layers if layer.routing]
            balance = sum(routing.balance_loss(SEQ_LEN, config.top_k) for routing in routings)
            loss = loss + config.balance_weight * balance / (config.layers * BATCH)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        optimizer.step()
        history.append((loss.item(), norm.item()))
    return history


@pytest.mark.parametrize("case", CASES)
def test_layout_equals_one_device(case: str, tmp_path: Path) -> None:
    ranks, model, layout = CASES[case]
    log = tmp_path / "log.jsonl"
    torchrun = f"-m torch.distributed.run --standalone --nproc-per-node {ranks} --"
    options = f"--model {model} --dtype float64 --steps {STEPS} --lr {LR} {layout}"
    options += f" --global-batch {BATCH} --seq-len {SEQ_LEN}"
    command = [sys.executable, *torchrun.split(), str(TRAIN), *options.split(), "--log", str(log)]
    subprocess.run(command, check=True)

    steps = [json.loads(line) for line in log.read_text().splitlines()]
    history = [(step["loss"], step["grad_norm"]) for step in steps]
    torch.testing.assert_close(history, train_on_one_device(model), rtol=0, atol=1e-10)
