"""The files of the exported project."""

import ast
import contextlib
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from string import Template

import labsupport
from labsupport.checks.registry import exercises
from labsupport.course.autograde import read_notebook
from labsupport.course.framework.export import course_code
from labsupport.course.framework.export.course_code import COURSE, NotExportable
from labsupport.course.framework.export.imports import PACKAGE, Import, imports_in
from labsupport.course.framework.export.linking import Linker, OutputModule, SourceStatement
from labsupport.course.framework.export.text import parse
from labsupport.course.framework.sources import LabModule
from labsupport.statements import statements, statements_of

_TEMPLATES = Path(__file__).with_name("template")
_SCRIPTS = {"train.py": "train.py", "tests/test_one_device.py": "test_one_device.py"}
_PROJECTS = {  # the module and the topic; other labs have theirs in their names and headings
    "20": ("strategies", "One interface for DDP and the three ZeRO stages"),
    "21": ("parallel_3d", "A tensor-parallel stage, and the pipeline executor"),
    "22": ("trainer", "The trainer, which combines all five kinds of parallelism"),
}
_COMMENTS = {
    "student": "",
    "course": "# Provided by the lab.",
    "stand-in": "# Stand-in: this is the course's reference answer.",
}
_GITIGNORE = """\
__pycache__/
*.egg-info/
.venv/
.pytest_cache/
.ruff_cache/
build/

# Logs and exported models
*.jsonl
*.safetensors
tuned/
"""
_PYPROJECT = Template("""\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "parallel-training-framework"
version = "0.1.0"
description = "Data, tensor, pipeline, context and expert parallelism on torch.distributed"
readme = "README.md"
requires-python = ">=3.11"
dependencies = [
$dependencies]

[project.optional-dependencies]
test = ["pytest"]

[tool.hatch.build.targets.wheel]
packages = ["$package"]

[tool.pytest.ini_options]
testpaths = ["tests"]
pythonpath = ["."]

[tool.ruff]
line-length = 100
""")


def module_name(lab: Path) -> str:
    """The exported module for a lab, such as `framework.tensor_parallel`."""
    number, _, topic = lab.stem.partition("_")
    return f"{PACKAGE}.{_PROJECTS[number][0] if number in _PROJECTS else topic}"


def file_name(module: str) -> str:
    return f"{module.replace('.', '/')}.py"


def repository_files(
    labs: Sequence[LabModule], linker: Linker, also: Iterable[Import] = ()
) -> dict[str, str]:
    """The text of every file, by its path. `also` has further imports of the course's code."""
    homes = {name: module_name(lab.lab) for lab in labs for name in lab.answers}
    modules = {file_name(module_name(lab.lab)): _lab_module(lab, homes, linker) for lab in labs}
    for path, template in _SCRIPTS.items():
        text = (_TEMPLATES / template).read_text(encoding="utf-8")
        code = [SourceStatement(statement, text) for statement in statements_of(text)[1:]]
        modules[path] = OutputModule(_docstring(text), code, homes)
    for module in modules.values():
        linker.include_all(module)
    for wanted in also:
        with contextlib.suppress(NotExportable):
            linker.copy(wanted._replace(module=course_code.original_name(wanted.module)))
    files = {path: module.text() for path, module in modules.items()}
    files |= dict(_course_files(linker))
    return files | {
        f"{PACKAGE}/__init__.py": '"""Parallel training of language models, by technique."""\n',
        f"{PACKAGE}/course/LICENSE": _licence(),
        "README.md": _readme(labs),
        "pyproject.toml": _pyproject(linker.libraries),
        ".gitignore": _GITIGNORE,
    }


def _lab_module(lab: LabModule, homes: dict[str, str], linker: Linker) -> OutputModule:
    code = []
    for statement, author, label, source, _ in lab.code:
        if "get_ipython" in statement.needs and not statement.assigns:  # such as `%env`
            linker.warnings.append(f"{label}: a magic was left out, because it needs IPython.")
        else:
            code.append(SourceStatement(statement, source, label, _COMMENTS[author]))
    # Python never evaluates a local variable's annotation, so `lab.code` lacks the names in it.
    notebooks = [read_notebook(path) for path in (lab.notebook, lab.lab) if path]
    spare = [i for work in notebooks for s in statements(work.cells) for i in imports_in(s.node)]
    reference = inspect.getmodule(exercises()[next(iter(lab.answers))].reference)
    assert reference is not None
    spare += [Import(reference.__name__, name) for name in vars(reference)]
    docstring = f"{_title(lab.lab)}.\n\nFrom lab {lab.lab.stem[:2]} of the course.\n"
    return OutputModule(docstring, code, {name: homes[name] for name in lab.earlier}, spare)


def _course_files(linker: Linker) -> Iterator[tuple[str, str]]:
    names = {original: course_code.exported_name(original) for original in sorted(linker.course)}
    for name in names.values():
        while (name := name.rpartition(".")[0]) != PACKAGE:
            part = f"`{name.removeprefix(f'{COURSE}.')}` package" if name != COURSE else "code"
            docstring = f'"""The parts of the course\'s {part} that this project uses."""\n'
            yield file_name(f"{name}.__init__"), docstring
    for original, name in names.items():
        module = linker.course[original]
        docstring = _docstring(course_code.read_module(original)[0])
        definitions = (c for c in module.candidates if c.statement.assigns)
        if any(c not in module.body and not c.statement.is_import for c in definitions):
            summary = docstring.partition("\n")[0]
            docstring = f"{summary}\n\nThis copy has only the parts that the project uses.\n"
        if lab := re.fullmatch(rf"{COURSE}\.labs\.lab(\d+)", name):
            docstring = f"Code that the course provides with lab {lab[1]}."
        module.docstring = docstring
        is_package = hasattr(sys.modules[original], "__path__")
        yield file_name(f"{name}.__init__" if is_package else name), module.text()


def _docstring(source: str) -> str:
    return ast.get_docstring(parse(source), clean=False) or ""


def _title(lab: Path) -> str:
    """The topic of a shipped lab."""
    if project := _PROJECTS.get(lab.stem[:2]):
        return project[1]
    heading = next(c.source for c in read_notebook(lab).cells if c.source.startswith("# "))
    return heading.partition("\n")[0].partition(": ")[2]


def _readme(labs: Sequence[LabModule]) -> str:
    """It quotes only the course's own names and titles, and no text from the student's files."""
    rows = []
    for lab in labs:
        path = file_name(module_name(lab.lab))
        columns = [f"[`{path}`]({path})", _title(lab.lab)]
        for is_own in (True, False):
            names = [f"`{name}`" for name, own in lab.answers.items() if own == is_own]
            columns.append(", ".join(names) or "none")
        rows.append(f"| {' | '.join(columns)} |")
    written = [own for lab in labs for own in lab.answers.values()]
    share = f"I wrote {sum(written)} of the {len(written)} answers that it uses."
    if all(written):
        share = f"I wrote all {len(written)} answers that it uses."
    template = Template((_TEMPLATES / "README.md").read_text(encoding="utf-8"))
    return template.substitute(share=share, table="\n".join(rows))


def _pyproject(libraries: set[str]) -> str:
    """Each library that the code imports is a dependency, with the course's bound if it has one."""
    bounds = {re.split(r"[^\w-]", line)[0]: line for line in _requirements() if ";" not in line}
    # PyTorch and safetensors need NumPy, but do not install it.
    libraries = (libraries | {"numpy"}) - sys.stdlib_module_names - {"pytest"}
    names = {library.replace("_", "-") for library in libraries} & bounds.keys()
    if others := [library for library in libraries if library.replace("_", "-") not in bounds]:
        installed = metadata.packages_distributions()
        names |= {name for library in others for name in installed.get(library, [])[:1]}
    lines = "".join(f'    "{bounds.get(name, name)}",\n' for name in sorted(names))
    return _PYPROJECT.substitute(dependencies=lines, package=PACKAGE)


def _requirements() -> list[str]:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.requires("labsupport") or []
    return []


def _licence() -> str:
    """The course's licence, which is in the metadata of an installed wheel, or in a checkout."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        if text := metadata.distribution("labsupport").read_text("licenses/LICENSE"):
            return text
    return (Path(labsupport.__file__).parents[1] / "LICENSE").read_text(encoding="utf-8")
