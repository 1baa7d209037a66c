"""Write the installed version of every dependency, direct or indirect and of every extra, to constraints.txt."""

from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

HEADER = """\
# Written by `make lock`: every dependency of every extra, as resolved on Linux with Python 3.11.
# A line installs nothing; it only fixes the version of a package that is needed.
# torch pins its own CUDA packages, which differ between its builds, so they are left out.
"""
OLDEST_PYTHON = "3.11.0"
CUDA_PREFIXES = ("nvidia-", "cuda-", "triton")


def find_dependencies() -> set[str]:
    """Return the names of the packages that promptlab needs with all of its extras."""
    pending = [("promptlab", extra) for extra in distribution("promptlab").metadata.get_all("Provides-Extra")]
    visited = set()
    while pending:
        name, extra = pending.pop()
        if (name, extra) in visited or name.startswith(CUDA_PREFIXES):
            continue
        visited.add((name, extra))
        for requirement in map(Requirement, distribution(name).requires or []):
            if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
                pending += [(canonicalize_name(requirement.name), option) for option in ["", *requirement.extras]]
    return {name for name, _ in visited} - {"promptlab"}


def format_pin(name: str) -> str:
    """Return a package's line. If its version needs a later Python than promptlab does, older ones are not pinned."""
    metadata = distribution(name).metadata
    specifiers = SpecifierSet(metadata.get("Requires-Python", ""))
    unmet = [item for item in specifiers if not item.contains(OLDEST_PYTHON)]
    markers = " and ".join(f'python_full_version {item.operator} "{item.version}"' for item in unmet)
    return f"{name}=={Version(metadata['Version']).public}{'; ' if markers else ''}{markers}\n"


pins = map(format_pin, sorted(find_dependencies()))
(Path(__file__).parents[1] / "constraints.txt").write_text(HEADER + "".join(pins), encoding="utf-8")
