import types

import torch.distributed as dist
import torch.distributed.config
from safetensors import safe_open


def test_an_attribute_that_shares_a_submodule_s_name(launch):
    model = types.SimpleNamespace(config=10)
    assert isinstance(torch.distributed.config, types.ModuleType)
    assert launch(lambda: model.config + dist.get_rank(), 2).values == [10, 11]


def test_a_class_from_a_rust_extension(launch):
    assert launch(lambda: hasattr(safe_open, "__enter__"), 1).values == [True]


FACTOR = 3


def test_a_global_that_only_a_nested_class_s_body_reads(launch):
    def program():
        class Settings:
            factor = FACTOR

        return Settings.factor

    assert launch(program, 1).values == [3]
