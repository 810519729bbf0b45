"""What all plots share: their look, and turning a figure into a part of a report."""

import io
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from fusedformer.benchmarks.report.document import Picture

OUR_COLOUR, PEER_COLOUR, NAIVE_COLOUR, WARNING_COLOUR = "#0b5cad", "#e08214", "#9aa0a6", "#b3261e"

_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceff1",
    "legend.frameon": False,
}


def styled() -> AbstractContextManager[object]:
    """Draw a figure, and call `picture`, inside this."""
    return matplotlib.rc_context(_STYLE)


def picture(title: str, figure: Figure, warning: str = "") -> Picture:
    """`warning` is written across the top, so that it stays with a copy of the picture."""
    if warning:
        figure.suptitle(warning, color=WARNING_COLOUR)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return Picture(title, svg.getvalue())
