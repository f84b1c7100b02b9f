"""Train a language model with data, tensor, pipeline, context and expert parallelism.

Example: torchrun --nproc-per-node 4 -- train.py --dp 2 --pp 2 --zero 1
"""

import gc
import math
import time
from argparse import Namespace

import torch
import torch.distributed as dist

from labsupport.cli.train_script import errors_reported_once, process_group, read_options
from labsupport.framework import Recipe, gather_model
from labsupport.labs.lab22_project_5d.answers import Trainer5D
from labsupport.model import Transformer
from labsupport.model.export import export
from labsupport.specs import SpecError
from labsupport.train.log import append_to_log, rewind_log


def build_trainer(args: Namespace, device: torch.device) -> Trainer5D:
    """Every rank builds the same full model, and the trainer keeps only this rank's part of it."""
    dtype = getattr(torch, args.dtype)
    model = args.pretrained.model(dtype) if args.pretrained else Transformer(args.config, args.seed)
    recipe = Recipe(lr=args.lr, max_norm=args.clip or math.inf)
    trainer = Trainer5D(model.to(device, dtype), args.layout, recipe)
    del model
    gc.collect()
    torch.cuda.empty_cache()
    return trainer


def train(trainer: Trainer5D, args: Namespace, device: torch.device) -> None:
    """Every rank draws the same global batch, and the trainer takes this rank's part of it."""
    layout, is_rank_0 = args.layout, dist.get_rank() == 0
    if is_rank_0:
        print(
            f"Training on {device.type} with {dist.get_backend()}, world size {layout.world_size}"
        )
        if args.log:
            rewind_log(args.log, step=0)
    for step in range(1, args.steps + 1):
        start = time.perf_counter()
        tokens, targets = args.text.batch(step, layout.global_batch, layout.seq_len, args.seed)
        loss, norm = trainer.step(tokens.to(device), targets.to(device))
        speed = tokens.numel() / (time.perf_counter() - start)
        if is_rank_0:
            print(f"step {step:4}  loss {loss:.4f}  norm {norm:.3f}  {speed:,.0f} tokens/s")
            if args.log:
                append_to_log(
                    args.log, step=step, loss=loss, grad_norm=norm, tokens_per_second=speed
                )
        if not math.isfinite(loss):
            raise SpecError(f"Training diverged: the loss at step {step} is {loss}. Lower --lr.")


def main() -> None:
    args, model = read_options(), None
    with process_group(args.device) as device:
        trainer = build_trainer(args, device)
        train(trainer, args, device)
        if args.export or args.sample is not None:
            # The result is None except on rank 0.
            model = gather_model(trainer.strategy, args.config, args.layout)
    if model is not None and args.export:
        export(model, args.export, args.pretrained.folder if args.pretrained else None)
        print(f"Exported the model to {args.export}")
    if model is not None and args.sample is not None:
        context = args.layout.seq_len
        print(args.text.sample(model.float(), args.sample, context=context, seed=args.seed))


if __name__ == "__main__":
    with errors_reported_once():
        main()
