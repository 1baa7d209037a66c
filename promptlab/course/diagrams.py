"""Diagrams of a model's structure: frozen and trained modules, tensors, operators and the arrows between them."""

import math
from itertools import pairwise

import matplotlib.pyplot as plt
from matplotlib.patches import Patch
from matplotlib.text import Text

from promptlab.core.errors import build_name_error
from promptlab.course.plots import BLUE, GREY, ORANGE

Point = tuple[float, float]

STYLES = {
    "frozen": {"boxstyle": "square,pad=0.55", "facecolor": "#DCEBF5", "edgecolor": BLUE},
    "trained": {"boxstyle": "square,pad=0.55", "facecolor": "#FCE8BC", "edgecolor": ORANGE},
    "data": {"boxstyle": "round,pad=0.45", "facecolor": "white", "edgecolor": GREY},
    "operator": {"boxstyle": "circle,pad=0.3", "facecolor": "#EEEEEE", "edgecolor": GREY},
}
KEY = {"frozen": "frozen weights", "trained": "trained weights", "data": "data"}
FONT_SIZE = 9.5


class Diagram:
    """A figure whose coordinates are inches from its lower left corner. Its key lists the kinds of node that it has.

    Args:
        width: The figure's width.
        height: The height above the key.
    """

    def __init__(self, width: float, height: float) -> None:
        key_height = 0.3
        self.figure, self.ax = plt.subplots(figsize=(width, height + key_height), layout="constrained")
        self.ax.set(xlim=(0, width), ylim=(-key_height, height))
        self.ax.axis("off")
        self._kinds: set[str] = set()

    def add_node(self, x: float, y: float, text: str, kind: str = "data") -> Text:
        """Draw a box around a text, and return it for `add_arrow`.

        Args:
            x: The horizontal position of its centre.
            y: The vertical position of its centre.
            text: Its label.
            kind: "frozen", "trained", "data" or "operator".
        """
        if kind not in STYLES:
            raise build_name_error("kind", kind, STYLES)
        self._kinds.add(kind)
        handles = [
            Patch(facecolor=STYLES[name]["facecolor"], edgecolor=STYLES[name]["edgecolor"], label=label)
            for name, label in KEY.items()
            if name in self._kinds
        ]
        self.ax.legend(handles=handles, loc="lower right", ncols=len(KEY), borderaxespad=0.1)
        return self.ax.text(x, y, text, ha="center", va="center", fontsize=FONT_SIZE, bbox=STYLES[kind])

    def add_arrow(self, *path: Text | Point, label: str = "", dashed: bool = False) -> None:
        """Draw an arrow into each node of a path but the first. A point in the path is a corner.

        Args:
            *path: Nodes and points, in order.
            label: A text, such as a tensor's shape, above the middle of the longest segment.
            dashed: Whether the line is dashed, as for a gradient or a loop.
        """
        points = [stop.get_position() if isinstance(stop, Text) else stop for stop in path]
        patches = [stop.get_bbox_patch() if isinstance(stop, Text) else None for stop in path]
        for (start, end), (start_patch, end_patch) in zip(pairwise(points), pairwise(patches)):
            style = {"arrowstyle": "-|>" if end_patch else "-", "color": GREY, "linestyle": "--" if dashed else "-"}
            ends = {"patchA": start_patch, "patchB": end_patch, "shrinkA": 0, "shrinkB": 0}
            # Drawn after the nodes, since a text sizes its box only when it is drawn.
            self.ax.annotate("", end, start, arrowprops=style | ends, zorder=4)
        if label:
            (x0, y0), (x1, y1) = max(pairwise(points), key=lambda segment: math.dist(*segment))
            self.ax.text((x0 + x1) / 2, (y0 + y1) / 2 + 0.05, label, ha="center", fontsize=FONT_SIZE - 1, color=GREY)
