"""Package exports that are imported on first use, so that the command line starts without torch or matplotlib."""

import ast
import importlib
from collections.abc import Callable
from pathlib import Path


def create_lazy_exports(file: str) -> tuple[Callable[[str], object], Callable[[], list[str]], list[str]]:
    """Return `__getattr__`, `__dir__` and `__all__` for the imports under a package's `if TYPE_CHECKING:`.

    Type checkers and the interpreter thus read one list. A submodule is listed as `import package.name as name`.

    Args:
        file: The package's `__file__`.
    """
    tree = ast.parse(Path(file).read_bytes())
    block = next(node for node in tree.body if isinstance(node, ast.If))
    imports = [node for node in block.body if isinstance(node, ast.Import | ast.ImportFrom)]
    sources = {alias.asname or alias.name: (node, alias.name) for node in imports for alias in node.names}

    def get_export(name: str) -> object:
        if name not in sources:
            raise AttributeError(f"The package {Path(file).parent.name!r} has no attribute {name!r}.")
        node, source_name = sources[name]
        if isinstance(node, ast.Import):
            return importlib.import_module(source_name)
        return getattr(importlib.import_module(str(node.module)), source_name)

    return get_export, lambda: list(sources), list(sources)
