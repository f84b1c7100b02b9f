"""Run Sphinx over a clone of the course, and write the pages to a folder."""

import json
import shutil
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from labsupport.course import MissingPackage
from labsupport.course.copying import write_atomically
from labsupport.specs import SpecError

_NEEDS = ("myst_nb", "sphinx_book_theme", "sphinx-mathjax-offline", "vl_convert")
_RECORD = ".labsupport-site.json"
_RECORD_VERSION = 1


def build_site(course: Path, folder: Path) -> Path:
    """Write the book to `folder`, and return its front page.

    A warning or a broken link stops the build, and leaves `folder` as it was. A later build removes
    only the files that `_RECORD` lists, so a `.git` or a `CNAME` that was put there stays.
    """
    if not (course / "README.md").is_file() or not (course / "docs").is_dir():
        raise SpecError(f"{course} has no manual. Build the site in a clone of the course.")
    if missing := [name for name in _NEEDS if not find_spec(name)]:
        raise MissingPackage(
            f"The site needs {', '.join(missing)}. `make site` installs what it needs."
        )
    try:
        earlier = _earlier_build(folder)
        with tempfile.TemporaryDirectory(prefix="labsupport-site-") as scratch:
            _replace(folder, earlier, _render(course, Path(scratch)))
    except OSError as error:
        raise SpecError(f"Cannot write the site to {folder}: {error}.") from None
    return folder / "index.html"


def _render(course: Path, scratch: Path) -> Path:
    from sphinx.cmd.build import build_main

    pages = scratch / "html"
    options = ["-q", "-W", "--keep-going", "-c", Path(__file__).parent, "-d", scratch / "doctrees"]
    if build_main([str(word) for word in (*options, course, pages)]):
        raise SpecError("The site was not written. Fix what is reported above.")
    shutil.copy(pages / "README.html", pages / "index.html")
    (pages / ".nojekyll").touch()  # GitHub Pages would drop the folders that start with "_"
    return pages


def _earlier_build(folder: Path) -> set[str]:
    """The files that the last build wrote. Any other folder must be empty."""
    if not folder.exists() or not any(folder.iterdir()):
        return set()
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        record = json.loads((folder / _RECORD).read_bytes())
        if record["version"] == _RECORD_VERSION:
            return set(record["files"])
    raise SpecError(
        f"{folder} holds files that are not from an earlier build of the site. Name another folder."
    )


def _replace(folder: Path, earlier: set[str], pages: Path) -> None:
    new, present = _files(pages), _files(folder)
    if others := sorted((new & present) - earlier):
        raise SpecError(f"The site would overwrite your {folder / others[0]}. Move it away.")
    stale = (present & earlier) - new
    folder.mkdir(parents=True, exist_ok=True)
    # First, and with the old files too, so that the next build can finish an interrupted one.
    _record(folder, new | stale)
    shutil.copytree(pages, folder, dirs_exist_ok=True)
    for name in stale:
        (folder / name).unlink()
    _record(folder, new)


def _files(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def _record(folder: Path, files: set[str]) -> None:
    record = {"version": _RECORD_VERSION, "files": sorted(files)}
    write_atomically(folder / _RECORD, json.dumps(record, indent=1).encode())
