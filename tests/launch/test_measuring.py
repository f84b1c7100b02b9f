"""Which cells need GPUs. tests/launch/test_nccl_behaviour.py has what a busy hub does with them."""

import pytest

from labsupport.launch.measuring import needs_gpus


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("time_it(step, device)", True),
        ("start = time.time()", True),
        ("from time import time\ntime()", True),
        ("def lap():\n    return [perf_counter() for _ in range(3)]", True),
        ("size = lab_size(device)", True),
        ("torch.cuda.max_memory_allocated()", True),
        ("x.cuda()", True),
        ("x.to('cuda:0')", True),
        ("dist.init_process_group('nccl')", True),
        ("with torch.profiler.profile(): pass", True),
        ("dist.all_reduce(torch.ones(1, device=device))", False),
        ("n = 2**20 if device.type == 'cuda' else 8", False),
        ("import time\ntime.sleep(1)", False),
        ("x.item()  # on cuda, time_it would differ", False),
        ("with torch.profiler.record_function('step'): pass", False),
    ],
)
def test_a_clock_or_cuda_in_the_code_decides(source, expected):
    assert needs_gpus([compile(source, "cell", "exec")]) == expected
