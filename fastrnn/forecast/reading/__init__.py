r"""Read a time series from a file as people save it, and report how it was read.

>>> frame, report = read_series(b"Month;Sales\n01.2020;1.200,5\n02.2020;?\n03.2020;980\n")
>>> frame["y"].tolist()
[1200.5, nan, 980.0]
>>> report.target, report.frequency.label, report.missing
('Sales', 'monthly', {'?': 1})
"""

from fastrnn.forecast.reading.cells import MAX_BYTES, MAX_CELLS
from fastrnn.forecast.reading.options import ReadError, ReadOptions
from fastrnn.forecast.reading.report import ReadReport
from fastrnn.forecast.reading.series import read_series

__all__ = ["MAX_BYTES", "MAX_CELLS", "ReadError", "ReadOptions", "ReadReport", "read_series"]
