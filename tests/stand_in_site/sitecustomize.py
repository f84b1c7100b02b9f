"""Python imports this at start-up in every process that `stand_in_nccl.environ()` is given to."""

import sys
from importlib.machinery import PathFinder


def four_gpus(gpus):
    card = gpus.Card("GPU-stand-in", "NVIDIA H100 80GB HBM3 (stand-in)", 80 * 2**30, (9, 0))
    gpus.survey = gpus.probe = lambda: gpus.Survey((card,) * 4)


def forkable(engines):
    warm = engines.Engine.wait_until_warm
    engines.Engine.wait_until_warm = lambda self: {**warm(self), "cuda": warm(self).get("cpu")}


def gloo_for_nccl(world):
    init_world = world.init_world

    def init(device_type, index, **options):
        device = init_world("cpu", index, **options)
        if device_type == "cuda":
            import stand_in_nccl

            stand_in_nccl.become_a_gpu_rank()
        return device

    world.init_world = init


PATCHES = {
    "labsupport.launch.gpus": four_gpus,
    "labsupport.launch.engines": forkable,
    "labsupport.launch.world": gloo_for_nccl,
}


class PatchOnImport:
    def find_spec(self, name, path, target=None):
        if name not in PATCHES:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), PATCHES[name](module))
        return spec


sys.meta_path.insert(0, PatchOnImport())
