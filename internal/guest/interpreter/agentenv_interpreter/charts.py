"""The data of a matplotlib figure, in the form that E2B's SDKs know as a chart."""

import math
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from matplotlib.category import StrCategoryLocator, UnitData
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer, ErrorbarContainer
from matplotlib.dates import num2date
from matplotlib.patches import Wedge
from matplotlib.ticker import FixedLocator

# A figure with more is sent only as a picture, which does not grow with its data.
MAX_POINTS = 100_000
UNIT = re.compile(r"(?:\(([^()]+)\)|\[([^\[\]]+)\])\s*$")

# The SDK for Python drops a chart that lacks a key, so what is absent is null.
Chart = dict[str, Any]


def number(value: Any) -> float | None:
    """JSON has no NaN and no infinity."""
    return float(value) if math.isfinite(value) else None


def given(label: str | None) -> str | None:
    """matplotlib makes up labels that begin with an underscore."""
    return label if label and not label.startswith("_") else None


class Scale:
    """Turns positions on an axis back into the dates, names or numbers that were plotted."""

    def __init__(self, axis: Any) -> None:
        self.axis = axis
        # pandas plots a regular time series by the numbers of its periods.
        self.period = getattr(axis, "freq", None)
        self.categories: dict[float, str] = {}
        converter = axis.get_converter() if hasattr(axis, "get_converter") else axis.converter
        if isinstance(axis.units, UnitData):
            self.name = "categorical"
            self.categories = {position: name for name, position in axis.units._mapping.items()}
        elif self.period or "Date" in type(converter).__name__:  # the converters of dates share no base class
            self.name = "datetime"
        else:
            self.name = axis.get_scale()
        self.ticks = [float(tick) for tick in axis.get_majorticklocs()]
        self.tick_labels = [str(label) for label in axis.get_major_formatter().format_ticks(self.ticks)]

    def value(self, position: float) -> str | float | None:
        if self.name != "datetime" or not math.isfinite(position):
            return self.categories.get(position, number(position))
        if self.period:
            from pandas import Period

            return str(Period(ordinal=round(position), freq=self.period).start_time.isoformat())
        return str(num2date(position).isoformat())

    def describe(self, prefix: str) -> Chart:
        ticks = [self.value(tick) for tick in self.ticks] if self.name == "datetime" else self.ticks
        return {f"{prefix}_scale": self.name, f"{prefix}_ticks": ticks, f"{prefix}_tick_labels": self.tick_labels}

    def names(self, positions: list[float]) -> list[str]:
        """Name a row of bars or boxes by their ticks if each has its own, or else by where they stand."""
        if isinstance(self.axis.get_major_locator(), FixedLocator | StrCategoryLocator):
            labels = dict(zip(self.ticks, self.tick_labels, strict=True))
            if len(labels) >= len(positions):
                # The bars of a group stand beside their tick.
                nearest = [at if at in labels else min(labels, key=lambda tick: abs(tick - at)) for at in positions]
                if len(set(nearest)) == len(positions) and any(self.tick_labels):
                    return [labels[tick] for tick in nearest]
        return [f"{value:.12g}" if isinstance(value, float) else str(value) for value in map(self.value, positions)]


def captions(x_axis: Any, y_axis: Any) -> Chart:
    chart: Chart = {}
    for prefix, axis in ("x", x_axis), ("y", y_axis):
        label = axis.get_label_text()
        unit = UNIT.search(label)
        chart |= {f"{prefix}_label": label or None, f"{prefix}_unit": unit and (unit[1] or unit[2])}
    return chart


def upright(axes: Any, horizontal: bool) -> tuple[Any, Any]:
    """A chart of bars or boxes has its names on x and its values on y, whichever way it is drawn."""
    return (axes.yaxis, axes.xaxis) if horizontal else (axes.xaxis, axes.yaxis)


def data_lines(axes: Any) -> list[Any]:
    """Leave out the caps of error bars, and rules such as axhline's, whose ends are fractions of the frame."""
    caps = {cap for errors in axes.containers if isinstance(errors, ErrorbarContainer) for cap in errors.lines[1]}
    lines = [line for line in axes.lines if line not in caps and line.get_transform() == axes.transData]
    return [line for line in lines if len(line.get_xydata())]


def pie(axes: Any) -> Chart | None:
    elements = [
        # Older versions of matplotlib divide the circle in single precision.
        {"label": wedge.get_label(), "angle": round(float(abs(wedge.theta2 - wedge.theta1)), 4), "radius": wedge.r}
        for wedge in axes.patches
        if isinstance(wedge, Wedge)
    ]
    return {"type": "pie", "elements": elements} if elements else None


def bars(axes: Any) -> Chart | None:
    groups = [group for group in axes.containers if isinstance(group, BarContainer) and len(group)]
    if not groups:
        return None
    horizontal = groups[0].orientation == "horizontal"
    across, along = upright(axes, horizontal)
    scale, elements = Scale(across), []
    for index, group in enumerate(groups):
        # A histogram puts its label on its first bar.
        name = given(group.get_label()) or given(group[0].get_label()) or f"Group {index}"
        middles = [
            bar.get_y() + bar.get_height() / 2 if horizontal else bar.get_x() + bar.get_width() / 2 for bar in group
        ]
        for bar, label in zip(group, scale.names(middles), strict=True):
            value = number(bar.get_width() if horizontal else bar.get_height())
            elements.append({"label": label, "group": name, "value": value})
    return {"type": "bar", **captions(across, along), "elements": elements}


def find_boxes(lines: list[Any], horizontal: bool) -> Iterator[tuple[float, Chart]]:
    """Yield the position and the figures of each box.

    A box plot leaves only its lines behind. For each box those are two whiskers, from the quartiles outwards, and then
    perhaps two caps, the median, perhaps the mean, and the outliers.
    """
    shapes = [(line.get_xydata()[:, ::-1] if horizontal else line.get_xydata()).T for line in lines]
    starts = [
        index
        for index, ((at, low), (also_at, high)) in enumerate(pairwise(shapes))
        if len(at) == len(also_at) == 2
        and len({*at, *also_at}) == 1
        and low[1] <= low[0] <= high[0] <= high[1]
        and lines[index].get_linestyle() != "None"
    ]
    for start, end in pairwise([*starts, len(lines)]):
        ((position, _), (first, least)), (_, (third, most)) = shapes[start : start + 2]
        crossbars, outliers = [], []
        for line, (at, values) in zip(lines[start + 2 : end], shapes[start + 2 : end], strict=True):
            if line.get_linestyle() == "None" and (at == position).all():
                outliers = [float(value) for value in values if not least <= value <= most and math.isfinite(value)]
            elif len(at) == 2 and values[0] == values[1] and at[0] < position < at[1]:
                crossbars.append(values[0])
        if len(crossbars) > 2:
            del crossbars[:2]
        if crossbars and first <= crossbars[0] <= third:
            figures = dict(min=least, first_quartile=first, median=crossbars[0], third_quartile=third, max=most)
            yield position, {name: number(value) for name, value in figures.items()} | {"outliers": outliers}


def boxes(axes: Any) -> Chart | None:
    for horizontal in False, True:
        if found := list(find_boxes(data_lines(axes), horizontal)):
            across, along = upright(axes, horizontal)
            labels = Scale(across).names([position for position, _ in found])
            elements = [{"label": label, **box} for label, (_, box) in zip(labels, found, strict=True)]
            return {"type": "box_and_whisker", **captions(across, along), "elements": elements}
    return None


def scattered(axes: Any) -> list[Any]:
    return [dots for dots in axes.collections if isinstance(dots, PathCollection) and len(dots.get_offsets())]


def points(axes: Any) -> Chart | None:
    """With both dots and lines it is a scatter chart, since a line drawn as dots misleads less than the reverse."""
    dots = [(d.get_label(), f"Points {n}", d.get_offsets()) for n, d in enumerate(scattered(axes))]
    lines = [(line.get_label(), f"Line {n}", line.get_xydata()) for n, line in enumerate(data_lines(axes))]
    if not dots and not lines:
        return None
    x, y = Scale(axes.xaxis), Scale(axes.yaxis)
    elements = [
        # A point that scatter has masked comes as None.
        {
            "label": given(label) or default,
            "points": [[x.value(a), y.value(b)] for a, b in xy.tolist() if None not in (a, b)],
        }
        for label, default, xy in dots + lines
    ]
    kind = "scatter" if dots else "line"
    return {
        "type": kind,
        **captions(axes.xaxis, axes.yaxis),
        **x.describe("x"),
        **y.describe("y"),
        "elements": elements,
    }


def of_axes(axes: Any) -> Chart:
    # The points of a polar or a 3D plot are not an x and a y. Lines come last, since other kinds have them too.
    found = axes.name == "rectilinear" and (pie(axes) or bars(axes) or boxes(axes) or points(axes))
    title = axes.get_title() or axes.get_title("left") or axes.get_title("right") or None
    return {"title": title, **(found or {"type": "unknown", "elements": []})}


def size(axes: Any) -> int:
    plotted = [line.get_xydata() for line in axes.lines] + [dots.get_offsets() for dots in scattered(axes)]
    return sum(map(len, plotted)) + len(axes.patches)


def of_figure(figure: Any) -> Chart | None:
    panels = [axes for axes in figure.axes if axes.get_visible() and axes.get_label() != "<colorbar>"]
    if not panels or sum(map(size, panels)) > MAX_POINTS:
        return None
    title = figure._suptitle and figure._suptitle.get_text()
    charts = [of_axes(axes) for axes in panels]
    if len(charts) > 1:
        return {"type": "superchart", "title": title, "elements": charts}
    return charts[0] | {"title": charts[0]["title"] or title}
