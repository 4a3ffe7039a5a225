"""`fastrnn demo`: learn a noisy sine, then predict beyond it by feeding each prediction back."""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view

from fastrnn.files import replace_file
from fastrnn.layers import TimeScan
from fastrnn.many_to_one import RnnLSTM, SimpleRnn, Trainer
from fastrnn.optimizers import SGD, Adam
from fastrnn.trainers.loop import validate_integer

HIDDEN_SIZE = 20
Model = SimpleRnn | RnnLSTM


class Experiment(NamedTuple):
    models: dict[str, Callable[[], Model]]
    optimizer: Callable[[int], SGD | Adam]  # from the number of steps
    epochs: int
    point_count: int = 200
    period: float = 100
    noise: Callable[[int], np.ndarray] = lambda count: np.random.uniform(-0.05, 0.05, count)
    window_size: int = 50
    window_count: int = 149
    batch_size: int = 10
    prediction_count: int = 200
    from_first_window: bool = False


class TrainingResult(NamedTuple):
    losses: list[float]
    predictions: np.ndarray
    held_out_error: float
    steps_per_second: float


class _LinearDecayAdam(Adam):
    """`lr` decays linearly to 0, since the noise of a constant rate accumulates when predictions are fed back."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps

    def update(self, params: Sequence[np.ndarray], grads: Sequence[np.ndarray]) -> None:
        self.lr = 0.005 * (1 - self.iter / self.steps)
        super().update(params, grads)


def _make_stateless_factory(model_type: type[Model]) -> Callable[[], Model]:
    return lambda: model_type(1, HIDDEN_SIZE, 1, stateful=False)


def _make_fan_in_rnn() -> SimpleRnn:
    model = SimpleRnn(1, HIDDEN_SIZE, 1, stateful=False, dtype=np.float64)
    for param in model.params:
        param *= 10 / np.sqrt(len(param))
    return model


def run_leaky_step(params: Sequence[np.ndarray], h: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A custom cell: each unit approaches its new value at a learnt rate. fastrnn derives the backward pass."""
    Wx, Wh, b, rate_logit = params
    rate = 1 / (1 + np.exp(-rate_logit))
    h = h + rate * (np.tanh(x @ Wx + h @ Wh + b) - h)
    return h, h


def _make_leaky_rnn() -> SimpleRnn:
    """A `SimpleRnn` whose recurrent layer is replaced by `run_leaky_step`."""
    model, zeros = SimpleRnn(1, HIDDEN_SIZE, 1), np.zeros(HIDDEN_SIZE, np.float32)
    cell = TimeScan(run_leaky_step, [*model.rnn_layer.params, zeros.copy()], initial_state=zeros, last_only=True)
    affine = model.layers[1]
    model.layers, model.params, model.grads = [cell, affine], cell.params + affine.params, cell.grads + affine.grads
    return model


EXPERIMENTS = {
    "quick": Experiment(
        {
            "RNN": _make_stateless_factory(SimpleRnn),
            "LSTM": _make_stateless_factory(RnnLSTM),
            "custom": _make_leaky_rnn,
        },
        _LinearDecayAdam,
        epochs=200,
    ),
    "temperature-post": Experiment(
        {"RNN": _make_stateless_factory(SimpleRnn), "LSTM": lambda: RnnLSTM(1, HIDDEN_SIZE, 1)},
        lambda _: SGD(0.01),
        epochs=5000,
    ),
    "sine-post": Experiment(
        {"RNN": _make_fan_in_rnn},
        lambda _: SGD(0.001 * 8),  # that post sums the loss over its 8 rows, where the model takes their mean
        epochs=51,
        point_count=50,
        period=24.5,  # 50 points on [-2 pi, 2 pi]
        noise=lambda count: np.random.normal(0, 0.1, count),
        window_size=10,
        window_count=40,
        batch_size=8,
        prediction_count=40,
        from_first_window=True,
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--experiment",
        choices=EXPERIMENTS,
        default="quick",
        help="the settings: a quick run with Adam (the default), or those of either blog post's sine experiment",
    )
    parser.add_argument("--epochs", type=int, help="instead of the experiment's own number")
    parser.add_argument("--seed", type=int, default=0, help="of the noise, the weights and the batches (default 0)")
    parser.add_argument("--out", type=Path, default=Path("fastrnn-demo.png"), help="the plot (default %(default)s)")


def _compute_rmse(predictions: np.ndarray, targets: np.ndarray) -> float:
    return float(np.sqrt(np.mean((predictions - targets) ** 2)))


def _get_prediction_start(experiment: Experiment) -> int:
    return experiment.window_size if experiment.from_first_window else experiment.point_count


def _train_and_evaluate(name: str, experiment: Experiment, series: np.ndarray) -> TrainingResult:
    """Only the evaluation reads `series` beyond `experiment.point_count`."""
    model, T = experiment.models[name](), experiment.window_size
    series = series.astype(model.params[0].dtype)
    x, t = sliding_window_view(series[:-1], T)[..., None], series[T:]

    def predict(windows: np.ndarray) -> np.ndarray:
        model.reset_state()
        return model.predict(windows)[:, 0]

    def fit(trainer: Trainer, epochs: int) -> None:
        trainer.fit(x[: experiment.window_count], t[: experiment.window_count], T, epochs, experiment.batch_size)

    # Load the kernels before the timer starts, with lr = 0, and restore the random state afterwards.
    random_state = np.random.get_state()
    fit(Trainer(model, SGD(0), quiet=True), 1)
    np.random.set_state(random_state)
    model.reset_state()

    steps = experiment.epochs * (experiment.window_count // experiment.batch_size)
    trainer = Trainer(model, experiment.optimizer(steps), title=name)
    start = time.perf_counter()
    fit(trainer, experiment.epochs)
    speed = steps / (time.perf_counter() - start)

    first, held_out = _get_prediction_start(experiment), experiment.point_count - T
    values = series[first - T : first + experiment.prediction_count].copy()
    for k in range(experiment.prediction_count):
        values[T + k] = predict(values[None, k : T + k, None])[0]
    return TrainingResult(trainer.loss_list, values[T:], _compute_rmse(predict(x[held_out:]), t[held_out:]), speed)


def _draw_figure(experiment: Experiment, series: np.ndarray, results: dict[str, TrainingResult]) -> Figure:
    figure = Figure(figsize=(11, 4))
    figure.subplots_adjust(left=0.07, right=0.98, bottom=0.22, top=0.91, wspace=0.22)
    curve, losses = figure.subplots(1, 2, width_ratios=(2.2, 1))
    steps, point_count, first = np.arange(len(series)), experiment.point_count, _get_prediction_start(experiment)
    curve.plot(steps[:point_count], series[:point_count], ".", color="0.25", markersize=4, label="training data")
    curve.plot(steps[point_count:], series[point_count:], ".", color="0.7", markersize=4, label="held out")
    for name, result in results.items():
        style = "--" if name == "custom" else "-"  # it is drawn last, and would hide the others
        curve.plot(steps[first : first + experiment.prediction_count], result.predictions, style, label=name)
        losses.semilogy(range(1, len(result.losses) + 1), result.losses, linewidth=1)
    curve.set(title="Each prediction fed back as the next input", xlabel="step", ylabel="value")
    losses.set(title="Training loss", xlabel="epoch")
    for axes in curve, losses:
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="lower center", ncols=2 + len(results), frameon=False)
    return figure


def run(arguments: argparse.Namespace) -> None:
    experiment = EXPERIMENTS[arguments.experiment]
    if arguments.epochs is not None:
        experiment = experiment._replace(epochs=validate_integer(1, "--epochs", arguments.epochs))
    image_format = arguments.out.suffix[1:].lower() or "png"
    if image_format not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--out is {arguments.out}; expected an image file name, such as a .png, .svg or .pdf")
    np.random.seed(validate_integer(0, "--seed", arguments.seed))
    count, first = experiment.point_count + experiment.prediction_count, _get_prediction_start(experiment)
    series = np.sin(2 * np.pi * np.arange(count) / experiment.period) + experiment.noise(count)

    with replace_file(arguments.out) as file:  # opened first, so that a bad path is reported before the training
        results = {name: _train_and_evaluate(name, experiment, series) for name in experiment.models}
        feedback_heading = f"RMSE of {experiment.prediction_count} fed back"
        print(f"{'':<6}{'held-out RMSE':>15}{feedback_heading:>23}{'steps per second':>19}")
        for name, result in results.items():
            feedback_error = _compute_rmse(result.predictions, series[first : first + experiment.prediction_count])
            print(f"{name:<6}{result.held_out_error:>15.3f}{feedback_error:>23.3f}{result.steps_per_second:>19,.0f}")
        _draw_figure(experiment, series, results).savefig(file, format=image_format, dpi=110)
    if arguments.experiment == "quick":
        print("The custom cell is a leaky RNN in four lines of NumPy. fastrnn derived its backward pass.")
    else:
        print("These are the post's own settings, with which predictions that are fed back drift from the sine.")
    print(f"Saved the plot as {arguments.out}")
