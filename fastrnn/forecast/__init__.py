"""Forecasts of time series, from arrays, frames and files."""
