from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from oracle import AWKWARD, assert_same, batch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as dtensor
from torch.profiler import record_function

from labsupport.launch import current_device
from labsupport.model import Transformer
from labsupport.model.classic import ClassicBlock, Dropout
from labsupport.parallel.gradients import sum_copies
from labsupport.parallel.placement import placement
from labsupport.parallel.recompute import recompute
from labsupport.parallel.tensor import tensor_parallel
from labsupport.parallel.vocabulary import sharded_loss
from labsupport.specs import Cluster

EVEN = replace(AWKWARD, tied=False, mlp_width=24)  # DTensor's local tensors must be of one size


def with_dtensor(model, sequence_parallel):
    mesh = init_device_mesh(current_device().type, (dist.get_world_size(),))
    between = Shard(1) if sequence_parallel else Replicate()
    column, row = dtensor.ColwiseParallel, dtensor.RowwiseParallel
    plan = {
        "embedding": row(input_layouts=Replicate(), output_layouts=between),
        "blocks.*.attention.qkv.*": column(input_layouts=between),
        "blocks.*.attention.out": row(output_layouts=between),
        "blocks.*.mlp.gate_up.*": column(input_layouts=between),
        "blocks.*.mlp.down": row(output_layouts=between),
        "head": column(input_layouts=between, use_local_output=False),
    }
    if sequence_parallel:
        plan |= dict.fromkeys(["blocks.*.*_norm", "norm"], dtensor.SequenceParallel())
    return dtensor.parallelize_module(model, mesh, plan)


@pytest.mark.sampled
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("t", [2, 3, 4])
def test_loss_and_gradients_agree_with_dtensor(launch, t, sequence_parallel):
    def both():
        device = current_device()
        tokens, targets = (x.to(device) for x in batch(EVEN, 2, 12, step=0))
        ours, theirs = (Transformer(EVEN).to(device, torch.float64) for _ in range(2))
        tensor_parallel(ours, sequence_parallel=sequence_parallel)
        loss = sharded_loss(ours(tokens), targets, EVEN.vocab, dist.group.WORLD)
        loss.backward()
        sum_copies(ours.parameters())
        with dtensor.loss_parallel():
            logits = with_dtensor(theirs, sequence_parallel)(tokens)
            other = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
            other.backward()
        got, want = {"loss": loss.detach()}, {"loss": other.detach().full_tensor()}
        for name, parameter in ours.named_parameters():
            grad = theirs.get_parameter(name).grad
            whole = grad.full_tensor() if isinstance(grad, DTensor) else grad
            got[name], want[name] = parameter.grad, whole[placement(parameter).box.slices]
        return got, want

    for got, want in launch(both, t).values:
        assert_same(got, want)


def classic(width, heads, dropout, dtype, t=1, sequence_parallel=False):
    torch.manual_seed(0)
    block = ClassicBlock(width, heads, dropout).to(current_device(), dtype)
    torch.manual_seed(1 + dist.get_rank())
    if t > 1:
        tensor_parallel(block, sequence_parallel=sequence_parallel)
    return block


def inputs(shape, dtype, sequence_parallel):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(current_device(), dtype)
    mine = x.chunk(dist.get_world_size(), 1)[dist.get_rank()] if sequence_parallel else x
    return mine.clone().requires_grad_()


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_classic_block_with_biases_equals_one_device(launch, sequence_parallel):
    def both():
        whole = classic(12, 6, 0.0, torch.float64)
        split = classic(12, 6, 0.0, torch.float64, 3, sequence_parallel)
        whole(inputs((2, 6, 12), torch.float64, False)).square().sum().backward()
        split(inputs((2, 6, 12), torch.float64, sequence_parallel)).square().sum().backward()
        sum_copies(split.parameters())
        boxes = {name: placement(p).box.slices for name, p in split.named_parameters()}
        want = [p.grad[boxes[name]] for name, p in whole.named_parameters()]
        return [p.grad for p in split.parameters()], want

    for got, want in launch(both, 3).values:
        assert_same(got, want)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_dropout_masks_are_shared_exactly_where_the_activations_are(launch, sequence_parallel):
    def run(recomputed):
        block, masks = classic(16, 4, 0.5, torch.float64, 2, sequence_parallel), {}
        for name, module in block.named_modules():
            if isinstance(module, Dropout):
                module.register_forward_hook(
                    lambda m, x, y, name=name: masks.update({name: y == 0})
                )
        if recomputed:
            recompute(block)
        block(inputs((2, 8, 16), torch.float64, sequence_parallel)).square().sum().backward()
        return masks, [p.grad for p in block.parameters()]

    first, second = launch(lambda: (run(False), run(True)), 2).values
    same = {name: torch.equal(mask, second[0][0][name]) for name, mask in first[0][0].items()}
    outside = dict.fromkeys(["attention_dropout", "mlp_dropout"], not sequence_parallel)
    assert same == {"attention.core.dropout": False, **outside}
    assert not torch.equal(first[0][0]["attention_dropout"], first[0][0]["mlp_dropout"])
    assert_same(first[1][1], first[0][1])


@pytest.mark.parametrize("t", [2, 4])
def test_activations_are_korthikanti_s_table(launch, t):
    b, s, h, a = 2, 16, 32, 4
    rows = {  # (t, sequence parallel, what is recomputed): bytes in units of sbh
        (1, False, None): 34 + 5 * a * s / h,
        (t, False, None): 10 + 24 / t + 5 * a * s / (h * t),
        (t, True, None): 34 / t + 5 * a * s / (h * t),
        (t, False, "attention.core"): 10 + 24 / t,
        (t, True, "attention.core"): 34 / t,
        (t, False, ""): 2,
    }

    def forward():
        for degree, sequence_parallel, part in rows:
            block = classic(h, a, 0.1, torch.bfloat16, degree, sequence_parallel)
            if part is not None:
                recompute(block.get_submodule(part))
            x = inputs((b, s, h), torch.bfloat16, sequence_parallel)
            with record_function(str((degree, sequence_parallel, part))):
                loss = block(x.clone()).sum()  # counts the input, and not the output
            loss.backward()
            del loss

    run = launch(forward, t, record="full")
    statistic = 2 if run.device == "cpu" else 4  # bytes per LayerNorm statistic
    for (degree, sequence_parallel, part), sbh in rows.items():
        memory = run.trace.within(str((degree, sequence_parallel, part))).memory(0)
        tokens = 0 if part == "" else s * b // (t if sequence_parallel else 1)
        extra = 2 * 2 * statistic * tokens + 2  # two norms' two statistics, and the loss
        assert memory.end["activations"] - memory.start["activations"] == sbh * s * b * h + extra


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_the_input_s_gradient_travels_during_w(launch, sequence_parallel):
    def step():
        block = classic(256, 4, 0.0, torch.float32, 2, sequence_parallel)
        loss = block(inputs((2, 32, 256), torch.float32, sequence_parallel)).sum()
        with record_function("backward"):
            loss.backward()
            del loss

    trace = launch(step, 2, record="full").trace.within("backward")
    cluster = Cluster.preset("teaching")
    # Only sequence parallelism's all-gathers of the two output gradients overlap with no matmul.
    gathers = 2 * cluster.fast.seconds(2 * 16 * 256 * 4) if sequence_parallel else 0
    assert trace.project(cluster).exposed(0) == pytest.approx(gathers, abs=1e-9)
