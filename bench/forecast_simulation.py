"""Score the default Forecaster against AutoETS on simulated series, and write the table of docs/forecasting.md.

    python -m bench.forecast_simulation             the reported seed
    python -m bench.forecast_simulation --seed 1    another seed, to tune on; the page is not written
    python -m bench.forecast_simulation --family "wandering trend" --replicates 96    one family, with standard errors

Every series is forecast twice: alone, and in a panel of 32 series of one length, 4 from each family.
"""

import argparse
import itertools

import joblib
import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import fastrnn
from bench import forecast_scores
from bench.forecast_families import FAMILIES, LENGTHS, SEASON, generate_series, get_horizon
from bench.report import ROOT, replace_table

PAGE = ROOT / "docs" / "forecasting.md"
REPLICATE_COUNT = 24
PANEL_SIZES = {"alone": 1, "panel": 4 * len(FAMILIES)}
STATIONARY_FAMILIES = ["counts", "intermittent demand"]


def forecast_in_panels(histories, horizon, panel_size):
    """Return the columns (5, S, horizon) of one default model for each `panel_size` consecutive histories."""
    frames = map(forecast_scores.make_long_frame, np.split(histories, len(histories) // panel_size))
    forecasts = [fastrnn.Forecaster(horizon, SEASON).fit(frame).predict() for frame in frames]
    return forecast_scores.stack_columns(pd.concat(forecasts), horizon)


def score_length(seed, length, run_peer, replicate_count, family):
    """Return a row of scores for each method and each series of `length` values; only for `family` if it is given."""
    horizon, families = get_horizon(length), np.tile(list(FAMILIES), replicate_count)
    series, selected = generate_series(seed, length, replicate_count), np.isin(families, family or families)
    histories, actual = np.hsplit(series.reshape(-1, length + horizon), [length])
    methods = {"panel": forecast_in_panels(histories, horizon, PANEL_SIZES["panel"])[:, selected]}
    histories, actual = histories[selected], actual[selected]
    methods["alone"] = forecast_in_panels(histories, horizon, PANEL_SIZES["alone"])
    methods["AutoETS"] = run_peer("AutoETS", histories, horizon, SEASON)[0]
    methods["quantiles"] = np.quantile(histories, [0.5, 0.1, 0.9, 0.025, 0.975], 1)[..., None]
    return pd.concat(
        forecast_scores.score_series(histories, actual, columns, 1).assign(
            method=method,
            length=length,
            family=families[selected],
            bound=np.abs(columns).max((0, 2)) / np.maximum(np.abs(histories).max(1), 1),
        )
        for method, columns in methods.items()
    )


def format_ratios(scores):
    """Return each ratio to AutoETS's mean score, with its standard error by the delta method."""
    lines = []
    for name, method in itertools.product(("mase", "interval"), PANEL_SIZES):
        values, peer = (scores.loc[scores["method"] == each, name].to_numpy() for each in (method, "AutoETS"))
        ratio = values.mean() / peer.mean()
        error = (values - ratio * peer).std() / np.sqrt(len(values)) / peer.mean()
        lines.append(f"{name}, {method}: {ratio:.3f}, standard error {error:.3f}, {len(values)} series")
    return "\n".join(lines)


def format_results(scores):
    """Return the table, and the results for the stationary families."""
    means = scores.groupby(["method", "family"], sort=False)[["mase", "interval"]].mean()
    coverage = scores[scores["length"] >= 24].groupby(["method", "family"], sort=False).mean()
    columns = {}
    for heading, name in ("MASE", "mase"), ("Interval score", "interval"):
        columns[f"{heading} ratio"] = [means.loc[size, name] / means.loc["AutoETS", name] for size in PANEL_SIZES], 2
    for level in 80, 95:
        columns[f"Inside {level}%"] = [coverage.loc[size, f"coverage_{level}"] for size in PANEL_SIZES], 1
    columns["AutoETS: MASE / interval score"] = [means.loc["AutoETS", name] for name in ("mase", "interval")], 2
    columns["AutoETS: inside 80% / 95%"] = [coverage.loc["AutoETS", f"coverage_{level}"] for level in (80, 95)], 1
    rows = [{"Family": family} for family in (*FAMILIES, "mean")]
    for heading, (pair, digits) in columns.items():
        for row in rows:
            values = (part.get(row["Family"], part.mean()) for part in pair)
            row[heading] = " / ".join(f"{value:.{digits}f}" for value in values)
    ratios = means["interval"].unstack()[STATIONARY_FAMILIES]
    worst = (ratios.loc[list(PANEL_SIZES)] / ratios.loc["quantiles"]).max()
    bounds = scores[scores["method"].isin(PANEL_SIZES) & scores["family"].isin(STATIONARY_FAMILIES)]["bound"]
    return (
        f"{forecast_scores.format_table(rows)}\n\nThe interval score is at most {worst.iloc[0]:.2f} times that of the "
        f"history's own quantiles for counts, and {worst.iloc[1]:.2f} times for\nintermittent demand. Their highest "
        f"bound is {bounds.max():.1f} times the maximum of its history."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="the seed of the series (default: 0)")
    parser.add_argument("--family", choices=FAMILIES, help="score only this family; its panels stay mixed")
    parser.add_argument("--replicates", type=int, default=REPLICATE_COUNT, help="series per length, a multiple of 4")
    parser.add_argument("--cache", metavar="DIRECTORY", help="store and reuse the results of statsforecast")
    arguments = parser.parse_args()
    fastrnn.set_num_threads(1)
    threadpool_limits(1)
    run_peer = joblib.Memory(arguments.cache, verbose=0).cache(forecast_scores.forecast_with_statsforecast)
    options = run_peer, arguments.replicates, arguments.family
    scores = pd.concat(score_length(arguments.seed, length, *options) for length in LENGTHS)
    text = format_ratios(scores) if arguments.family else format_results(scores)
    print(text)
    if (arguments.seed, arguments.replicates, arguments.family) == (0, REPLICATE_COUNT, None):
        PAGE.write_text(replace_table(PAGE.read_text(encoding="utf-8"), "simulation", text), encoding="utf-8")


if __name__ == "__main__":
    main()
