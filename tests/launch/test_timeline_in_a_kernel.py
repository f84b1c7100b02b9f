from labsupport.plots.figure import CHART


def test_the_notebook_and_a_rank_both_show_a_chart_with_its_picture(kernel):
    kernel.run(
        "%%torchrun -n 2 --device cpu -o summed\nimport torch\n"
        "torch.distributed.all_reduce(torch.ones(250))"
    )
    kernel.run("from labsupport import plots\nsummed_line = summed.trace.timeline()")
    (here,) = kernel.run("plots.timeline(summed_line).show()").displays
    (there,) = kernel.run("%%torchrun -n 1 --device cpu\nplots.timeline(summed_line)").displays
    assert here[CHART] == there[CHART]
    assert "torch.distributed.all_reduce(torch.ones(250))" in str(here[CHART]["data"])
    assert "image/png" in here and "image/png" in there
