"""The messages between pipeline stages, in an order that cannot deadlock on NCCL."""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from labsupport.parallel.pipeline import P2PQueue
from labsupport.schedules.actions import Schedule
from labsupport.schedules.timing import time_schedule
from labsupport.schedules.validation import Task


class Mailbox:
    """Sends and receives this rank's activations and gradients during one step of a pipeline.

    It simulates the schedule, and all ranks post their messages in the order in which the
    simulation sends them. That order cannot deadlock, whatever valid schedule it is.

    Args:

    - `schedule`: the actions of every rank. Rank r of `group` has stage r.
    - `like`: every message has the shape, dtype and device of this tensor.
    - `group`: the ranks of the pipeline. On NCCL, they must already have made one collective call.
    """

    def __init__(self, schedule: Schedule, like: Tensor, group: ProcessGroup | None = None) -> None:
        timing, self.rank = time_schedule(schedule), dist.get_rank(group)
        self.program = timing.program
        messages = [m for m in timing.messages if self.rank in (m.sender, m.receiver)]
        new_buffer = partial(torch.empty, like.shape, dtype=like.dtype, device=like.device)
        self.queue = P2PQueue(messages, group or dist.group.WORLD, new_buffer)  # type: ignore[arg-type]

    def receive(self, kind: str, i: int) -> Tensor | None:
        """Wait for the input of action `kind` on micro-batch `i`, and return it.

        For "F" this is the previous stage's output, and for "B" the gradient of this stage's
        output. It is None if there is no such stage, and for "W".
        """
        task = Task(kind, i, self.rank)
        if self.program.source(task) is None:
            return None
        self.queue.await_input(task)
        if (received := self.queue.take(task)) is None:
            raise RuntimeError(
                f"Stage {self.rank} cannot receive the input of {kind}({i}). Either it has already "
                "received it, or it has not sent the result of one of its earlier actions."
            )
        return received

    def send(self, kind: str, i: int, tensor: Tensor | None) -> None:
        """Send the result of action `kind` on micro-batch `i`, without waiting.

        For "F" pass this stage's output, and for "B" the gradient of its input. If no stage needs
        the result, nothing is sent, and `tensor` may be None.
        """
        consumer = Task(kind, i, self.rank + (1 if kind == "F" else -1))
        if kind != "W" and consumer in self.program.rank_of:
            if tensor is None:
                raise RuntimeError(
                    f"Stage {self.rank} must send a tensor for {kind}({i}), not None."
                )
            self.queue.deliver(consumer, tensor)

    def close(self) -> None:
        """Wait until all messages have been delivered. Call this after the last action."""
        self.queue.close()
