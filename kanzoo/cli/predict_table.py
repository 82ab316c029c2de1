"""`kanzoo predict MODEL TABLE`: writes the rows of a table with their predictions as CSV."""

from pathlib import Path

import pandas as pd

from kanzoo.cli.parser import Parser, check_new_file
from kanzoo.data.tables.source import TableSource
from kanzoo.data.tables.writing import write_csv
from kanzoo.science.estimators.encoding import ColumnEncoder
from kanzoo.science.estimators.predictor import TablePredictor
from kanzoo.tasks.tables import parse_model_features


def main(arguments: list[str]) -> None:
    parser = Parser(prog="kanzoo predict", description="Predicts the target of `kanzoo fit` for each row of a table.")
    parser.add_argument("model", help="The directory that `kanzoo fit` wrote.")
    parser.add_argument("table", help="A CSV, TSV, xlsx or Parquet file with the model's columns, in any order.")
    parser.add_argument("--out", default="predictions.csv", help="A new .csv file.")
    parser.add_class_arguments(TableSource, "data", instantiate=False)
    options = parser.parse_args(arguments)
    output_path = Path(options.out)
    check_new_file("--out", output_path, ".csv")

    predictor = TablePredictor.load(options.model)
    source = TableSource(**options.data.as_dict())
    table = source.read_cells(options.table)
    features = parse_model_features(predictor, table, options.table, source)
    predictions = predictor.predict_table(features)
    predictions.columns = [f"{name} (new)" if name in table.cells else name for name in predictions]
    write_csv(output_path, pd.concat([table.cells, predictions], axis=1))
    print(f"Wrote {len(predictions):,} predictions to {output_path}.")
    if table.skipped_lines:
        print(f"Skipped as units or totals: line {', '.join(map(str, table.skipped_lines))}.")
    for column in predictor.columns:
        _print_substitutions(column, features[column.name])


def _print_substitutions(column: ColumnEncoder, values: pd.Series) -> None:
    """Print how many of `values` were out of range or missing, and what the encoder used instead."""
    out_of_range_count = column.count_out_of_range(values)
    missing_count = values.isna().sum()
    if out_of_range_count and column.levels:
        print(f"{column.name}: {out_of_range_count:,} categories that training did not learn.")
    elif out_of_range_count:
        print(f"{column.name}: {out_of_range_count:,} values outside the training range, clipped to it.")
    if missing_count and column.levels is None and column.is_used():
        print(f"{column.name}: {missing_count:,} missing values, replaced by the training median.")
