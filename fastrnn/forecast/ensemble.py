"""Train the networks, join them with exponential smoothing, and forecast."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from joblib import delayed

from fastrnn.forecast import calibration
from fastrnn.forecast.calibration import Calibration, Holdout, forecast_baselines
from fastrnn.forecast.distribution import MEAN_PROBABILITIES, Limits, compute_count_ratios, compute_distribution
from fastrnn.forecast.histories import Histories, ModelShape
from fastrnn.forecast.network import run_network, train_network
from fastrnn.forecast.parallel import run_in_parallel
from fastrnn.forecast.preparation import Prepared, get_context_length, prepare_histories
from fastrnn.forecast.seasons import find_season
from fastrnn.forecast.windows import make_latest_windows, make_training_examples

_MAX_TRAINING_SERIES = 5000
_MAX_TRAINING_STEPS = 4_000_000
_MAX_STEPS_PER_SERIES = 20_000
_MAX_DEVIATION, _SHORT_LENGTH = 3, 500  # in standard errors from smoothing, on histories with fewer values
_CHUNK_VALUES = 100_000  # histories are prepared in chunks of this size, which bounds memory


class EnsembleConfig(NamedTuple):
    """The options of an ensemble; see `Forecaster` and `ModelShape`. None is derived from the histories."""

    horizon: int
    season: int | None
    year: float
    cell: str
    hidden: int | None
    members: int
    steps: int | None
    seed: int


def get_minimum_length(horizon: int) -> int:
    """Return the length of the shortest history that has a training example for every step of `horizon`."""
    return max(10, horizon + 4)


def prepare_chunks(histories: Histories, shape: ModelShape) -> Iterator[tuple[slice, Prepared]]:
    """Yield consecutive slices of `histories` and their prepared form."""
    size = _CHUNK_VALUES // (get_context_length(histories, shape) + shape.horizon) + 1
    for start in range(0, len(histories), size):
        yield slice(start, start + size), prepare_histories(histories[start : start + size], shape)


def _sample_histories(histories: Histories, max_count: int) -> Histories:
    """Return at most `max_count` histories of two or more values, spread over all lengths and with the longest."""
    counts = histories.observed_counts
    usable = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts > 1)]
    return histories[usable[:: -(-len(usable) // max_count)]]


def _make_training_tasks(histories: Histories, shape: ModelShape, config: EnsembleConfig, seeds: range) -> list:
    """Return one training task for each of `seeds`. More data gets a larger network and more steps."""
    max_count = min(_MAX_TRAINING_SERIES, _MAX_TRAINING_STEPS // get_context_length(histories, shape))
    histories = _sample_histories(histories, max_count)
    prepared = prepare_histories(histories, shape, min(_MAX_STEPS_PER_SERIES, _MAX_TRAINING_STEPS // len(histories)))
    examples = make_training_examples(prepared, shape, np.random.default_rng(config.seed))
    count = len(examples[1])
    # Chosen on validation cuts of M1, M3 and Tourism, where twice the units or the steps gained nothing.
    hidden, batch = (48, 128) if count > 4000 and len(histories) > 1 else (32, 64)
    # The weights of inputs start at zero, so a model with inputs trains for longer.
    steps = int(np.clip(6 * count**0.5, 50, 1200)) * (2 if shape.channels > 1 else 1)
    if len(histories) > 1 and shape.week > shape.season >= 24:  # a week-long window underfits on M4 hourly validation
        steps = int(steps * np.clip(count / 10_000, 1, 4))
    arguments = examples, shape, config.cell, config.hidden or hidden, config.steps or steps, batch
    return [delayed(train_network)(*arguments, (config.seed, seed)) for seed in seeds]


def _forecast_components(shape: ModelShape, cell: str, members: list, histories: Histories, prepared: Prepared) -> list:
    """Return the forecasts of z (S, horizon) by smoothing, by the networks and by each baseline."""
    (smoothing, error, *_), windows = prepared.smoothed, make_latest_windows(prepared, shape)
    outputs = [run_network(cell, weights, windows) for weights in members]
    # On a short history a network may miss a pattern, such as a peak seen twice, and must not dilute it. It also
    # estimates the median, while the distribution of a count is built on its mean.
    is_short = (np.isfinite(prepared.y).sum(1, keepdims=True) < _SHORT_LENGTH) & (shape.revision > 1)
    limit = np.where(is_short | prepared.is_count, _MAX_DEVIATION * error * ~prepared.is_count, np.inf)
    networks = np.clip(windows.level + windows.scale * np.mean(outputs, 0), smoothing - limit, smoothing + limit)
    # Both models forecast local time. After a clock change, a step beyond the horizon repeats the previous season.
    steps = histories.get_local_steps(shape.horizon)
    indices = np.where(steps >= max(shape.horizon, shape.season), steps - shape.season, steps)
    models = [np.take_along_axis(z, indices.clip(0, shape.horizon - 1), 1) for z in (smoothing, networks)]
    baselines = forecast_baselines(np.where(prepared.is_outlier, np.nan, prepared.y), shape.season, steps)
    return [*models, *prepared.from_data(baselines)]


def _fit_calibration(shape: ModelShape, cell: str, members: list, holdout: Holdout) -> Calibration:
    """Forecast the trials of `holdout` with `members` that were trained without its values, and score them."""
    parts = []
    for rows, prepared in prepare_chunks(holdout.trials, shape):
        smoothing, *others = _forecast_components(shape, cell, members, holdout.trials[rows], prepared)
        median_ratio = compute_count_ratios(prepared, np.array([0.5]))[0]
        median = prepared.from_data(prepared.to_data(smoothing) * median_ratio)
        actual, error = prepared.from_data(holdout.actual[rows]), prepared.smoothed.standard_error
        smoothing = np.where(prepared.is_count, median, smoothing)
        parts.append(np.broadcast_arrays(actual, error, prepared.is_count, smoothing, *others))
    actual, standard_error, is_count, smoothing, networks, *baselines = np.concatenate(parts, 1)
    differences, masked = (networks - smoothing) * (1 - is_count), np.where(is_count, np.nan, 0)
    share = calibration.estimate_share(actual - smoothing + masked, differences, holdout)
    errors = np.abs(actual - np.array([smoothing + share * differences, *baselines]))
    choices = calibration.select_baselines(errors, holdout)
    errors = np.choose(choices[holdout.series, None], errors) + masked
    log_scales = calibration.estimate_widths(errors, standard_error, holdout)
    return Calibration(share, log_scales, choices, np.median(standard_error, 0))


class Ensemble(NamedTuple):
    """A fitted model. `members` holds the weights of each network."""

    shape: ModelShape
    cell: str
    members: list[list[np.ndarray]]
    calibration: Calibration

    @classmethod
    def fit(cls, histories: Histories, config: EnsembleConfig, advance: Callable[[], None] = lambda: None) -> Self:
        """Train the members on all values, and calibrate with one more network that is trained without the holdout."""
        sample = _sample_histories(histories, _MAX_TRAINING_SERIES)
        shape = ModelShape.from_histories(sample, config.horizon, config.season or find_season(sample), config.year)
        holdout = calibration.split_holdout(histories, shape.horizon)
        tasks = _make_training_tasks(holdout.training, shape, config, range(1))
        tasks += _make_training_tasks(histories, shape, config, range(1, config.members + 1))
        trained = list(run_in_parallel(tasks, advance))
        return cls(shape, config.cell, trained[1:], _fit_calibration(shape, config.cell, trained[:1], holdout))

    def forecast(self, histories: Histories, series: np.ndarray, levels: list[float], limits: Limits) -> dict[str, Any]:
        """Return the columns (S, horizon) of `Forecaster.predict`. `series` (S,) indexes the calibration."""
        bounds = {f"{end}_{p:g}": 0.5 + sign * p / 200 for p in levels for end, sign in (("lo", -1), ("hi", 1))}
        probabilities, parts = np.array([0.5, *bounds.values()]), []
        for rows, prepared in prepare_chunks(histories, self.shape):
            components = _forecast_components(self.shape, self.cell, self.members, histories[rows], prepared)
            smoothing, networks, *baselines = components
            choices = self.calibration.baselines[series[rows], None]
            z = np.choose(choices, [smoothing + self.calibration.share * (networks - smoothing), *baselines])
            offsets = self.calibration.compute_offsets(prepared, series[rows], [*probabilities, *MEAN_PROBABILITIES])
            prepared = prepared._replace(is_count=prepared.is_count & (choices == 0))
            parts.append(compute_distribution(prepared, z, offsets, probabilities, limits))
        return dict(zip(["forecast", *bounds, "mean"], np.concatenate(parts, 1), strict=True))
