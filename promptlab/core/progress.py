"""Progress reports for a terminal, a live notebook or a log file. A notebook run in batch gets no bar."""

import sys

from tqdm import tqdm

LOG_INTERVAL_SECONDS = 30


def is_live_notebook() -> bool:
    """Return True in JupyterLab or Colab, and False in a script or under papermill, which has no keyboard input."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    kernel = getattr(shell, "kernel", None)
    return bool(kernel and kernel.get_parent().get("content", {}).get("allow_stdin"))


def is_batch_notebook() -> bool:
    """Return True in a kernel that papermill drives, where a progress bar would stay in the saved notebook."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") and not is_live_notebook()


def create_progress_bar(total: int, description: str, initial: int = 0) -> tqdm:
    """Create a text progress bar. In a log file it is updated every 30 seconds.

    Args:
        total: The number of items.
        description: The text before the bar.
        initial: The number of items that are already done.
    """
    is_interactive = is_live_notebook() or sys.stderr.isatty()
    interval = 0.1 if is_interactive else LOG_INTERVAL_SECONDS
    return tqdm(
        total=total,
        initial=initial,
        desc=description,
        disable=is_batch_notebook(),
        leave=False,
        delay=max(2, interval),
        mininterval=interval,
        maxinterval=LOG_INTERVAL_SECONDS,
    )


def print_notice(message: str) -> None:
    """Print a line to stderr, so that a script's own output stays intact, or in a notebook to the cell's output.

    Args:
        message: The line.
    """
    is_notebook = is_live_notebook() or is_batch_notebook()
    print(message, file=sys.stdout if is_notebook else sys.stderr, flush=True)


def report_resume(description: str, done: int, total: int | None = None) -> None:
    """Print the one line that says that interrupted work is resumed.

    Args:
        description: The work and its unit, such as "training steps".
        done: The number of units that were saved.
        total: The number of units in all, if it is known.
    """
    count = f"{done:,}" if total is None else f"{done:,} of {total:,}"
    print_notice(f"Resuming: {count} {description} were saved earlier.")
