import json
import os
import random
import resource
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from oracle import AWKWARD, CLIP, LR, STEPS, assert_same, batch, one_device
from transformers import AutoConfig, AutoModelForCausalLM

from labsupport.cli import main
from labsupport.launch import current_device
from labsupport.model import Pretrained, Transformer
from labsupport.model.export import export
from labsupport.parallel import assemble
from labsupport.specs import Layout, SpecError
from labsupport.specs.model import RopeScaling
from labsupport.train import CheckpointError, Trainer
from labsupport.train.job import TrainingJob
from labsupport.train.loop import train

DENSE = replace(AWKWARD, heads=2, kv_heads=2)
MOE = replace(DENSE, experts=4)
VERSION_1 = Path(__file__).parent / "checkpoint-version-1"


def make(config=DENSE, dtype=torch.float64, **options):
    layout = Layout(global_batch=12, seq_len=4, **options)
    return Trainer(config, layout, current_device(), dtype=dtype, lr=LR, clip=CLIP)


def advance(trainer, until):
    steps = range(trainer.steps, until)
    return [trainer.step(*batch(trainer.config, 12, 4, step)).loss for step in steps]


def continue_from(folder, config=DENSE, **options):
    trainer = make(config, **options)
    trainer.resume(folder)
    return advance(trainer, STEPS), trainer.weights()


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("config", "saving", "loading"),
    [
        (DENSE, {"tp": 2, "pp": 2}, [{"dp": 3, "zero": 3}, {}]),
        (DENSE, {"dp": 3, "zero": 1, "offload": "disk"}, [{"tp": 2, "offload": "optimizer"}]),
        (
            MOE,
            {"dp": 4, "ep": 2, "zero": 2},
            [{"pp": 2, "schedule": "dualpipe", "offload": "disk"}],
        ),
    ],
    ids=["tp and pp", "offloaded", "experts"],
)
def test_a_run_continues_under_another_layout(launch, tmp_path, config, saving, loading):
    def first_step():
        advance(trainer := make(config, **saving), 1)
        trainer.save(tmp_path)

    launch(first_step, Layout(**saving).world_size)
    losses, _, _, weights = one_device(config, 12, 4)
    for options in loading:
        ranks = Layout(**options).world_size
        values = launch(lambda o=options: continue_from(tmp_path, config, **o), ranks).values
        assert_same(values[0][0], losses[1:])
        assert_same(assemble(pieces for _, pieces in values), weights)


def test_a_stored_checkpoint_of_version_1_still_opens(launch):
    config = replace(DENSE, vocab=7, width=4, mlp_width=3, layers=1)
    losses, _ = launch(lambda: continue_from(VERSION_1, config), 1).values[0]
    assert_same(losses, one_device(config, 12, 4)[0][1:])


def test_float16_resumes_to_the_bit(launch, tmp_path):
    def run():
        unbroken, resumed = (make(dtype=torch.float16, dp=2, zero=1) for _ in range(2))
        advance(unbroken, 6)
        unbroken.save(tmp_path)
        resumed.resume(tmp_path)
        return advance(unbroken, 10), advance(resumed, 10)

    unbroken, resumed = launch(run, 2).values[0]
    assert resumed == unbroken


@pytest.fixture(scope="module")
def saved(launch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")

    def run():
        trainer = make(dp=2, zero=3)
        for step in (1, 2, 3):
            advance(trainer, step)
            trainer.save(folder)

    launch(run, 2)
    assert sorted(path.name for path in folder.iterdir()) == ["step-000002", "step-000003"]
    return folder


def flip_last_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def rewrite(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


def test_damage_is_named_and_nothing_is_loaded(launch, saved, tmp_path):
    shard, manifest = "rank-1.safetensors", "manifest.json"
    cases = [
        (shard, flip_last_bit, f"{shard} does not match its checksum", DENSE),
        (shard, Path.unlink, f"{shard} is missing", DENSE),
        (manifest, flip_last_bit, "not valid JSON", DENSE),
        (manifest, rewrite('"step": 3', '"step": 2'), "to resume from step-000002", DENSE),
        (manifest, rewrite('"version": 1', '"version": 2'), "Upgrade", DENSE),
        (manifest, Path.touch, "another model: its layers is 2, not 3", replace(DENSE, layers=3)),
    ]
    for index, (name, damage, _, _) in enumerate(cases):
        damage(shutil.copytree(saved, tmp_path / str(index)) / "step-000003" / name)
    attempts = [(tmp_path / str(index), *case[2:]) for index, case in enumerate(cases)]

    def run():
        for folder, message, config in attempts:
            before = (trainer := make(config, dp=2)).weights()
            with pytest.raises(CheckpointError, match=message):
                trainer.resume(folder)
            assert_same(assemble([trainer.weights()]), assemble([before]), tolerance=0)

    launch(run, 2)


def test_a_full_disk_on_one_rank_leaves_the_earlier_checkpoints(launch, saved, tmp_path):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)

    def run():
        trainer = make(dp=2, zero=3)
        trainer.resume(tmp_path)
        with pytest.raises(CheckpointError, match="already has step-000003"):
            trainer.save(tmp_path)
        advance(trainer, 4)
        if dist.get_rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        with pytest.raises(CheckpointError, match="Cannot save step-000004.*intact"):
            trainer.save(tmp_path)
        trainer.resume(tmp_path)
        return trainer.steps

    assert launch(run, 2, record="off").values == [3, 3]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-000002", "step-000003"]


def logged(path):
    return [(line["step"], line["loss"]) for line in map(json.loads, path.read_text().splitlines())]


@pytest.mark.parametrize("kills", [4, pytest.param(20, marks=pytest.mark.full)])
def test_a_run_killed_at_random_moments_ends_as_an_unbroken_one(launch, tmp_path, kills):
    layout = Layout(dp=2, zero=2, global_batch=2, seq_len=8)
    job = TrainingJob(
        config=replace(DENSE, vocab=256), layout=layout, steps=3 * kills, dtype="float64"
    )
    unbroken = replace(job, log=tmp_path / "unbroken")
    broken = replace(job, log=tmp_path / "broken", checkpoint=tmp_path / "run", checkpoint_every=1)
    text = job.text()

    def doomed():
        """Dies after a random number of lines of the package's code, or of the save's alone."""
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        draw, in_save = random.Random(attempt), attempt % 2
        victim, lines = draw.randrange(2), draw.randrange(1, 200 if in_save else 12_000)
        saving = False

        def count(frame, event, arg):
            nonlocal lines, saving
            file = frame.f_code.co_filename
            if file.endswith("checkpoint.py") and frame.f_code.co_name == "save":
                saving = event != "return"
            if "labsupport" not in file:
                return None
            lines -= saving or not in_save
            if not lines:
                os.kill(os.getpid(), signal.SIGKILL)
            return count

        if attempt < kills and dist.get_rank() == victim:
            sys.settrace(count)
        train(broken, text, current_device())

    launch(lambda: train(unbroken, text, current_device()), 2, record="off")
    assert launch(doomed, 2, record="off", max_restarts=kills).restarts == kills
    assert logged(broken.log) == logged(unbroken.log)
    assert len(logged(broken.log)) == job.steps


@pytest.mark.parametrize(
    "config",
    [
        replace(DENSE, head_dim=8, rope_theta=50.0, rope_scaling=RopeScaling(8, 1, 4, 16)),
        replace(MOE, tied=False, rope_theta=50.0),
    ],
    ids=["llama", "mixtral"],
)
def test_transformers_loads_an_export(tmp_path, config):
    model, tokens = Transformer(config), torch.randint(65, (2, 20))
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    export(model, tmp_path)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    assert_same(theirs(tokens).logits, model(tokens), 1e-5)


def test_a_tuned_model_keeps_its_tokenizer(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": 7, "hidden_size": 99}')
    (tmp_path / "tokenizer.json").write_text("its own")
    export(Transformer(DENSE), tmp_path / "tuned", origin=tmp_path)
    config = AutoConfig.from_pretrained(tmp_path / "tuned")
    assert (config.eos_token_id, config.hidden_size) == (7, DENSE.width)
    assert (tmp_path / "tuned" / "tokenizer.json").read_text() == "its own"


def test_export_replaces_only_an_earlier_export(tmp_path):
    for seed in (0, 1):
        export(Transformer(DENSE, seed), tmp_path)
    assert torch.equal(Pretrained(tmp_path).model().head.weight, Transformer(DENSE, 1).head.weight)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(SpecError, match="not from an earlier export"):
        export(Transformer(DENSE), tmp_path)


def test_the_command_extends_a_run_and_exports_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    common = ["train", "--device=cpu", "--dtype=float64", "--global-batch=2", "--seq-len=8"]
    assert main([*common, "--steps=4", "--log=whole"]) == 0
    resuming = [*common, "--log=parts", "--checkpoint=my run"]
    assert main([*resuming, "--steps=2", "--tp=2"]) == 0
    assert main([*resuming, "--steps=4", "--dp=2", "--zero=3"]) == 0
    assert_same(logged(tmp_path / "parts"), logged(tmp_path / "whole"))
    assert main([*resuming, "--steps=4", "--export=model", "--seed=1"]) == 0
    assert "a different seed" in capsys.readouterr().out
    assert Pretrained("model").config.layers == 4
    assert main([*resuming, "--model=tiny-moe"]) == 2
    assert "another model" in capsys.readouterr().err
