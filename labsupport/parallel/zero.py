"""ZeRO stages 1 and 2: each rank updates, and keeps state for, an N-th of each parameter's rows.

Rajbhandari et al., "ZeRO: Memory Optimizations Toward Training Trillion Parameter Models" (2020).
Data parallelism's all-reduce is cut into its two halves, and the update goes between them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup, Work

from labsupport.parallel.compat import all_gather_single, reduce_scatter_single
from labsupport.parallel.data import DataParallel
from labsupport.parallel.gradients import Bucket, gradient, join
from labsupport.parallel.placement import part, split


class Zero1(DataParallel):
    """Shards the optimizer's state: reduce-scatter the gradients, update, all-gather the weights.

    A shard is a view of its parameter, and its gradient a view of the parameter's gradient.
    """

    def finish_step(self) -> None:
        super().finish_step()
        for bucket in self.buckets:
            self._in_flight.append(start_gather(bucket, self.shard_of, self.group_of(bucket[0])))
            self._drain(leave=1)
        self._drain()

    def _shard(self, parameter: nn.Parameter) -> nn.Parameter:
        if not parameter.requires_grad:  # it has no state to shard
            return super()._shard(parameter)
        return split(parameter, 0, self.group_of(parameter))

    def _reduce(self, bucket: Bucket) -> None:
        self._drain()  # one message at a time, or their copies of the gradients would pile up
        summed = start_reduce_scatter([gradient(p) for p in bucket], self.group_of(bucket[0]))

        def finish() -> None:
            for parameter, rows in zip(bucket, summed(), strict=True):
                self._keep(parameter, rows)

        self._in_flight.append(finish)

    def _keep(self, parameter: nn.Parameter, rows: Tensor) -> None:
        mine = gradient(parameter).narrow(0, *part(len(parameter), self.group_of(parameter)))
        self.shard_of[parameter].grad = mine.copy_(rows)


class Zero2(Zero1):
    """Shards the gradients too: a bucket is freed as soon as it is on its way.

    No whole gradient remains to accumulate into, so every micro-batch has to communicate.
    """

    @contextmanager
    def backward(self, last: bool = True) -> Iterator[None]:
        with super().backward(last=True):
            yield

    def _reduce(self, bucket: Bucket) -> None:
        super()._reduce(bucket)
        for parameter in bucket:
            parameter.grad = None

    def _keep(self, parameter: nn.Parameter, rows: Tensor) -> None:
        shard = self.shard_of[parameter]
        shard.grad = rows if shard.grad is None else shard.grad.add_(rows)


# One message carries many tensors. It is a table with a line for each rank, which holds that
# rank's rows of the first tensor, then of the second, and so on, padded where rows run out.


def start_reduce_scatter(tensors: list[Tensor], group: ProcessGroup) -> Callable[[], list[Tensor]]:
    """Start to sum the tensors. The function returned waits, and gives this rank's rows of each."""
    ranks = group.size()
    table = join([_padded(t, ranks * _most(t, ranks)).view(ranks, -1) for t in tensors], 1)
    line = table.new_empty(table.shape[1])
    wait = _start(reduce_scatter_single, line, table.view(-1), group)
    mine = [
        cell.view(-1, *t.shape[1:])[: part(len(t), group)[1]]
        for t, cell in zip(tensors, line.split(_widths(tensors, ranks)), strict=True)
    ]

    def finish() -> list[Tensor]:
        wait()
        return mine

    return finish


def start_gather(
    parameters: Bucket, shard_of: dict[nn.Parameter, nn.Parameter], group: ProcessGroup
) -> Callable[[], None]:
    """Start to collect all ranks' shards. The function returned waits, and fills the parameters."""
    ranks = group.size()
    line = join([_padded(shard_of[p].data, _most(p, ranks)).view(-1) for p in parameters])
    table = line.new_empty(ranks, len(line))
    wait = _start(all_gather_single, table.view(-1), line, group)

    def finish() -> None:
        wait()
        for p, column in zip(parameters, table.split(_widths(parameters, ranks), 1), strict=True):
            if p.untyped_storage().size() == 0:  # stage 3 freed it
                p.untyped_storage().resize_(p.nbytes)
            # Through `.data`, as autograd must not take this for a change to what it saved.
            if column.numel() == p.numel():
                p.data.view_as(column).copy_(column)
            else:
                p.data.view(-1).copy_(column.flatten()[: p.numel()])

    return finish


def _start(
    collective: Callable[..., Work], output: Tensor, x: Tensor, group: ProcessGroup
) -> Callable[[], object]:
    """Start the collective, and return its `wait`. A group of one needs no communicator."""
    if group.size() == 1:
        output.copy_(x)
        return lambda: None
    return collective(output, x, group=group, async_op=True).wait


def _most(tensor: Tensor, ranks: int) -> int:
    """The rows that the first rank gets, which no other exceeds."""
    return -(-len(tensor) // ranks)


def _widths(tensors: list[Tensor] | Bucket, ranks: int) -> list[int]:
    return [_most(t, ranks) * t.shape[1:].numel() for t in tensors]


def _padded(tensor: Tensor, rows: int) -> Tensor:
    if len(tensor) == rows:
        return tensor.contiguous()
    return torch.cat([tensor, tensor.new_zeros(rows - len(tensor), *tensor.shape[1:])])
