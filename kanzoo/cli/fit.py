"""`kanzoo fit TABLE --target COLUMN`: fits a KAN and its baselines to a table, and saves the model and a report."""

import json
import time
from pathlib import Path

from rich.console import Console

from kanzoo.cli.parser import MAX_SEED, Parser, check_new_directory
from kanzoo.data.tables.source import TableSource
from kanzoo.errors import check_choice, check_int
from kanzoo.files import create_file_atomically, write_atomically
from kanzoo.science.estimators.sklearn_api import KANClassifier, KANRegressor
from kanzoo.science.plots import plot_predictions
from kanzoo.tasks.table_fit import fit_table_models
from kanzoo.tasks.table_report import create_report, format_report
from kanzoo.tasks.tables import read_table_examples


def main(arguments: list[str]) -> None:
    options = _create_parser().parse_args(arguments)
    check_choice("format", options.format, ("text", "json"))
    check_int("seed", options.seed, 0, MAX_SEED)
    output_directory = Path(options.out or Path("runs", time.strftime("fit-%Y%m%d-%H%M%S"))).expanduser()
    check_new_directory("--out", output_directory)

    source = TableSource(**options.data.as_dict())
    examples = read_table_examples(options.table, source, options.target, options.drop, options.task)
    training, held_out = examples.split(options.held_out, options.seed)
    estimator_class = KANClassifier if examples.is_classification else KANRegressor
    kan = estimator_class(options.hidden, members=options.members, basis=options.basis, random_state=options.seed)
    with Console(stderr=True).status("") as status:
        result = fit_table_models(kan, training, held_out, options.formula_seconds, status.update)

    # Another process may have created the directory during the fit.
    check_new_directory("--out", output_directory)
    # The model is saved first, so that an error in the report or in a plot does not discard it.
    kan.predictor_.schema = examples.schema
    kan.save_pretrained(output_directory / "model")
    report = create_report(examples, held_out, result)
    write_atomically(output_directory / "report.json", json.dumps(report, indent=2))
    with create_file_atomically(output_directory / "effects.png") as temporary_path:
        kan.plot_effects(training.features).savefig(temporary_path, dpi=110)
    if not examples.is_classification:
        with create_file_atomically(output_directory / "held_out.png") as temporary_path:
            plot_predictions(held_out.target, result.predictions).savefig(temporary_path, dpi=110)
    if options.format == "json":
        print(json.dumps(report))
    else:
        print(f"{format_report(report)}\nThe model, plots and report are in {output_directory}")


def _create_parser() -> Parser:
    parser = Parser(prog="kanzoo fit", description="Fits a KAN to a table, and evaluates it on held-out rows.")
    parser.add_argument("table", help="A CSV, TSV, xlsx or Parquet file.")
    parser.add_argument("--target", help="The column to predict.")
    parser.add_argument("--drop", nargs="+", default=[], help="Columns to exclude, such as identifiers.")
    parser.add_argument(
        "--task", default="auto", help="regress or classify. By default a text or two-valued target is classified."
    )
    parser.add_argument(
        "--hidden",
        type=int,
        default=6,
        help="The number of hidden nodes of each ensemble member (`hidden_size`). 0 fits an additive model.",
    )
    parser.add_argument(
        "--members", type=int, help="The number of KANs in the ensemble (`n_estimators`). By default up to 12."
    )
    parser.add_argument("--basis", default="bspline", help="The basis of the learned functions.")
    parser.add_argument(
        "--held_out", type=float, default=0.2, help="The fraction of rows used only for evaluation (`test_size`)."
    )
    parser.add_argument(
        "--formula_seconds", type=float, default=15, help="The time limit of the formula search. 0 disables it."
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="The random seed for the split and the initial weights (`random_state`)."
    )
    parser.add_argument(
        "--out", help="A new directory for the model, plots and report (`output_dir`). By default runs/fit-DATE-TIME."
    )
    parser.add_argument("--format", default="text", help="The output format: text or json.")
    parser.add_class_arguments(TableSource, "data", instantiate=False)
    return parser
