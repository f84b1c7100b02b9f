"""Programs and notebooks that were written against a release keep working."""

import json
from pathlib import Path

import pytest
from release.interface import broken_calls, find, flags, signature

RELEASES = sorted(Path(__file__).parent.glob("interface-*.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def test_the_first_release_is_on_record_with_all_its_exercises():
    names = json.loads(RELEASES[0].read_text())["names"]
    assert sum(name.startswith("exercise:") and "." not in name for name in names) == 93


def test_every_released_name_exists_and_accepts_the_same_calls(released):
    problems = []
    for name, parameters in released["names"].items():
        try:
            value = find(name)
        except (ImportError, AttributeError, KeyError):
            problems.append(f"{name} is gone")
            continue
        if parameters is not None:
            problems += [f"{name} {how}" for how in broken_calls(parameters, signature(value))]
    assert not problems, "\n".join(problems)


def test_every_released_flag_is_still_accepted(released):
    assert set(released["flags"]) - set(flags()) == set()


@pytest.mark.parametrize(
    ("current", "problems"),
    [
        ("(x, group=None, *, tag=0)", []),
        ("(x, group=None, scale=1, *, tag=0, fast=False)", []),
        ("(x=1, group=None, tag=0, **more)", []),
        ("(tensor, group=None, *, tag=0)", ["lost x", "now requires tensor"]),
        ("(x, scale=1, group=None, *, tag=0)", ["moved group"]),
        ("(x, *, group=None, tag=0)", ["moved group"]),
        ("(x, /, group=None, *, tag=0)", ["no longer takes x by keyword"]),
        ("(x, group, *, tag=0)", ["changed the default of group"]),
        ("(x, group=None, *, tag=1)", ["changed the default of tag"]),
        ("(x, group=None, *, tag=0, size)", ["now requires size"]),
        (None, ["is no longer callable"]),
    ],
)
def test_a_changed_signature_is_a_break_exactly_when_an_old_call_would_notice(current, problems):
    assert broken_calls("(x, group=None, *, tag=0)", current) == problems
