"""IPython's kernel, with the formats that E2B's SDKs add."""

import io
import json
import random
import sys
from typing import Any

from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelapp import IPKernelApp
from IPython.core.formatters import BaseFormatter

# A value above this many cells or items is shown only as text or HTML, which leave most of it out.
MAX_ITEMS = 1_000_000


def table(frame: Any) -> object:
    if frame.size > MAX_ITEMS:
        return None
    plain = json.loads(frame.to_json(orient="split", date_format="iso", default_handler=str, double_precision=15))
    return {str(name): [row[i] for row in plain["data"]] for i, name in enumerate(plain["columns"])}


def as_json(value: Any) -> object:
    try:
        return json.loads(json.dumps(value, allow_nan=False)) if len(value) <= MAX_ITEMS else None
    except (TypeError, ValueError, RecursionError):
        return None


class DataFormatter(BaseFormatter):
    format_type = "e2b/data"
    print_method = "_repr_e2b_data_"
    _return_type = dict


class ChartFormatter(BaseFormatter):
    """It looks for figures by itself, because matplotlib's backend takes their type out of every formatter's table."""

    format_type = "e2b/chart"

    def __call__(self, value: object) -> object:
        figures = sys.modules.get("matplotlib.figure")
        if not figures or not isinstance(value, figures.Figure):
            return None
        try:
            from agentenv_interpreter.charts import of_figure

            return json.loads(json.dumps(of_figure(value), allow_nan=False, default=float))
        except Exception:  # a figure that cannot be read is still a picture, and its cell has not failed
            return None


class Kernel(IPythonKernel):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        display = self.shell.display_formatter
        display.formatters["e2b/data"] = tables = DataFormatter(parent=display)
        display.formatters["e2b/chart"] = ChartFormatter(parent=display)
        display.active_types = [*display.active_types, "e2b/data", "e2b/chart"]
        for module in ("pandas.core.frame", "pandas"):
            tables.for_type_by_name(module, "DataFrame", table)
        for kind in (dict, list):
            display.formatters["application/json"].for_type(kind, as_json)

    def reseed(self) -> None:
        random.seed()
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed()

    def warm_up(self) -> None:
        import matplotlib.pyplot as plt
        import pandas

        frame = pandas.DataFrame({"a": [1, 2]})
        figure = frame.plot(title="a").figure
        figure.savefig(io.BytesIO(), format="png")
        self.shell.display_formatter.format(figure, include=["e2b/chart"])
        plt.close("all")
        self.shell.display_formatter.format(frame)


# A history in SQLite would write to the disk at every cell.
IPKernelApp.launch_instance([*sys.argv[1:], "--HistoryManager.enabled=False"], kernel_class=Kernel)
