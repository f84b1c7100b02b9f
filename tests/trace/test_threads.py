"""Real faults are still reported when a program has other threads or a Gloo group."""

import _thread
import json
import queue
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
import torch
import torch.distributed as dist
from torch.profiler import record_function
from tqdm import tqdm

from labsupport import torchrun
from labsupport.launch import RunFailed
from labsupport.trace import Trace, hooks, threads
from labsupport.trace.groups import asked_for_gloo


def on_cpu(program, timeout=120, **options):
    return torchrun(program, 2, device="cpu", quiet=True, timeout=timeout, **options)


def report_of(program, **options):
    with pytest.raises(RunFailed) as failure:
        on_cpu(program, **options)
    return str(failure.value)


def start(name, target, *args, daemon=False):
    thread = threading.Thread(target=target, args=args, name=name, daemon=daemon)
    thread.start()
    return thread


def test_a_group_is_known_to_be_gloo_only_if_the_program_asked_for_it():
    def run():
        side = dist.new_group(backend="gloo")
        asked = [
            side,
            dist.new_group([0, 1], None, "GLOO"),
            dist.new_group(backend=dist.Backend.GLOO, use_local_synchronization=True),
            dist.new_group(backend="cpu:gloo"),
            dist.new_group(backend=dist.get_backend(side)),
            dist.new_subgroups(1, backend="gloo")[0],
        ]
        inherited = [
            None,
            dist.group.WORLD,
            dist.new_group(),
            dist.new_group(backend=dist.get_backend()),
            dist.new_subgroups(1)[0],
            dist.GroupMember.NON_GROUP_MEMBER,
        ]
        assert dist.get_backend() == "gloo"
        return [[asked_for_gloo(group) for group in groups] for groups in (asked, inherited)]

    assert on_cpu(run, record="off").values == [[[True] * 6, [False] * 6]] * 2


def threads_race_on_two_groups(rank, x):
    groups = {"loss": dist.new_group(), "norm": dist.new_group()}
    for group in groups.values():
        dist.barrier(group)
    posted, racers = threading.Semaphore(0), []

    def reduce(group):
        work = dist.all_reduce(x.clone(), group=group, async_op=True)
        posted.release()
        work.wait()

    for name in list(groups)[:: 1 - 2 * rank]:
        racers.append(start(name, reduce, groups[name]))
        posted.acquire()
    for thread in racers:
        thread.join()


def send_queued_behind_the_main_threads_receive(rank, x):
    if rank == 0:
        work = dist.irecv(x, 1)
        thread = start("sender", lambda: dist.send(x.clone(), 1))
        work.wait()
        thread.join()
    else:
        dist.recv(x, 0)
        dist.send(x, 0)


def gloo_call_behind_a_wait_that_blocks_on_nccl(rank, x):
    side = dist.new_group(backend="gloo")
    if rank == 0:
        work = dist.irecv(x.clone(), 1)
        dist.send(x, 1)  # On NCCL it is queued behind the receive.
        dist.barrier(side)
        work.wait()
    else:
        work = dist.irecv(x.clone(), 0)
        dist.barrier(side)
        work.wait()
        dist.send(x, 0)


def inherited_backend(rank, x):
    dist.all_reduce(x.int(), dist.ReduceOp.BOR, dist.new_group(backend=dist.get_backend()))


def column_on_a_gloo_group(rank, x):
    dist.all_reduce(torch.ones(4, 4)[:, 0], group=dist.new_group(backend="gloo"))


def reductions_differ_on_a_gloo_group(rank, x):
    op = [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank]
    dist.all_reduce(x, op, dist.new_group(backend="gloo"))


WARNINGS = {
    threads_race_on_two_groups: (
        "group_order",
        r"rank 0, .*in thread 'loss':.*blocks the all_reduce of line \d+ in thread 'norm'\n"
        r"  rank 1, .*in thread 'norm':.* in thread 'loss'\n.*Communicate from one thread",
    ),
    send_queued_behind_the_main_threads_receive: (
        "deadlock",
        r"blocks the send of line \d+ in thread 'sender'",
    ),
    gloo_call_behind_a_wait_that_blocks_on_nccl: ("deadlock", "waits for rank 0 to call barrier"),
    inherited_backend: ("bitwise", "NCCL has no bitwise"),
    column_on_a_gloo_group: ("non_contiguous", "Gloo may silently corrupt"),
    reductions_differ_on_a_gloo_group: ("mismatch", "^Mismatch: .* different reductions"),
}


@pytest.fixture(scope="module")
def trace():
    programs = list(WARNINGS)

    def run():
        for program in programs:
            dist.barrier()
            with record_function(program.__name__):
                program(dist.get_rank(), torch.ones(4))

    return on_cpu(run).trace


@pytest.mark.parametrize("program", WARNINGS, ids=lambda program: program.__name__)
def test_a_real_fault_gets_its_warning(trace, program):
    (violation,) = trace.within(program.__name__).violations()
    rule, pattern = WARNINGS[program]
    assert violation.rule == rule
    assert re.search(pattern, violation.message), violation


def test_a_deadlock_between_two_backends_is_ended_beside_idle_threads():
    def run():
        side, other = (dist.new_group(backend="gloo") for _ in range(2))
        x, tasks = torch.ones(4), queue.Queue()
        start("worker", lambda: tasks.get(), daemon=True)
        with ThreadPoolExecutor() as executor, ThreadPool(2) as pool, tqdm(total=1):
            pool.apply(dist.barrier, (side,))
            # This thread is still busy when the deadlock begins, and makes the last recorded wait.
            executor.submit(lambda: (time.sleep(0.3), dist.barrier(other)))
            dist.recv(x, 1 - dist.get_rank(), [None, side][dist.get_rank()])

    report = report_of(run)
    assert report.startswith("Deadlock: ranks 0 and 1 wait for each other.")
    assert "thread" not in report.replace("test_threads.py", "")


@pytest.mark.full
def test_threads_whose_calls_are_mixed_up_on_one_group_are_ended_and_named():
    def run():
        x = torch.ones(4)
        call = [lambda: dist.broadcast(x, 1), dist.barrier][dist.get_rank()]
        start(["saver", "logger"][dist.get_rank()], call).join()

    assert re.match(r"(?s)Mismatch: .*in thread 'saver'.*in thread 'logger'", report_of(run))


@pytest.mark.full
def test_a_timeout_names_the_thread_that_might_have_ended_the_wait():
    def run():
        if dist.get_rank() == 0:
            start("sleeper", lambda: time.sleep(600), daemon=True)
        dist.recv(torch.ones(4), 1 - dist.get_rank())

    report = report_of(run, timeout=4)
    assert report.startswith("Timed out")
    assert "Thread 'sleeper' of rank 0 was still running." in report


@pytest.mark.full
def test_a_daemon_thread_that_the_end_of_the_program_cuts_off_is_named():
    def run():
        if dist.get_rank() == 0:
            start("sender", lambda: (time.sleep(600), dist.send(torch.ones(4), 1)), daemon=True)
        else:
            dist.recv(torch.ones(4), 0)

    assert "Rank 0 finished while its thread 'sender' was still running." in report_of(run)


def test_a_rank_finishes_its_pools_tasks_and_does_not_wait_for_idle_workers():
    def run():
        run.pool, x = ThreadPoolExecutor(1, thread_name_prefix="loader"), torch.ones(4)
        run.pool.submit(time.sleep, 0.2)
        run.pool.submit([dist.send, dist.recv][dist.get_rank()], x, 1 - dist.get_rank())

    assert [(c.op, c.thread) for c in on_cpu(run).trace.comms()] == [
        ("send", "loader_0"),
        ("recv", "loader_0"),
    ]


def test_a_native_thread_in_backward_belongs_to_the_thread_that_called_backward(monkeypatch):
    # Autograd has threads of its own only on an accelerator, so a hook starts one in their place.
    watch, found = threads.ThreadWatch(writing=None), queue.Queue()
    monkeypatch.setattr(hooks, "in_backward", lambda: True)
    owners = []

    def hook(_):
        _thread.start_new_thread(lambda: found.put(watch.current()), ())
        owners.append(found.get(timeout=60))

    x = torch.ones(1, requires_grad=True)
    x.register_hook(hook)
    x.sum().backward()
    start("trainer", x.sum().backward).join()
    assert [(owner.name, owner.is_main) for owner in owners] == [("", True), ("trainer", False)]


def test_a_trace_of_format_1_has_no_threads_or_span_lines_and_keeps_its_report(tmp_path):
    for rank in range(2):
        header = {"format": 1, "rank": rank, "world_size": 2, "level": "comm", "device": "cpu"}
        header |= {"start": 0.0, "work": [0, 0, 0], "spans": [], "counts": [], "open": []}
        site = {"group": [0, 1], "group_name": "0", "peer": 1 - rank, "bytes": 4, "dtype": "int32"}
        site |= {"is_async": True, "in_backward": False, "library": False, "tag": 0, "spans": []}
        site |= {"reduction": None, "send_splits": [], "recv_splits": [], "faults": []}
        lines = [header, ["enter", 2, 0.0, [0, 0, 0], "step", False]]
        for key, op in enumerate(("send", "recv")):
            lines.append(["site", site | {"op": op, "source": ["", key + 1, f"i{op}(x)"]}])
            lines.append(["post", key, 0.0, [0, 0, 0], key, 0, None])
            lines.append(["wait", key, 0.0, [0, 0, 0], False, True])
        lines.append(["end", -1, 0.0, [0, 0, 0], "finished"])
        (tmp_path / f"rank{rank}.0.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines))
    trace = Trace.load(tmp_path)
    assert [(span.name, span.source) for span in trace.spans()] == [("step", None)] * 2
    assert [row.bytes_sent for row in trace.summary().rows] == [{0: 4, 1: 4}, {0: 0, 1: 0}]
    assert list(map(str, trace.violations())) == [
        "Deadlock on NCCL: ranks 0 and 1 wait for each other.\n"
        "  rank 0, line 1:  isend(x)   waits for rank 1 to receive, and blocks the recv of line 2\n"
        "  rank 1, line 1:  isend(x)   waits for rank 0 to receive, and blocks the recv of line 2\n"
        "  Let one side receive first, or post both calls in one batch_isend_irecv."
    ]
