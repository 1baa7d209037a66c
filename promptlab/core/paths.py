"""The locations of the notebooks, the bundled data and the user's cache."""

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
# Inside an installed package, or beside it in a checkout.
COURSE = PACKAGE / "_course" if (PACKAGE / "_course").is_dir() else PACKAGE.parent
# For work that has no output directory. Everything there can be deleted.
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "promptlab"
