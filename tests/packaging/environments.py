"""Virtual environments outside the checkout."""

import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.programs import run


def new_environment(folder):
    """Returns its Python. It has no pip of its own, so that nothing undeclared is there."""
    venv.create(folder, symlinks=True)
    return folder / "bin" / "python"


def pip_install(python, *arguments):
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile", *arguments)


def install_offline(python, wheel, extra):
    """Install the wheel, with links to our own copies of exactly the packages that it asks for."""
    pip_install(python, "--no-deps", "--no-index", wheel)
    site = Path(sysconfig.get_path("purelib", vars={"base": python.parents[1]}))
    (ours,) = metadata.distributions(name="boxwright", path=[str(site)])
    needed = {name for each in extra.split(",") for name, _ in _closure(ours, each, ours, set())} - {
        "boxwright"
    }
    for distribution in map(metadata.distribution, needed):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))


def _closure(distribution, extra, ours, seen):
    for requirement in map(Requirement, distribution.requires or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
            name = canonicalize_name(requirement.name)
            needed = ours if name == "boxwright" else metadata.distribution(name)
            assert requirement.specifier.contains(needed.version), f"{requirement}, but {needed.version}"
            for wanted in {(name, its_extra) for its_extra in ("", *requirement.extras)} - seen:
                seen.add(wanted)
                _closure(needed, wanted[1], ours, seen)
    return seen
