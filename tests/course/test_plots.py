import io

import matplotlib as mpl
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names

from promptlab.course import plots


@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.skipif("Noto Sans CJK SC" not in get_font_names(), reason="no Chinese font is installed")
def test_chinese_labels_are_drawn_with_a_font_that_has_them():
    with mpl.rc_context():
        plots.use_style()
        figure = Figure()
        plots.plot_heatmap(figure.subplots(), pd.DataFrame([[1]], ["好评"], ["差评"]), ".0f")
        image = io.BytesIO()
        figure.savefig(image, format="svg")
    assert b"NotoSansCJK" in image.getvalue()


def test_a_narrow_percent_axis_labels_each_tick_with_its_value():
    ax = Figure().subplots()
    plots.plot_bars(ax, pd.DataFrame({"mean": [0.006], "low": [-0.01], "high": [0.02]}, ["a"]), percent=True)
    plots.set_labels(ax, "title", "x", "y", percent=True, legend=False)
    for axis in (ax.xaxis, ax.yaxis):
        assert axis.get_major_formatter().format_ticks([-0.005, -1e-18, 0.025, 0.2]) == ["−0.5%", "0%", "2.5%", "20%"]
