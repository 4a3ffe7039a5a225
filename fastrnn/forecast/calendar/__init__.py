"""Frequency inference, resampling to a regular grid, and the times that follow a series.

Times are timestamps, with or without a time zone, or integer steps. Every function takes all the series of a long
frame in one call, in any row order.

>>> import pandas as pd
>>> ds = pd.to_datetime(["2019-10-31", "2019-11-30", "2020-01-31"])
>>> frequency = infer_frequency(ds)
>>> frequency.label, frequency.season
('monthly', 12)
>>> resample_to_grid(ds, [1, 2, 4], frequency).values.tolist()
[1.0, 2.0, nan, 4.0]
>>> [str(timestamp.date()) for timestamp in frequency.get_next_times(ds[-1], 2)]
['2020-02-29', '2020-03-31']
"""

from fastrnn.forecast.calendar.frequency import Frequency
from fastrnn.forecast.calendar.grid import Grid, resample_to_grid
from fastrnn.forecast.calendar.inference import infer_frequency
from fastrnn.forecast.calendar.times import CalendarError, to_time_index

__all__ = ["CalendarError", "Frequency", "Grid", "infer_frequency", "resample_to_grid", "to_time_index"]
