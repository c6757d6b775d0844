"""IPython's kernel, with the two formats that E2B's SDKs add."""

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


class Kernel(IPythonKernel):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        display = self.shell.display_formatter
        display.formatters["e2b/data"] = tables = DataFormatter(parent=display)
        display.active_types = [*display.active_types, "e2b/data"]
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
        frame.plot(title="a").figure.savefig(io.BytesIO(), format="png")
        plt.close("all")
        self.shell.display_formatter.format(frame)


# A history in SQLite would write to the disk at every cell.
IPKernelApp.launch_instance([*sys.argv[1:], "--HistoryManager.enabled=False"], kernel_class=Kernel)
