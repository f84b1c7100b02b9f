"""Tab completion, through a real kernel."""

import pytest

CELL = "%%torchrun -n 2 -o run  # it's a comment\n"


def complete(kernel, text):
    """The cells that Tab offers when the cursor is at the `|` in `text`."""
    before, after = text.split("|")
    reply = kernel.client.complete(before + after, len(before), reply=True, timeout=120)["content"]
    assert reply["status"] == "ok"
    start, end, code = reply["cursor_start"], reply["cursor_end"], before + after
    return [code[:start] + match + code[end:] for match in reply["matches"]]


@pytest.fixture(scope="module", params=[True, False], ids=["jedi", "no jedi"])
def notebook(request, kernel):
    kernel.run(f"%config Completer.use_jedi = {request.param}\nlearning_rate = 0.1")
    kernel.run("for name in ('rank', 'world_size', 'device'): globals().pop(name, None)")
    yield kernel
    kernel.run("%config Completer.use_jedi = True")


@pytest.mark.parametrize(
    ("text", "rest"),
    [
        (f"{CELL}ran|", "k"),
        (f"{CELL}print(wor|)\nx = 1", "ld_size"),
        (f"\n{CELL}if True:\n    x = torch.ones(1, device=dev|)", "ice"),
        (f"{CELL}device.ty|", "pe"),
        (f"{CELL}x = learning_r|", "ate"),
        (f"{CELL}dist.all_red|", "uce"),
        ("%%torchrun -n 2 --dev|\nx", "ice"),
        ("%%torchrun --record f|", "ull"),
    ],
)
def test_a_completion_is_offered_once(notebook, text, rest):
    assert complete(notebook, text).count(text.replace("|", rest)) == 1


@pytest.mark.parametrize(
    "text",
    [
        "world_|",
        "%%time\nworld_|",
        "%%torchrunner\nworld_|",
        f"{CELL}os.world_|",
        f"#\n{CELL}world_|",
    ],
)
def test_the_names_are_offered_nowhere_else(notebook, text):
    assert text.replace("|", "size") not in complete(notebook, text)


def test_completing_leaves_the_notebook_as_it_was(notebook):
    assert complete(notebook, "%%torchrun -- --dev|") == []
    assert complete(notebook, f"{CELL}world_|")
    notebook.run("assert 'world_size' not in globals()\ndefined_later = 1")
    assert complete(notebook, "defined_lat|") == ["defined_later"]
