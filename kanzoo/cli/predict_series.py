"""`kanzoo predict MODEL SERIES`: writes a forecast as CSV, with a plot."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

from kanzoo.cli.parser import MODEL_HELP, Parser, check_new_file
from kanzoo.data.series.source import SeriesSource
from kanzoo.data.tables.writing import write_csv
from kanzoo.errors import KanzooError
from kanzoo.files import create_file_atomically
from kanzoo.models.zoo import from_pretrained
from kanzoo.tasks.forecasting import read_model_series
from kanzoo.training.plots import plot_forecast


def main(arguments: list[str]) -> None:
    parser = Parser(
        prog="kanzoo predict", description="Forecasts from the end of a series, in its original units and timestamps."
    )
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument(
        "series", nargs="?", help="A CSV, xlsx or Parquet file. By default the generated Mackey-Glass series."
    )
    parser.add_argument(
        "--horizon",
        type=int,
        help="The number of time steps to forecast (`prediction_length`). By default the training horizon.",
    )
    parser.add_argument(
        "--out", default="forecast.csv", help="A new .csv file. The plot gets the same name, with the extension .png."
    )
    parser.add_class_arguments(SeriesSource, "data", skip={"path", "columns"}, instantiate=False)
    options = parser.parse_args(arguments)
    output_path = Path(options.out)
    plot_path = output_path.with_suffix(".png")
    check_new_file("--out", output_path, ".csv")
    check_new_file("--out", plot_path, ".png")

    model = from_pretrained(options.model, dtype=torch.float32)
    series = read_model_series(model.config, SeriesSource(options.series, **options.data.as_dict()))
    if len(series.values) < model.config.window:
        raise KanzooError(
            f"The series is too short: it has {len(series.values)} rows, and the window is {model.config.window}."
        )
    forecast = model.predict(series.values, options.horizon).numpy()
    if not np.isfinite(forecast).all():
        raise KanzooError("The forecast is not finite: use a shorter --horizon, or check the series' scale.")
    times = series.get_times(1, len(forecast))
    time_index = pd.Index(_format_times(times), name=series.time_column)
    write_csv(output_path, pd.DataFrame(forecast, time_index, series.columns).reset_index())
    history = series.values[-2 * model.config.window :]
    history_times = series.get_times(1 - len(history), len(history))
    figure = plot_forecast(history_times, history, times, forecast, series.columns)
    with create_file_atomically(plot_path) as temporary_path:
        figure.savefig(temporary_path, dpi=110)
    print(f"Wrote {len(forecast)} steps to {output_path}, and drew them in {plot_path}.")


def _format_times(times: list[pd.Timestamp | float]) -> list[str]:
    """Format numbers, or timestamps in ISO form. The time of day is omitted if every timestamp is a naive midnight."""
    timestamps = [time for time in times if isinstance(time, pd.Timestamp)]
    if not timestamps:
        return [f"{time:.15g}" for time in times]
    are_dates = all(time == time.normalize() and time.tz is None for time in timestamps)
    return [str(time.date() if are_dates else time) for time in timestamps]
