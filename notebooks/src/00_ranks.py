# %% [markdown]
# # Lab 00: Ranks and point-to-point communication
#
# A large language model is trained by thousands of processes, one per GPU. They all run the same
# program, but they share no memory. To work together, they must send tensors to each other. In this
# lab you send your first tensors, and you learn why distributed programs often hang.
#
# After this lab you can:
#
# - run a cell on several processes and collect their results;
# - send a tensor between two processes, and around a ring of processes;
# - explain a deadlock and fix it;
# - read the bytes sent and the waiting time from a trace.
#
# The extensions show how to start the processes without a notebook, what happens when one process
# raises an error, and how to debug it.
#
# **Needs:** about 90 minutes, up to 4 ranks and 2 GB of memory. No GPU is required. You should know
# Python, PyTorch and what a transformer is.
#
# ## How a lab works
#
# Run the cells in order, with Shift+Enter. Every lab has these parts:
#
# - **Exercises** are functions that you write. A **check** then tests each one.
# - **Predictions** ask you to work out a number before a cell measures it.
# - **Folds** hide hints and explanations. Try first, and then click to open them.
# - The **core** ends at the summary. The **extensions** and problems after it are optional.
#
# The first cell loads PyTorch, which takes a few seconds.

# %%
# %load_ext labsupport
import time

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.profiler import record_function

from labsupport import check, exercise, plots, reveal, solution
from labsupport.labs.lab00_ranks import figures

# %% [markdown]
# ## 1. Why one GPU is not enough
#
# The largest [Llama 3](https://arxiv.org/abs/2407.21783) model has 405 billion parameters. Training
# it took $3.8 \times 10^{25}$ floating-point operations (FLOPs). Each of its H100 GPUs had 80 GB of
# memory and computed about $400 \times 10^{12}$ FLOPs per second.

# %% tags=["nbval-check-output"]
weight_bytes = 405e9 * 2  # 2 bytes per parameter
gpu_seconds = 3.8e25 / 400e12

print(f"Weights: {plots.format_bytes(weight_bytes)}, the memory of {weight_bytes / 80e9:.1f} GPUs")
print(f"Training on one GPU: {plots.format_seconds(gpu_seconds)}")
print(f"Training on 16,384 GPUs: {plots.format_seconds(gpu_seconds / 16_384)}")

# %% [markdown]
# On one GPU, the model does not fit and the training takes far too long. So we split the batch, the
# model or both over many GPUs. The picture shows the six techniques that this course teaches. Each
# panel has a batch on the left and a model on the right, coloured by the GPU that holds each part.
# You do not need to remember the techniques yet.

# %% tags=["diagram"]
figures.techniques()

# %% [markdown]
# In every technique, a GPU needs tensors that another GPU holds. So the course starts with
# communication.
#
# ## 2. Ranks and the world size
#
# Each process of a distributed program has a number, counted from 0, called its **rank**. We also
# call the process itself a rank. The number of ranks is the **world size**, written $N$.
#
# A cell that starts with `%%torchrun -n 4` starts four new processes, and each of them runs the
# entire cell.

# %% tags=["diagram"]
figures.ranks()

# %%
# %%torchrun -n 4
print(f"I am rank {rank} of {world_size}. Device: {device}. Backend: {dist.get_backend()}.")

# %% [markdown]
# The cell gets three variables:
#
# | Variable | Meaning |
# | --- | --- |
# | `rank` | This process's rank. In a function, use `dist.get_rank()`. |
# | `world_size` | The number of ranks. In a function, use `dist.get_world_size()`. |
# | `device` | This rank's GPU, or the CPU. |
#
# The **backend** is the library that moves tensors between ranks. If a GPU is available for every
# rank, the backend is NVIDIA's **NCCL** (pronounced "nickel"). Otherwise it is **Gloo**, which runs
# on the CPU. The same code works with both, if you create your tensors on `device`. The option
# `--device cpu` makes a cell use the CPU even if you have GPUs.
#
# All ranks run the same code, so they use `rank` to choose different work. Below, each rank sums
# one quarter of the numbers 0 to 99. The option `-o run` stores the result in the notebook. Then
# `run.values` lists the value of the cell's last expression on each rank.

# %%
# %%torchrun -n 4 -o run
my_numbers = torch.arange(100, device=device).chunk(world_size)[rank]
my_numbers.sum().item()

# %% tags=["nbval-check-output"]
print("Partial sums:", run.values, "Total:", sum(run.values))

# %% [markdown]
# Each rank gets its own *copy* of the notebook's variables and functions. By default, the ranks
# exit when the cell ends, and these copies are lost. So define shared functions in an ordinary
# cell, and return results with `-o`.
#
# ## 3. Send and receive
#
# Above, the notebook computed the total. Real training has no notebook, so the ranks must exchange
# their results directly. **Point-to-point communication** moves one tensor, called a **message**,
# from one rank to another. It takes two calls. The sender names the destination, `dst`, and the
# receiver names the source, `src`.

# %% tags=["diagram"]
figures.send_and_receive()

# %%
# %%torchrun -n 2
if rank == 0:
    x = torch.tensor([1.0, 2.0, 3.0], device=device)
    dist.send(x, dst=1)
else:
    x = torch.zeros(3, device=device)
    print("before:", x.tolist())
    dist.recv(x, src=0)
    print("after: ", x.tolist())

# %% [markdown]
# `dist.recv` does not return the tensor. It overwrites a tensor that you supply, called the
# **buffer**. Only the values are sent, so the receiver must already know the shape and the dtype.
# `torch.empty_like(x)` creates a buffer that matches `x`.
#
# Both calls are **blocking**. A receive waits until the data has arrived, and a send waits until
# the other rank receives it.
#
# ### Exercise 1: ping-pong
#
# The docstring states the entire task. Replace `raise NotImplementedError` with your code, and run
# the cell. Then run the `check` below it, which tests your function on real ranks. If you are
# stuck, open the hints one at a time.


# %%
@exercise
def ping_pong(x: Tensor) -> Tensor:
    """Add the tensors of ranks 0 and 1, using `dist.send` and `dist.recv`.

    Every rank calls this function, with an `x` of the same shape and dtype.

    - Rank 0 sends its `x` to rank 1.
    - Rank 1 adds its own `x`, and sends the sum back.
    - Ranks 0 and 1 both return the sum. Any other rank sends nothing and returns its own `x`.
    """
    raise NotImplementedError


# %%
check(ping_pong)

# %% [markdown]
# <details><summary>Hint 1</summary>
#
# Every rank runs the same function. How can a rank find out which part is its own?
#
# </details>
# <details><summary>Hint 2</summary>
#
# Write three branches: rank 0, rank 1 and all other ranks. Each send needs a matching receive on
# the other rank, and each receive needs a buffer.
#
# </details>
#
# A line that starts with ✓ means that your function passed. A `%%torchrun` cell can now call it.

# %% tags=["nbval-check-output"]
# %%torchrun -n 2
x = torch.tensor([1.0, 2.0], device=device) * 10**rank
print("had", x.tolist(), "and returned", ping_pong(x).tolist())

# %% [markdown]
# The cell above works even if you skipped the exercise. Until you write your answer, the notebook
# uses the course's **reference answer**. `check` then reports that you have not attempted the
# exercise. To read the reference answer after you have tried, run `solution(ping_pong)` in a new
# cell.
#
# **The next cell fails on purpose**, to show how a check reports a wrong answer. The argument
# `against` names the exercise to test.


# %% tags=["raises-exception"]
def does_nothing(x):
    return x


check(does_nothing, against="ping_pong")

# %% [markdown]
# The report names the test case, the wrong values and a likely cause. Checks run on the CPU, so
# they give the same result on every machine. They still notice a tensor that would be on the wrong
# device in a GPU run, such as one from `torch.empty(3)`. They also test a few conventions for every
# answer, which the [contents page](contents.ipynb) lists. For example, do not change your inputs.
#
# ## 4. Deadlock
#
# Suppose that two ranks want to swap tensors, and that both call `recv` first. Each rank then waits
# for the other rank's `send`. But that `send` never starts, because the other rank is also waiting.
# When ranks wait for each other in a cycle, the program is in a **deadlock**.

# %% tags=["diagram"]
figures.deadlock()

# %% [markdown]
# The next cell tries the opposite order: both ranks send first. **It also fails on purpose.**
# Before you run it, follow both ranks line by line. Where does each rank stop, and why?

# %% tags=["raises-exception", "hide-output"]
# %%torchrun -n 2 --device cpu
peer = 1 - rank  # the other rank
mine, theirs = torch.full((3,), rank), torch.full((3,), -1)
dist.send(mine, dst=peer)
dist.recv(theirs, src=peer)

# %% [markdown]
# <details><summary>Explanation</summary>
#
# Both ranks stop in `dist.send`. A blocking send waits for the matching receive, which is on the
# other rank's next line.
#
# The cell uses the CPU because this bug is harder to reproduce on GPUs. NCCL may store a small
# message and let the sender continue. So the code can pass a small test and then hang on a large
# tensor.
#
# </details>

# %% [markdown]
# In a deadlock nothing crashes, so PyTorch reports nothing until a timeout, many minutes later.
# `%%torchrun` detects the deadlock, stops the ranks and prints a report. To diagnose any hang, ask
# three questions:
#
# 1. On which line is each rank?
# 2. Which rank is it waiting for?
# 3. Why has that rank not made the matching call?
#
# ## 5. Non-blocking and batched communication
#
# `dist.isend` and `dist.irecv` are **non-blocking**. They start a transfer and return immediately.
# We say that they **post** the transfer. Each call returns a **handle**, an object whose `wait()`
# method waits for the transfer to finish. Until then, do not change the tensor that you send, and
# do not read the buffer.
#
# Non-blocking calls seem to fix the deadlock:

# %%
# %%torchrun -n 2 --device cpu -o swap
peer = 1 - rank
mine, theirs = torch.full((3,), rank), torch.full((3,), -1)
sending = dist.isend(mine, dst=peer)
receiving = dist.irecv(theirs, src=peer)
sending.wait()
receiving.wait()
print(theirs.tolist())

# %% tags=["ci-only"]
assert swap.trace.violations()

# %% [markdown]
# The swap works on Gloo, but the cell warns that it could hang on GPUs. On a GPU, each call joins a
# queue called a **stream**, whose entries run in order. Python continues after `isend`, but the
# receive cannot start until the send has finished. The left panel shows the result: the same
# deadlock, inside the streams.

# %% tags=["diagram"]
figures.streams()

# %% [markdown]
# To catch such bugs without a GPU, the course tests every CPU run against NCCL's stricter rules. A
# broken rule gives a warning in a cell, and a failure in a check.
#
# The fix, in the right panel, is to post both calls as one **batch** of calls. Such a batch is a
# single entry in the stream, and all its messages travel at the same time. `dist.P2POp` describes
# one call: the operation, the tensor and the other rank, or **peer**. `dist.batch_isend_irecv`
# posts a list of these calls and returns their handles.

# %% tags=["nbval-check-output"]
# %%torchrun -n 2
peer = 1 - rank
mine, theirs = torch.full((3,), rank, device=device), torch.full((3,), -1, device=device)
messages = [dist.P2POp(dist.isend, mine, peer), dist.P2POp(dist.irecv, theirs, peer)]
for work in dist.batch_isend_irecv(messages):
    work.wait()
print(theirs.tolist())

# %% [markdown]
# ## 6. Process groups and rings
#
# A **process group** is a set of ranks that communicate with each other. `dist.new_group` creates
# one. Every rank must create every group, in the same order, even if it is not a member.
#
# A member has two numbers. Its **global rank** is the rank that we have used so far. Its **group
# rank** is its position in the group, counted from 0. Here are four ranks in two groups:
#
# | Global rank | 0 | 1 | 2 | 3 |
# | --- | --- | --- | --- | --- |
# | Group | `evens` | `odds` | `evens` | `odds` |
# | Group rank | 0 | 0 | 1 | 1 |
#
# The next cell repeats the swap inside these groups. `group_peer` names the peer by its group rank.

# %% tags=["nbval-check-output"]
# %%torchrun -n 4
evens, odds = dist.new_group([0, 2]), dist.new_group([1, 3])
group = odds if rank % 2 else evens
group_rank, group_size = dist.get_rank(group), dist.get_world_size(group)

mine, theirs = torch.tensor([rank], device=device), torch.tensor([-1], device=device)
messages = [
    dist.P2POp(dist.isend, mine, group=group, group_peer=1 - group_rank),
    dist.P2POp(dist.irecv, theirs, group=group, group_peer=1 - group_rank),
]
for work in dist.batch_isend_irecv(messages):
    work.wait()
print(f"group rank {group_rank} of {group_size}, swapped with global rank {theirs.item()}")

# %% [markdown]
# Most functions in this course take a `group` argument. Its default, `None`, means all ranks. With
# a group, use `group_peer`, `group_dst` or `group_src`. A plain `peer`, `dst` or `src` is always a
# global rank.
#
# ### Exercise 2: ring shift
#
# In a **ring**, the ranks of a group form a circle: after the last rank comes rank 0 again. In a
# **ring shift**, every rank sends a tensor to the next rank and receives one from the previous
# rank.

# %% tags=["diagram"]
figures.shift()

# %% [markdown]
# A message and its buffer must be **contiguous**: stored in order, in one block of memory. A column
# of a matrix, for example, is not contiguous. `x.contiguous()` makes a copy if one is needed.


# %%
@exercise
def ring_shift(x: Tensor, group: ProcessGroup | None = None) -> Tensor:
    """Send `x` to the next rank of the ring, and return what the previous rank sent.

    - `x` has the same shape and dtype on every rank. It might be non-contiguous. Do not change it.
    - `group` holds the ranks of the ring, and may be only some of all the ranks.

    A rank cannot send to itself, so return `x` if the group has only one rank.
    Use only sends and receives. Your function must not deadlock on NCCL.
    """
    raise NotImplementedError


# %%
check(ring_shift)

# %% [markdown]
# <details><summary>Hint 1</summary>
#
# Start from the batched swap above. Which rank do you send to now, and which do you receive from?
#
# </details>
# <details><summary>Hint 2</summary>
#
# Get the group rank and the group size, and handle a group of one first. Use `%` to keep a peer's
# number inside the ring: in Python, `-1 % 4` is 3. Make `x` contiguous before you call
# `torch.empty_like`, or the buffer may be non-contiguous too. Then post one batch and wait.
#
# </details>
#
# ## 7. Traces and timelines
#
# `%%torchrun` records every communication call in a **trace**, which `-o run` stores as
# `run.trace`. We use traces to compare the real cost of a program with our predictions.
#
# **Predict.** Four ranks each hold 1,000 float32 values. They shift their tensors until every
# tensor is back on its original rank. How many bytes does rank 0 send? Replace `None` with your
# number, and then run the next three cells. `reveal` compares your number with the measurement.
# Predictions are not graded.

# %%
lap_prediction = None  # bytes

# %%
# %%torchrun -n 4 -o lap
start = x = torch.randn(1000, device=device)
for _ in range(world_size):
    x = ring_shift(x)
torch.equal(x, start)  # Is the tensor back on its original rank?

# %% tags=["nbval-check-output"]
reveal(lap_prediction, lap.trace.bytes_sent(0), "bytes", ranks=4)

# %% tags=["ci-only"]
assert all(lap.values) and lap.trace.bytes_sent(0) == 16_000

# %% [markdown]
# <details><summary>Explanation</summary>
#
# A float32 value has 4 bytes, so one message has 4,000 bytes. A tensor returns after 4 shifts, and
# rank 0 sends one message per shift. The total is 16,000 bytes. We do not count the bytes that rank
# 0 receives.
#
# </details>

# %% [markdown]
# A trace also records when each call happened. In the next cell, the ranks alternate between
# computation and communication, as in training. We simulate the computation with `time.sleep`, and
# rank 2 is three times slower than the others. `record_function` names a part of the run, and
# `trace.within` selects that part.

# %%
# %%torchrun -n 4 --device cpu -o uneven
x = torch.zeros(1000)
dist.barrier()  # Wait until every rank is here, so that all ranks start together.
with record_function("three steps"):
    for _ in range(3):
        with record_function("compute"):
            time.sleep(0.3 if rank == 2 else 0.1)
        x = ring_shift(x)

# %%
plots.timeline(uneven.trace.within("three steps"))

# %% [markdown]
# This picture is a **timeline**. Time runs to the right, and each arrow is a message. Each rank has
# two lanes (rows). The upper lane shows when the rank computes or waits. The lower lane shows its
# sends and receives.
#
# In JupyterLab and in the web book, the timeline is interactive. Point at a bar to see its
# operation, size, duration and source line. Hold Ctrl and scroll to zoom, drag to pan, and
# double-click to reset.
#
# In the first shift, both neighbours of the slow rank 2 wait: rank 1 to send, and rank 3 to
# receive. In the second shift, the delay also reaches rank 0. From then on, the entire ring runs at
# the speed of its slowest rank. So a long communication call does not always mean a slow network.
# The other rank may be late.
#
# Time in which a rank waits for communication and computes nothing is called **exposed
# communication**. Many techniques in this course aim to reduce it.
#
# `trace.summary()` lists the same communication as a table, by operation, group and source line.

# %%
uneven.trace.within("three steps").summary()

# %% [markdown]
# To study a long run in the trace viewer [Perfetto](https://ui.perfetto.dev), import
# `export_perfetto` from `labsupport.trace`, and call `export_perfetto(uneven.trace, "run.json")`.
#
# ### Measured and projected times
#
# The timeline above is **measured**: it shows what happened on your machine. But a CPU cannot show
# how fast a **cluster**, a set of connected GPU machines, would be. So we also simulate a cluster.
# We **replay** a trace: we compute how long each recorded call would take on that cluster. Those
# times are labelled **projected**. They are estimates, and they are useful for comparing
# techniques.
#
# ### How exposed communication limits scaling
#
# Llama 3 was trained on 15.6 trillion tokens, with about 16 million tokens per step. Assume that
# twice as many GPUs compute a step in half the time. Assume also that the exposed communication per
# step does not depend on the number of GPUs.
#
# **Explore.** Run the cell and move the slider. With 16,384 GPUs, how much exposed communication
# doubles the training time? In that case, how much faster would four times as many GPUs be?


# %%
def training_time(exposed_seconds=3):
    steps, gpus = 15.6e12 / 2**24, [4**k for k in range(4, 10)]
    ideal = [gpu_seconds / count for count in gpus]
    return plots.lines(
        gpus,
        {
            "computation only": [t / 86_400 for t in ideal],
            "with communication": [(t + steps * exposed_seconds) / 86_400 for t in ideal],
        },
        title=f"Llama 3 405B with {exposed_seconds} s of exposed communication per step",
        subtitle=f"Projected. On 16,384 GPUs, a step computes for {ideal[3] / steps:.1f} s.",
        xlabel="GPUs",
        ylabel="days of training",
        logx=True,
        logy=True,
        dashed=["computation only"],
    )


plots.explore(training_time, exposed_seconds=[0.1, 0.3, 1, 3, 6, 10, 30])

# %% [markdown]
# <details><summary>What to see</summary>
#
# The time doubles when the exposed communication equals the computation, at about 6 s. More GPUs
# reduce only the computation. With four times as many GPUs, a step goes from $6 + 6$ to $1.5 + 6$
# seconds, which is only 1.6 times as fast. Even with unlimited GPUs, a step still takes 6 s. This
# limit is an example of **Amdahl's law**.
#
# </details>

# %% [markdown]
# ## 8. Find the bug
#
# This shift avoids the deadlock without a batch. Rank 0 sends first, and all other ranks receive
# first. It runs without a warning.


# %%
def relay_shift(x, group=None):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    if size == 1:
        return x
    next_rank, previous_rank = (rank + 1) % size, (rank - 1) % size
    x = x.contiguous().clone()
    if rank == 0:
        dist.send(x, group=group, group_dst=next_rank)
        dist.recv(x, group=group, group_src=previous_rank)
    else:
        dist.recv(x, group=group, group_src=previous_rank)
        dist.send(x, group=group, group_dst=next_rank)
    return x


# %% tags=["nbval-check-output"]
# %%torchrun -n 4
x = torch.tensor([10 + rank], device=device)
print(f"had {x.item()}, should get {ring_shift(x).item()}, got {relay_shift(x).item()}")

# %% [markdown]
# What is the bug, and why does one rank get the correct value? Fix the function, and test it with
# `check(relay_shift, against="ring_shift")`. Is the fixed version as fast as a batched shift?
#
# <details><summary>Diagnosis</summary>
#
# The same tensor is both the message and the buffer. A rank that receives first overwrites its own
# value, and then sends the value that it received. So the value of rank 0 travels around the entire
# ring. Rank 1 is correct only because it expects that value. The fix is to receive into a second
# tensor.
#
# The fixed version is correct but slow. Rank 1 cannot send until it has received, and rank 2 must
# wait for rank 1. So the $N$ messages travel one after another. In a batch, they all travel at the
# same time.
#
# </details>

# %% [markdown]
# ## 9. In PyTorch
#
# Every `dist` call in this lab is standard `torch.distributed`. Only `%%torchrun`, the checks and
# the trace belong to this course. Outside a notebook, you start the ranks with PyTorch's `torchrun`
# command, and connect them with `dist.init_process_group`.
#
# ## Summary
#
# > **Every send needs a receive of the same size. If one of the two calls never starts, the program
# > hangs.** If two or more ranks send to each other at the same time, post the sends and receives
# > in one batch. Ranks that exchange messages run at the speed of the slowest rank.
#
# The core of the lab ends here. Lab 01 uses the ring shift to sum a tensor over all ranks.

# %% [markdown]
# ## Extension A: Launching a script with torchrun
#
# Outside a notebook, you put your code in a file and start it with PyTorch's launcher:
#
# ```sh
# torchrun --nproc-per-node 2 script.py
# ```
#
# `torchrun` starts the processes, and gives each one its rank and the world size in environment
# variables. The script calls `dist.init_process_group`, which reads these variables and connects
# the ranks.
#
# The next cell is a complete script. The option `--engine torchrun` passes it to the real launcher.
# It takes several seconds, because each process imports PyTorch again.

# %% tags=["nbval-check-output"]
# %%torchrun -n 2 --device cpu --engine torchrun
import os

import torch
import torch.distributed as dist

if __name__ == "__main__":
    dist.init_process_group("gloo")
    x = torch.tensor([42 if dist.get_rank() == 0 else 0])
    if dist.get_rank() == 0:
        dist.send(x, dst=1)
    else:
        dist.recv(x, src=0)
    print(f"RANK={os.environ['RANK']} WORLD_SIZE={os.environ['WORLD_SIZE']} has {x.item()}")
    dist.destroy_process_group()

# %% [markdown]
# On GPUs, the script must also choose its device. The **local rank** is a rank's number within its
# own machine, so we use it as the index of the GPU:
#
# ```python
# device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
# torch.cuda.set_device(device)
# dist.init_process_group("nccl", device_id=device)
# ```
#
# To turn a `%%torchrun` cell into such a script, add `--save script.py` to its first line. The
# script includes the functions and variables that the cell uses. Run `%%torchrun?` to list all the
# options.

# %% [markdown]
# ## Extension B: An error on one rank
#
# When one rank raises an error, its peers often wait for a message that never comes. On a real
# cluster you may then see many timeouts, and the first error is the one to look for. `%%torchrun`
# stops all ranks and shows that error. **The next cell fails on purpose.** Which rank has the bug,
# and what is the other rank doing?

# %% tags=["raises-exception", "hide-output"]
# %%torchrun -n 2
x = torch.zeros(3, device=device)
if rank == 0:
    dist.recv(x, src=1)
else:
    dist.send(x + torch.ones(4, device=device), dst=0)

# %% [markdown]
# <details><summary>Diagnosis</summary>
#
# Rank 1 adds tensors of different sizes, so it fails before it sends. Rank 0 is correct, and is
# waiting in `dist.recv`. No process is left running, so you can fix the cell and run it again.
#
# </details>

# %% [markdown]
# ## Extension C: Debugging your ranks
#
# **Stop a rank.** Call `breakpoint()` in a `%%torchrun` cell, or in an answer that you test with
# `check`. The prompt of pdb, Python's debugger, opens in the notebook for that rank, and the other
# ranks wait. Type `p x` to print `x`, `n` to run the next line, `c` to continue or `q` to quit. If
# several ranks stop, they take turns at the prompt, so it is easier to stop only one:
#
# ```python
# %%torchrun -n 2
# x = torch.tensor([rank], device=device)
# if rank == 0:
#     breakpoint()
# x = ring_shift(x)
# ```
#
# **Inspect a failure.** After a cell fails, run `%debug` in a new cell to open the failed rank's
# stack frames in pdb. `rank_variables` returns a rank's variables as a dictionary. It also works
# after a deadlock. Try it after the failing cell of extension B:
#
# ```python
# import labsupport
#
# labsupport.rank_variables(1)["x"]
# ```
#
# **Keep the ranks between cells.** By default, the ranks exit when their cell ends. With `--session
# NAME`, they stay alive and keep their variables for the next cell that names the same session:
#
# ```python
# %%torchrun -n 2 --session ring
# x = torch.tensor([rank], device=device)
# ```
#
# ```python
# %%torchrun -n 2 --session ring
# print(ring_shift(x))
# ```
#
# `%sessions` lists your sessions, and `%sessions --close ring` ends this one.
#
# ## Problems
#
# **1.** Training also stores gradients and the states of the Adam optimizer. In total it needs 16
# bytes per parameter, as lab 03 shows. How many 80 GB GPUs are needed to store this for 405 billion
# parameters? What is the largest model that fits on one GPU?
#
# <details><summary>Answer</summary>
#
# The model needs $405 \cdot 16 = 6{,}480$ GB, which fills 81 GPUs. One GPU holds $80 / 16 = 5$
# billion parameters, with no memory left for the computation.
#
# </details>
#
# **2.** Consider a ring shift with blocking calls only. Even ranks send first, and odd ranks
# receive first. Can it deadlock? If each message takes one unit of time, how long does the shift
# take on 4 ranks, and on 3?
#
# <details><summary>Answer</summary>
#
# It cannot deadlock. A cycle of waiting ranks would need all ranks to be sending, or all to be
# receiving. But ranks 0 and 1 always start with matching calls.
#
# On 4 ranks, $0 \to 1$ and $2 \to 3$ run together, followed by $1 \to 2$ and $3 \to 0$. That takes
# two units. On 3 ranks, a message keeps two ranks busy, and the third has no free peer. So the
# shift takes three units. A batch takes one unit in both cases.
#
# </details>
#
# **3.** Rank 0 has a tensor whose length rank 1 does not know. How can rank 1 receive it?
#
# <details><summary>Answer</summary>
#
# Use two messages. Rank 0 first sends the length, as a tensor with one integer. Rank 1 then creates
# a buffer of that length and receives the values. This works because messages between two ranks
# arrive in the order in which they were sent. A buffer that is too large does not work, because
# NCCL requires equal sizes.
#
# </details>
#
# **4.** In a job with 1,000 ranks, 999 ranks spend a third of every step waiting for messages. One
# rank never waits. Which rank would you inspect, and how much faster could the job become?
#
# <details><summary>Answer</summary>
#
# Inspect the rank that never waits, because the others are waiting for it. They need only two
# thirds of the step for their own computation. So the job could become up to 1.5 times as fast.
# Such a slow rank is called a **straggler**, and is the subject of lab 17.
#
# </details>
#
# ## Further reading
#
# - Llama Team, [*The Llama 3 herd of models*](https://arxiv.org/abs/2407.21783) (2024), is the
#   source of this lab's numbers. Its section 3.3 describes the training system.
# - Li et al., [*PyTorch Distributed*](https://arxiv.org/abs/2006.15704) (2020), describe process
#   groups and backends.
# - Amdahl, *Validity of the single processor approach to achieving large scale computing
#   capabilities* (1967), shows that the speed-up of a job is limited by the part that cannot run in
#   parallel.
# - The [contents page](contents.ipynb) lists all the labs, and says what to do when you are stuck.
