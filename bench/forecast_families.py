"""Seeded generators of monthly business series. Each returns `length` history values, then `horizon` test values."""

import numpy as np

LENGTHS = (12, 24, 36, 60, 120, 200)
SEASON = 12


def get_horizon(length):
    """Return the command's default horizon for a monthly series of `length` values."""
    return min(SEASON, length // 3)


def generate_counts(rng, length, horizon):
    """Stationary counts with a mean of 0.5 to 20; half of the series are overdispersed."""
    rate = np.exp(rng.uniform(np.log(0.5), np.log(20))) * np.ones(length + horizon)
    return rng.poisson(rate * rng.gamma(4, 1 / 4, len(rate)) if rng.random() < 0.5 else rate).astype(float)


def generate_intermittent(rng, length, horizon):
    """Demand in 10% to 50% of the periods, and at least once in the history."""
    has_demand = rng.random(length + horizon) < rng.uniform(0.1, 0.5)
    has_demand[rng.integers(length)] = True
    return has_demand * (1.0 + rng.poisson(rng.uniform(1, 10), length + horizon))


def generate_seasonal(rng, length, horizon, amplitude=None):
    """A linear trend or none, an additive or multiplicative cycle of two harmonics, and 1% to 5% noise."""
    time = np.arange(length + horizon)
    trend = 100 * (1 + rng.integers(2) * rng.uniform(-0.002, 0.006) * time)
    angle = 2 * np.pi * time / SEASON
    cycle = np.sin(angle + rng.uniform(0, 7)) + rng.uniform(0, 0.5) * np.sin(2 * angle + rng.uniform(0, 7))
    amplitude = rng.uniform(0.1, 0.3) if amplitude is None else amplitude
    deviation = amplitude * cycle + rng.normal(0, rng.uniform(0.01, 0.05), len(time))
    return trend + deviation * (trend if rng.random() < 0.5 else 100)


def generate_level_shift(rng, length, horizon):
    """One permanent change by a factor of 1.2 to 2, up or down, anywhere after the first quarter of the history."""
    values = generate_seasonal(rng, length, horizon, rng.choice([0, 0.1]))
    values[rng.integers(length // 4, length) :] *= rng.uniform(1.2, 2) ** rng.choice([-1, 1])
    return values


def generate_outliers(rng, length, horizon):
    """One to three history values off by a factor of 1.5 to 10; in a third of the series, the last value is one."""
    values = generate_seasonal(rng, length, horizon, rng.choice([0, 0.2]))
    indices = rng.choice(length, rng.integers(1, min(3, length // 12) + 1), replace=False)
    if rng.random() < 1 / 3:
        indices[0] = length - 1
    values[indices] *= np.exp(rng.uniform(np.log(1.5), np.log(10), len(indices)) * rng.choice([-1, 1], len(indices)))
    return values


def generate_saturating(rng, length, horizon):
    """Logistic growth with its midpoint at 30% to 90% of the history, and 0.5% to 3% noise."""
    time = np.arange(length + horizon) / length
    curve = 2000 / (1 + np.exp(-rng.uniform(6, 14) * (time - rng.uniform(0.3, 0.9))))
    return curve * rng.lognormal(0, rng.uniform(0.005, 0.03), len(time))


def generate_zero_crossing(rng, length, horizon):
    """A noisy line that crosses zero between the middle of the history and the end of the horizon."""
    crossing = rng.uniform(length / 2, length) if rng.random() < 0.5 else length + rng.uniform(0, horizon)
    line = rng.choice([-1, -1, 1]) * (np.arange(length + horizon) - crossing)
    return line + rng.normal(0, rng.uniform(0.3, 3), len(line))


def generate_wandering(rng, length, horizon):
    """A local linear trend: the level and the slope are random walks, observed with noise."""
    size = length + horizon
    slope = rng.normal(0, 2) + rng.normal(0, rng.uniform(0.1, 1), size).cumsum()
    return 1000 + (slope + rng.normal(0, rng.uniform(1, 5), size)).cumsum() + rng.normal(0, rng.uniform(1, 5), size)


FAMILIES = {
    "counts": generate_counts,
    "intermittent demand": generate_intermittent,
    "level shift": generate_level_shift,
    "outliers": generate_outliers,
    "saturating growth": generate_saturating,
    "trend through zero": generate_zero_crossing,
    "wandering trend": generate_wandering,
    "seasonal": generate_seasonal,
}


def generate_series(seed, length, replicate_count):
    """Return an array (replicate_count, len(FAMILIES), length + horizon)."""
    rng = np.random.default_rng([seed, length])
    horizon = get_horizon(length)
    return np.array(
        [[generate(rng, length, horizon) for generate in FAMILIES.values()] for _ in range(replicate_count)]
    )
