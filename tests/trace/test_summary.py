"""`Trace.summary`, against volumes computed by hand and against the trace's own totals."""

import random
import re
from collections import Counter
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import record_function

from labsupport.launch import current_device
from labsupport.trace import Comm, Source, Trace, log
from labsupport.trace.events import ComputeWork, History
from labsupport.trace.summary import MAX_ROWS

ROOTED = ["broadcast", "reduce", "gather", "scatter"]
OPS = ["send", "recv", "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier"]


def floats(count):
    return torch.ones(count, device=current_device())


def total(x, group):
    dist.all_reduce(x, group=group)


def program():
    rank = dist.get_rank()
    tp, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    dp, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    with record_function("mesh"):
        for _ in range(3):
            total(floats(100), tp)
        total(floats(500), dp)
        for count in (10, 30):
            dist.broadcast(floats(count), 0)
    with record_function("chain"):
        if rank > 0:
            dist.recv(floats(25), rank - 1)
        if rank < 3:
            dist.send(floats(25), rank + 1)
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8, False, current_device()))
    with record_function("ddp"):
        model(floats(8)).sum().backward()
    with record_function("quiet"):
        pass


@pytest.fixture(scope="module")
def trace(launch):
    return launch(program, 4, record="full").trace


def cells(summary):
    """The table as it is displayed: a dictionary per row, by heading."""
    page = ElementTree.fromstring(f"<div>{summary._repr_html_().replace('<br>', ' ')}</div>")
    headings, *rows = ([cell.text or "" for cell in row] for row in page.iter("tr"))
    return [dict(zip(headings, row, strict=True)) for row in rows]


def synthetic(comms, size, state="finished"):
    histories = [History(rank, state=state) for rank in range(size)]
    for comm in comms:
        histories[comm.rank].comms.append(comm)
    return Trace("comm", "cpu", size, False, histories)


def all_reduces(groups, line=1, text="f(x)"):
    source = Source("", line, text)
    return [Comm(r, "all_reduce", tuple(g), None, 64, "int8", source) for g in groups for r in g]


def test_rows_have_the_volumes_of_a_ring_with_the_largest_first(trace):
    dp, tp, broadcast = trace.within("mesh").summary().rows
    assert (dp.groups, tp.groups) == (((0, 2), (1, 3)), ((0, 1), (2, 3)))
    assert dp.source == tp.source
    assert (tp.op, tp.source.text) == ("all_reduce", "dist.all_reduce(x, group=group)")
    assert (tp.calls, tp.sizes) == (dict.fromkeys(range(4), 3), (400,))
    assert tp.bytes_sent == dict.fromkeys(range(4), 3 * 400)
    assert dp.bytes_sent == dict.fromkeys(range(4), 2000)
    assert (broadcast.sizes, broadcast.bytes_sent) == ((40, 120), {0: 160, 1: 160, 2: 160, 3: 0})


def test_the_text_says_what_is_per_rank_and_what_is_in_total(trace):
    summary = trace.within("mesh").summary(times=False)
    title, headings, _, *lines = str(summary).splitlines()
    assert title == "Communication of 4 ranks within 'mesh'"
    assert re.split(r"  +", headings) == [
        *("operation", "group", "ranks", "calls per rank", "bytes per call"),
        *("bytes sent per rank", "bytes sent in total", "line"),
    ]
    assert [re.split(r"  +", line)[:7] for line in lines[:4]] == [
        ["all_reduce", "2 groups of 2: [0, 2], …", "4", "1", "2,000", "2,000", "8,000"],
        ["all_reduce", "2 groups of 2: [0, 1], …", "4", "3", "400", "1,200", "4,800"],
        ["broadcast", "all ranks", "4", "2", "40 to 120", "0 to 160", "480"],
        ["total", "4", "6", "3,200 to 3,360", "13,280"],
    ]
    assert lines[2].endswith(f"{summary.rows[2].source}:  dist.broadcast(floats(count), 0)")
    assert [row.waited for row in summary.rows] == [{}] * 3


def test_a_row_has_only_the_ranks_that_made_its_calls(trace):
    send, recv = trace.within("chain").summary().rows
    assert (send.op, send.bytes_sent) == ("send", {0: 100, 1: 100, 2: 100})
    assert (recv.op, recv.bytes_sent, recv.sizes) == ("recv", {1: 0, 2: 0, 3: 0}, (100,))


def test_a_call_by_ddp_is_marked_and_has_the_users_line(trace):
    (row,) = cells(trace.within("ddp").summary())
    assert (row["operation"], row["bytes sent per rank"]) == ("all_reduce (by PyTorch)", "384")
    assert row["line"].endswith("model(floats(8)).sum().backward()")
    assert "new_group" not in {row.op for row in trace.summary().rows}


@pytest.mark.parametrize("cluster", [None, "teaching"])
def test_waits_add_up_to_the_exposed_communication(trace, cluster):
    part = trace.within("mesh")
    summary = part.summary(cluster)
    timeline = part.project(cluster) if cluster else part.timeline()
    for rank in range(4):
        waited = sum(row.waited[rank] for row in summary.rows)
        assert waited == pytest.approx(timeline.exposed(rank))
        assert waited > 0
    assert ("projected on teaching." if cluster else "measured.") in str(summary)
    longest = max(map(timeline.exposed, range(4)))
    assert cells(summary)[-1]["ms waited per rank"].endswith(f"{1e3 * longest:,.2f}")


def test_a_trace_without_calls_says_why(trace):
    summary = trace.within("quiet").summary()
    assert (summary.rows, str(summary)) == ((), "Communication of 4 ranks within 'quiet': none.")
    assert "within &#x27;quiet&#x27;: none." in summary._repr_html_()
    assert "--record off" in str(Trace("off", "cpu", 1, False, [History(0)]).summary())


def test_a_projection_needs_times_and_a_full_record(trace):
    with pytest.raises(ValueError, match="Drop the cluster or times=False"):
        trace.summary("teaching", times=False)
    with pytest.raises(ValueError, match="--record full"):
        synthetic([], 2).summary("teaching")


def test_a_mesh_of_64_ranks_has_a_row_per_axis():
    mesh = torch.arange(64).view(4, 4, 4)
    axes = [mesh.movedim(axis, -1).reshape(-1, 4).tolist() for axis in range(3)]
    mirrored = [[rank, 63 - rank] for rank in range(32)]
    strided = [range(rank, 64, 8) for rank in range(8)]
    comms = all_reduces(group for axis in (*axes, mirrored, strided) for group in axis)
    assert {row["group"] for row in cells(synthetic(comms, 64).summary())[:-1]} == {
        "16 groups of 4: [0, 1, 2, 3], …",
        "16 groups of 4: [0, 4, 8, 12], …",
        "16 groups of 4: [0, 16, 32, 48], …",
        "32 groups of 2: [0, 63], …",
        "8 groups of 8: [0, 8, …, 56], …",
    }


def test_a_long_table_adds_up_its_smallest_rows():
    comms = [comm for line in range(1, 101) for comm in all_reduces([[0, 1]], line)]
    summary = synthetic(comms, 2).summary()
    *shown, rest, everything = cells(summary)
    assert (len(summary.rows), len(shown)) == (100, MAX_ROWS - 1)
    assert (rest["operation"], rest["bytes sent per rank"]) == ("71 more rows", f"{71 * 64:,}")
    assert everything["bytes sent in total"] == "12,800"


def test_the_users_code_is_text_and_not_markup():
    code = 'f("<script>$a$ & </td>"):'
    summary = synthetic(all_reduces([[0, 1]], text=code), 2).summary()
    assert cells(summary)[0]["line"] == f"line 1:  {code}"
    assert "color" not in summary._repr_html_()


def test_a_failed_run_counts_no_bytes_for_a_call_that_raised():
    comms = all_reduces([[0, 1]])
    comms[1].faults = ("refused",)
    summary = synthetic(comms, 2, "failed").summary()
    assert summary.rows[0].bytes_sent == {0: 64, 1: 0}
    assert "The run did not finish" in str(summary)


def random_call(chance, rank, size):
    others = [other for other in range(size) if other != rank]
    group = tuple(sorted([rank, *chance.sample(others, chance.randrange(size))]))
    op, source = chance.choice(OPS + ROOTED), Source("", chance.randrange(4), "f(x)")
    peer = chance.choice(group) if op in ("send", "recv", *ROOTED) else None
    comm = Comm(rank, op, group, peer, chance.randrange(1000), "int8", source)
    if op == "all_to_all":
        comm.send_splits = comm.recv_splits = tuple(chance.randrange(99) for _ in group)
    return comm


def test_rows_add_up_to_bytes_sent_on_random_programs(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "SEGMENT_LINES", 20)
    monkeypatch.setattr(log, "FIRST_SEGMENTS", 3)
    truncated = []
    for seed in range(60):
        chance, folder = random.Random(seed), tmp_path / str(seed)
        size, length = chance.randint(1, 6), chance.randrange(40)
        sent = Counter()
        for rank in range(size):
            writer = log.Writer(
                folder, rank, start=0.0, world_size=size, level="comm", device="cpu"
            )
            for key in range(length):
                comm = random_call(chance, rank, size)
                writer.number(comm)
                writer.post(key, comm, ComputeWork())
                sent[rank] += sum(comm.sends().values())
            writer.close()
        trace = Trace.load(folder, strict=False)
        summary = trace.summary()
        for rank in range(size):
            in_rows = sum(row.bytes_sent.get(rank, 0) for row in summary.rows)
            assert in_rows == trace.bytes_sent(rank) == sent[rank], seed
            assert sum(row.calls.get(rank, 0) for row in summary.rows) == len(trace.comms(rank))
        if summary.rows:
            assert cells(summary)[-1]["bytes sent in total"] == f"{trace.traffic().sum():,}"
        assert ("This run is long" in str(summary)) == trace.truncated
        truncated.append(trace.truncated)
    assert 5 < sum(truncated) < 55
