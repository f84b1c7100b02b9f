"""The mode that finds tensors left on the host, held against CUDA's rules.

Each snippet gets `x`, a tensor of four values on the device.
"""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fake_accelerator import run_on_fake_accelerator
from torch import nn

from labsupport.code_analysis import code_objects
from labsupport.trace.host_tensor_mode import HostTensorMode
from labsupport.trace.host_tensors import Fault, on_host

# PyTorch's fake tensors apply the same rules, so these two tables are also run on them.
FAIL = [
    "x + torch.zeros(4)",
    "x * torch.ones(1)",
    "x * torch.arange(4)",
    "x.sum() * torch.ones(4)",
    "x.sum() > torch.ones(4)",
    "x @ torch.eye(4)",
    "torch.cat([x, torch.empty(0, 2).flatten(), torch.ones(2)])",
    "x + torch.zeros(8)[:4].double().exp()",
    "x + torch.zeros_like(torch.ones(4))",
    "x + torch.ones(4).new_zeros(4)",
    "x + torch.zeros(4, device=torch.ones(1).device)",
    "x + torch.zeros(4, device='cpu')",
    "x + torch.zeros(4, device=torch.device('cpu'))",
    "x + x.cpu()",
    "x + x.to('cpu')",
    "x + x.to(torch.ones(1))",
    "x + torch.ones(4).to(x.dtype)",
    "x + torch.ones(4).view_as(x)",
    "x + torch.empty(4).copy_(x)",
    "y = torch.empty(4); y[:] = x; x + y",
    "y = torch.ones(4); y.to(x.device); x + y",
    "x.masked_fill(torch.ones(4) > 0, 0.0)",
    "torch.where(torch.ones(4) > 0, x, x)",
    "nn.Linear(4, 4)(x)",
    "F.linear(x, nn.Parameter(torch.ones(4, 4)))",
]
PASS = [
    "x + torch.zeros(4, device=x.device)",
    "x + x.new_zeros(4) + torch.ones_like(x)",
    "x + torch.ones(4).to(x.device)",
    "x + torch.ones(4).to(device=x.device, dtype=x.dtype)",
    "x + torch.ones(4).to(x)",
    "x + torch.ones(4).type_as(x)",
    "x + torch.zeros(4, device=x.device.type)",
    "x + x.cpu().to(x.device)",
    "x * torch.ones(()) + torch.ones(4).sum()",
    "total = torch.zeros(()); total = total + x.sum(); torch.stack([total, x.sum()])",
    "x.view_as(torch.ones(2, 2)) + x.view(2, 2)",
    "x.clone().copy_(torch.ones(4)) + x",
    "y = x.clone(); y[:2] = torch.ones(2); x + y",
    "y = torch.ones(4); y = y.to(x.device) if y.device != x.device else y; x + y",
    "nn.Linear(4, 4, device=x.device)(x)",
    "nn.Linear(4, 4).to(x.device)(x)",
    "with torch.device(x.device): x + torch.ones(4)",
]
# Fake tensors have no values, do not check these calls, or are more lenient than CUDA.
ALSO_FAIL = [
    "x + torch.tensor([1.0, 2, 3, 4])",
    "x + torch.tensor(x.tolist())",
    "x[:2] + torch.tensor([x[0], x[1]])",
    "x + torch.zeros(x.new_tensor(4).long())",
    "x + torch.Tensor([1, 2, 3, 4])",
    "x + torch.Tensor(4)",
    "x + torch.LongTensor([1, 2, 3, 4])",
    "x + x.type(torch.DoubleTensor)",
    "x + torch.from_numpy(np.ones(4))",
    "x + torch.as_tensor(np.ones(4))",
    "x + torch.frombuffer(bytearray(4), dtype=torch.uint8)",
    "x + torch.asarray(bytearray(4), dtype=torch.uint8)",
    "total = torch.zeros(()); total += x.sum()",
    "torch.stack([torch.tensor(0.0), x.sum()])",
    "torch.arange(4)[x > 0]",
    "torch.arange(4)[x.argsort()]",
    "y = torch.zeros(4); y[x.argsort()] = 1.0",
    "y = x.clone(); y[x.argsort()] = torch.ones(4)",
    "y = torch.zeros(4); y[[0, 1]] = x[:2]",
    "x.index_select(0, torch.arange(2))",
    "x.gather(0, torch.arange(2))",
    "torch.arange(4).repeat_interleave(x.argsort())",
    "nn.Parameter(x).grad = torch.zeros(4)",
    "nn.Parameter(x.sum()).grad = torch.zeros(())",
    "nn.Parameter(torch.zeros(4)).grad = x",
    "p = nn.Parameter(x); p.data = torch.zeros(4); p + x",
    "x.numpy()",
    "np.asarray(x)",
    "x + on_host(x.clone())",
    "y = nn.Parameter(x); y.register_hook(lambda g: g + torch.ones(4)); y.sum().backward()",
]
ALSO_PASS = [
    "x + x.new_tensor([1, 2, 3, 4])",
    "x + torch.tensor([1, 2, 3, 4], device=x.device)",
    "x + torch.as_tensor(x)",
    "x[torch.arange(2)] + x[[0, 1]]",
    "x[torch.ones(4) > 0] + x",
    "y = x.clone(); y[torch.arange(2)] = x[:2]; y + x",
    "y = x.clone(); y[x.argsort()] = torch.tensor(1.0)",
    "torch.arange(4)[x.argmax()] + x",
    "torch.ones(4).view(x.new_tensor(2).long(), -1) + torch.ones(2)",
    "torch.ones(4).fill_(x.sum()) + torch.ones(4)",
    "x.tensor_split(torch.tensor([1]))[0] + x",
    "x.masked_fill(x > 0, torch.tensor(0.0))",
    "torch.ones(4) + torch.from_numpy(np.ones(4))",
    "x + torch.frombuffer(bytearray(4), dtype=torch.uint8).to(x.device)",
    "torch.ones(4) + x.cpu()",
    "x.cpu().numpy()",
    "x + on_host(x.clone()).to(x.device)",
    "p = nn.Parameter(torch.ones(4)); p.sum().backward(); p.grad + torch.ones(4)",
    "p = nn.Parameter(x.clone()); p.sum().backward(); torch.optim.AdamW([p]).step(); p + x",
    "p = nn.Parameter(x.clone()); p.sum().backward(); nn.utils.clip_grad_norm_([p], 1.0); p + x",
]


def define(snippet):
    names = {"torch": torch, "nn": nn, "F": F, "np": np, "on_host": on_host}
    exec(f"def run(x):\n    {snippet}", names)
    return names["run"]


def watch(function):
    mistakes, x = [], torch.tensor([1.0, 3, 2, 4])
    with HostTensorMode(
        list(code_objects(function.__code__)), lambda _: False, mistakes
    ).watching():
        function(x)
    return mistakes


@pytest.mark.parametrize("snippet", FAIL + ALSO_FAIL)
def test_what_fails_on_cuda_is_found(snippet):
    (mistake,) = watch(define(snippet))
    assert mistake.is_certain
    assert mistake.used.number == 2


@pytest.mark.parametrize("snippet", PASS + ALSO_PASS)
def test_what_works_on_cuda_is_accepted(snippet):
    assert watch(define(snippet)) == []


def test_pytorchs_fake_tensors_agree():
    def failures(device):
        found = {}
        for snippet in FAIL + PASS:
            try:
                define(snippet)(torch.ones(4, device=device))
            except RuntimeError as error:
                found[snippet] = str(error)
        return found

    found = run_on_fake_accelerator(failures)
    assert list(found) == FAIL, found
    assert all("device" in message for message in found.values()), found


def test_a_mistake_names_where_the_tensor_was_made_and_where_it_was_used():
    def run(x):
        zeros = torch.zeros(4)
        halves = zeros / 2
        return x + halves

    (mistake,) = watch(run)
    assert mistake.created.text == "zeros = torch.zeros(4)"
    assert mistake.used.text == "return x + halves"


def test_a_backward_that_returns_a_host_gradient_is_found():
    def run(x):
        class Double(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return 2 * x

            @staticmethod
            def backward(ctx, grad):
                return torch.empty(grad.shape).copy_(2 * grad)

        Double.apply(x.requires_grad_()).sum().backward()

    assert [mistake.fault for mistake in watch(run)] == [Fault.GRADIENT]


def test_code_that_asks_for_the_device_is_not_judged():
    (mistake,) = watch(define("y = torch.ones(4); x + (y.cuda() if x.is_cuda else y)"))
    assert not mistake.is_certain


def test_moving_a_tensor_to_its_own_device_does_not_copy_it():
    def run(x):
        for same in (x.to(x.device), x.to(x.device.type), x.to(x), x.type_as(x)):
            assert same is x

    assert watch(run) == []


def test_pytorch_is_restored():
    before = torch.Tensor.__init__, torch.autograd._engine_run_backward
    with pytest.raises(ZeroDivisionError):
        watch(lambda x: 1 / 0)
    assert (torch.Tensor.__init__, torch.autograd._engine_run_backward) == before
    assert watch(define("x + torch.LongTensor([1])"))
