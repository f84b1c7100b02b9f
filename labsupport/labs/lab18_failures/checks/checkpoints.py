"""Checks for saving a sharded checkpoint, and for loading it with another layout."""

import hashlib
import json
import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import Tensor

from labsupport.checks import (
    Wrong,
    calling,
    expect_close,
    explaining,
    judges,
    random_tensor,
    run_cases,
)
from labsupport.checks.devices import without_device_watch
from labsupport.checks.trials import TIMEOUT_SECONDS, value_error_of
from labsupport.checks.verdict import expect_keys
from labsupport.labs.lab18_failures import answers
from labsupport.launch import RunFailed, torchrun
from labsupport.parallel.placement import Box
from labsupport.trace import hooks
from labsupport.train import faults

Shards = dict[str, tuple[Box, Tensor]]


def _is_same_box(got: Any, want: Box | None) -> bool:
    if want is None or not isinstance(got, Box):
        return got is want
    pairs = (got.offsets, want.offsets), (got.sizes, want.sizes)
    return all(isinstance(x, tuple | list) and tuple(x) == y for x, y in pairs)


def _refuse_intersection(*_: Any) -> None:
    raise Wrong("it calls `Box.intersection`", "", "Compute the result from the offsets and sizes.")


@judges(answers.box_overlap)
def _box_overlap(answer: Callable[..., Any]) -> str:
    lines = [Box((start,), (size,)) for start in range(4) for size in (2, 1, 4, 0)]
    planes = [Box(at, (2, 3)) for at in product((0, 1, 5), (0, 2, 7))]
    solids = [Box((0, 2, 1), (4, 4, 2)), Box((1, 0, 2), (2, 3, 5)), Box((1, 1, 3), (9, 9, 1))]
    solids += [Box((1, 3, 1), (2, 0, 2))]
    larger = [Box((0, 1, 0, start), (2, 2, 1, 300)) for start in (1000, 1299, 1300)]
    for boxes in (lines, planes, solids, larger):
        for a, b in product(boxes, repeat=2):
            case, want = f"{a} and {b}", a.intersection(b)
            with calling(case), hooks.replaced(Box, "intersection", _refuse_intersection):
                got = answer(a, b)
            if not _is_same_box(got, want):
                hint = "In each dimension, it runs from the later start to the earlier stop."
                if want is None:
                    hint = "Boxes share nothing if the size in any one dimension is 0 or less."
                raise Wrong(f"it returns {got}", case, f"it should return {want}", hint)
    return "right in 1 to 3 dimensions, for crossing, nested, adjacent and separate boxes"


def _tensors() -> dict[str, Tensor]:
    rows = random_tensor((101, 100), "rows")
    rows[50, 30:34] = torch.tensor([math.nan, math.inf, 0.0, -0.0])
    return {
        "rows": rows,
        "columns": random_tensor((5, 7), "columns").float(),
        "gain": random_tensor((6,), "gain").bfloat16(),
        "counts": 2**60 + torch.arange(24).view(3, 4, 2),
    }


def _shards(rank: int, size: int) -> Shards:
    """Return a rank's shards of `_tensors()` when there are `size` ranks.

    One tensor is split unevenly by rows. One is split unevenly by columns, so its shards are not
    contiguous. The third is held by rank 0 alone. The fourth has integers, and is so small that a
    shard may be empty.
    """
    tensors, shards = _tensors(), {}
    splits = {"rows": (0, rank, size), "columns": (1, rank, size), "counts": (2, rank, size)}
    if rank == 0:
        splits["gain"] = (0, 0, 1)
    for name, (dim, index, parts) in splits.items():
        shape = tuple(tensors[name].shape)
        start, stop = (shape[dim] * i // parts for i in (index, index + 1))
        box = Box((0,) * len(shape), shape).narrow(dim, start, stop - start)
        shards[name] = box, tensors[name][box.slices]
    return shards


def _manifest_entry(path: Path, shards: Shards) -> dict[str, Any]:
    boxes = {name: [list(box.offsets), list(box.sizes)] for name, (box, _) in shards.items()}
    checksum = hashlib.sha256(path.read_bytes()).hexdigest()
    return {"file": path.name, "sha256": checksum, "boxes": boxes}


def _die_while_saving(answer: Callable[..., Any], folder: Path) -> None:
    """Save on three ranks. Rank 2 runs out of disk space partway through its file, and dies."""
    import resource  # POSIX only: imported here so that checks without ranks run on any system

    def save_and_die() -> None:
        if dist.get_rank() == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        with suppress(Exception):
            answer(folder, _shards(dist.get_rank(), 3))
        faults.slow_rank(2, 0.1)  # gives the other ranks time to commit, if they fail to wait
        faults.kill_rank(2)

    with suppress(RunFailed):
        torchrun(save_and_die, 3, device="cpu", record="off", timeout=TIMEOUT_SECONDS, quiet=True)


def _is_complete(folder: Path, size: int) -> bool:
    try:
        json.loads((folder / "manifest.json").read_text())
    except (OSError, ValueError):
        return False
    return all((folder / f"rank-{rank}.safetensors").exists() for rank in range(size))


def _watch_commit(folder: Path, size: int) -> list[str]:
    """Watch this rank's file operations. The list receives any that find `folder` incomplete."""
    early: list[str] = []
    is_looking = False

    def look(event: str, arguments: tuple[Any, ...]) -> None:
        nonlocal is_looking
        if is_looking or event not in ("open", "os.rename"):
            return
        is_looking = True  # Looking opens a file, which calls this hook again.
        is_commit = event == "os.rename" and Path(arguments[1]) == folder
        visible = Path(arguments[0]) if is_commit else folder
        if visible.exists() and not _is_complete(visible, size):
            early.append(event)
        if is_commit:
            time.sleep(0.1)  # exposes a rank that returns without waiting for the rename
        is_looking = False

    sys.addaudithook(look)
    return early


def _expect_values(name: str, got: Any, want: Tensor, case: object, hint: str = "") -> None:
    """`expect_close`, but exact, and for tensors that may hold NaN."""
    finite = got.nan_to_num(0, 0, 0) if isinstance(got, Tensor) else got
    expect_close(name, [finite], want.nan_to_num(0, 0, 0), case, hint=hint)
    if faults.raw_bytes(got) != faults.raw_bytes(want):
        raise Wrong(f"some bits of {name} differ", case, "Copy the values without converting them.")


def _expect_saved(answer: Callable[..., Any], folder: Path, size: int) -> None:
    """Save on `size` ranks, and check the files, the manifest and the communication volume."""

    def trial(_: str) -> tuple[bool, bool]:
        early = _watch_commit(folder, size)
        answer(folder, _shards(dist.get_rank(), size))
        return (folder / "manifest.json").exists(), bool(early)

    (result,) = run_cases(trial, [""], [size])
    if not (folder / "manifest.json").exists():
        raise Wrong("`folder` has no manifest.json", result, "Write it before the rename.")
    existed, seen_incomplete = zip(*result.values, strict=True)
    if any(seen_incomplete):
        hint = "Write and close every file in a draft folder, the manifest too. Then rename it."
        raise Wrong("`folder` exists before it is complete", result, hint)
    if not all(existed):
        early = f"rank {existed.index(False)} returns before the checkpoint exists"
        raise Wrong(early, result, "End with a barrier, after the rename.")
    if (sent := max(map(result.trace.bytes_sent, range(size)))) > 10_000:
        hint = "Send only the manifest's entries. Each rank writes its own tensors."
        raise Wrong(f"a rank sends {sent:,} bytes", result, hint)
    with calling(f"{result}, reading the checkpoint back"):
        manifest = json.loads((folder / "manifest.json").read_text())
        if manifest["version"] != 1 or len(manifest["files"]) != size:
            raise Wrong("the manifest needs version 1, and one entry for each rank", result)
        for rank, entry in enumerate(sorted(manifest["files"], key=lambda entry: entry["file"])):
            path, shards = folder / f"rank-{rank}.safetensors", _shards(rank, size)
            for key, want in _manifest_entry(path, shards).items():
                if entry[key] != want:
                    evidence = f"it is {entry[key]}, and should be {want}"
                    raise Wrong(f'"{key}" is wrong for {path.name}', result, evidence)
            stored = load_file(path)
            for name, (_, values) in shards.items():
                _expect_values(f"{name} in {path.name}", stored.get(name), values, result)


@judges(answers.save_boxes)
def _save_boxes(answer: Callable[..., Any]) -> str:
    with TemporaryDirectory() as scratch:
        _expect_saved(answer, Path(scratch, "step-001"), 3)
        _die_while_saving(answer, folder := Path(scratch, "step-002"))
        if folder.exists():
            raise Wrong(
                "a save that failed left `folder` behind",
                "3 ranks, of which rank 2 died while writing",
                "A restart would load it as a checkpoint. Write into a draft folder, and rename "
                "it only when every rank has finished.",
            )
        with explaining("", "In this case, a failed save had left its draft folder behind."):
            _expect_saved(answer, folder, 2)
    return "right on 2 and 3 ranks, sends no tensors, and is atomic if a rank dies while saving"


def write_checkpoint(folder: Path, files: Sequence[Shards]) -> Path:
    """Write a checkpoint from each rank's shards, without using the student's code."""
    folder.mkdir()
    entries: list[dict[str, Any]] = []
    for rank, shards in enumerate(files):
        path = folder / f"rank-{rank}.safetensors"
        save_file({name: x.contiguous() for name, (_, x) in shards.items()}, path)
        entries.insert(0, _manifest_entry(path, shards))  # The entries may be in any order.
    (folder / "manifest.json").write_text(json.dumps({"version": 1, "files": entries}))
    return folder


def load_on_cpu(answer: Callable[..., Any], folder: Path, boxes: dict[str, Box]) -> Any:
    """Call `answer` without the device watch, which would take a loaded tensor for a GPU's."""
    with without_device_watch():
        return answer(folder, boxes)


def _expect_loaded(
    answer: Callable[..., Any], folder: Path, boxes: dict[str, Box], case: str
) -> None:
    with calling(case):
        got = load_on_cpu(answer, folder, dict(boxes))
    expect_keys(got, boxes, case)
    hint = "Use `within` to locate the overlap in each of the two tensors. Keep the saved dtype."
    for name, box in boxes.items():
        _expect_values(name, got[name], _tensors()[name][box.slices], case, hint)


def _expect_value_error(load: Callable[[], Any], name: str, case: str, hint: str) -> None:
    with calling(case):
        message = value_error_of(load)
    if name not in (message or ""):
        raise Wrong(f"it should raise a ValueError that names {name}", case, hint)


@judges(answers.load_boxes)
def _load_boxes(answer: Callable[..., Any]) -> str:
    with TemporaryDirectory() as scratch:
        for saving in (1, 2, 3):
            files = [_shards(rank, saving) for rank in range(saving)]
            folder = write_checkpoint(Path(scratch, str(saving)), files)
            for loading in (1, 2, 4):
                for rank in range(loading):
                    boxes = {n: box for n, (box, x) in _shards(rank, loading).items() if x.numel()}
                    case = f"saved with world size {saving}, loaded by rank {rank} of {loading}"
                    _expect_loaded(answer, folder, boxes, case)
        across = {"rows": Box((20, 30), (70, 9)), "columns": Box((1, 1), (2, 5))}
        _expect_loaded(answer, folder, across, "boxes that span three files")

        hint = "Count the values that you copy. Any others would be uninitialised memory."
        gap = write_checkpoint(Path(scratch, "gap"), files[::2])
        for case, source, name, box in [
            ("a box partly saved", folder, "columns", Box((0, 4), (5, 5))),
            ("a tensor never saved", folder, "bias", Box((0,), (2,))),
            ("a box outside the saved ones", folder, "columns", Box((5, 0), (1, 2))),
            ("a box whose middle was not saved", gap, "rows", Box((0, 0), (101, 100))),
        ]:
            boxes = {"gain": Box((0,), (6,)), name: box, "counts": Box((0, 0, 1), (1, 1, 1))}
            _expect_value_error(partial(load_on_cpu, answer, source, boxes), name, case, hint)

        data = (path := folder / "rank-2.safetensors").read_bytes()
        path.unlink()
        case = f"without {path.name}, which these boxes do not need, so it should not be opened"
        for boxes in ({"rows": Box((0, 0), (40, 100))}, {"rows": Box((60, 0), (7, 100))}, {}):
            _expect_loaded(answer, folder, boxes, case)
        path.write_bytes(data)

        hint = "Compare each file that you use with the manifest's checksum, before you load it."
        for rank, shards in enumerate(files):
            data = (path := folder / f"rank-{rank}.safetensors").read_bytes()
            flipped = bytearray(data)
            flipped[len(data) // 2] ^= 1
            for case, damaged in [("one flipped bit", flipped), ("a truncated file", data[:40])]:
                path.write_bytes(bytes(damaged))
                for boxes in (across, {"columns": shards["columns"][0]}):
                    load = partial(load_on_cpu, answer, folder, boxes)
                    _expect_value_error(load, path.name, case, hint)
            path.write_bytes(data)
    return "reshards correctly, opens only the files that it needs, and rejects damaged files"
