"""Compare the reference framework of labs 20 to 22 with `Trainer`, and count its lines.

The workload and the method are those of `techniques.py`: both train the same model on the same
ranks, in alternating steps, and must report the same losses.
"""

import argparse
import ast
import inspect
import statistics
import sys
from functools import partial
from typing import Any

import _pytorch
import torch
from techniques import Row, spread, time_steps

from labsupport import torchrun
from labsupport.checks.registry import exercises
from labsupport.course.framework.sources import read_modules
from labsupport.framework import Recipe
from labsupport.labs.lab22_project_5d.answers import Trainer5D
from labsupport.model import Transformer
from labsupport.specs import Layout

MAX_TIME = 1.25  # the target, as a ratio to the step time of `Trainer`


def framework(model: Transformer, layout: Layout, device: torch.device) -> _pytorch.Step:
    trainer = Trainer5D(model, layout, Recipe(_pytorch.LR, _pytorch.CLIP))
    return lambda tokens, targets: trainer.step(tokens.to(device), targets.to(device))[0]


def row(title: str, axis: str, **options: Any) -> Row:
    return Row(title, "the framework", framework, axis, options)


ROWS = {
    "ddp": row("Data parallel", "dp"),
    **{f"zero{zero}": row(f"ZeRO-{zero}", "dp", zero=zero) for zero in (1, 2, 3)},
    "tensor": row("Tensor", "tp"),
    "sequence": row("Tensor + sequence", "tp", sequence_parallel=True),
    "1f1b": row("1F1B", "pp"),
    "zb-h1": row("ZB-H1", "pp", schedule="zb-h1"),
    "context": row("Context", "cp"),
    "experts": row("Experts", "dp", ep=2)._replace(model={"experts": 4, "mlp_width": 704}),
}


def lines_of_code(definition: Any) -> int:
    """Count the lines that are not blank, a comment or part of a docstring."""
    source = inspect.getsource(definition)
    lines = dict(enumerate(source.splitlines(), start=1))
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            lines |= dict.fromkeys(range(node.lineno, (node.end_lineno or 0) + 1), "")
    return sum(line.strip()[:1] not in ("", "#") for line in lines.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--row", action="append", choices=ROWS, help="only this; may be repeated")
    parser.add_argument("--rounds", type=int, default=8, help="timed steps of each side")
    options = parser.parse_args()
    names = [name for module in read_modules(None, ["Trainer5D"]) for name in module.answers]
    answers = [exercises()[name].reference for name in names]
    glue = [answer for answer in answers if "_project_" in answer.__module__]
    print(
        f"{len(answers)} answers with {sum(map(lines_of_code, answers))} lines of code, of which "
        f"{len(glue)} with {sum(map(lines_of_code, glue))} lines are from the projects.\n\n"
        f"| Technique | Framework, ms | `Trainer`, ms | Ratio | At most {MAX_TIME} |\n"
        f"{'| --- ' * 5}|"
    )
    missed = False
    for name in options.row or ROWS:
        timed = partial(time_steps, ROWS[name], options.rounds, plain_malloc=False)
        trainer, ours = torchrun(timed, 2, record="off", quiet=True).values[0].values()
        ratios = [a / b for a, b in zip(ours, trainer, strict=True)]
        is_met = statistics.median(ratios) <= MAX_TIME
        times = (spread([1e3 * each for each in side], ",.0f") for side in (ours, trainer))
        cells = [ROWS[name].title, *times, spread(ratios, ".2f"), "met" if is_met else "**missed**"]
        print(f"| {' | '.join(cells)} |", flush=True)
        missed |= not is_met
    return missed


if __name__ == "__main__":
    sys.exit(main())
