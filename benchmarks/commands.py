"""Times commands, each in a new process. The lower bound is the time to import a transformers model."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.timing import Row, format_times
from kanzoo.data.tables.schema import Schema
from kanzoo.data.tables.source import TableSource

_SCALES = (1, 10)
# Each command, with the size of its input where `{scale}` is 1. The size is empty if the command has no scaled input.
COMMANDS = {
    "train gpt --help": "",
    "train gpt --config billion --dry-run": "",
    "generate gpt-novels-gated --max_new_tokens {scale}00": "100 tokens",
    "eval gpt-novels-gated --data.path text{scale}.txt": "40 kB",
    "predict convkan-cifar10 images{scale}": "100 images",
    "fit table{scale}.csv --target y --formula_seconds 0 --out fit{scale}": "1,000 rows",
    "predict fit1 table{scale}.csv --out predicted{scale}.csv": "1,000 rows",
    "plot gpt-novels-dense --data.path text{scale}.txt --out plot{scale}.png": "40 kB",
    "export forecaster-etth1": "",
}


def _write_inputs(directory: Path, scale: int) -> None:
    generator = np.random.default_rng(scale)
    (directory / f"text{scale}.txt").write_text("".join(topics.values())[: 40_000 * scale], encoding="utf-8")
    (directory / f"images{scale}").mkdir()
    for index, pixels in enumerate(generator.integers(256, size=(100 * scale, 32, 32, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(directory / f"images{scale}" / f"{index}.png")
    table = pd.DataFrame(generator.uniform(size=(1000 * scale, 5)), columns=[*"abcde"])
    table["y"] = np.sin(3 * table.a * table.b) + table.c**2 + generator.normal(0, 0.1, len(table))
    table.to_csv(directory / f"table{scale}.csv", index=False)


def time_table_reading(quick: bool) -> Iterator[Row]:
    """Time reading and parsing a CSV file of a million rows and 8 columns, in CPU seconds, against pandas."""
    generator = np.random.default_rng(0)
    row_count = 100 if quick else 1_000_000
    numbers = pd.DataFrame(generator.normal(size=(row_count, 8)).round(4), columns=[*"abcdefgh"])
    mixed = numbers.assign(
        a=pd.date_range("2020-01-01", periods=row_count, freq="min"),
        b=generator.choice(["north", "south, east", "west"], row_count),
        c=numbers.c.mask(generator.random(row_count) < 0.1),
    )
    with tempfile.TemporaryDirectory() as directory:
        path = str(Path(directory, "table.csv"))
        source = TableSource()
        for name, table, csv_options in [
            ("numbers", numbers, {}),
            ("decimal commas", numbers, {"sep": ";", "decimal": ","}),
            ("dates, categories and missing values", mixed, {}),
        ]:
            table.to_csv(path, index=False, na_rep="NA", **csv_options)
            start_time = time.process_time()
            source.parse_cells(source.read_cells(path), Schema())
            middle_time = time.process_time()
            pd.read_csv(path, **csv_options)
            seconds = {"kanzoo": middle_time - start_time, "pandas": time.process_time() - middle_time}
            yield {"table": name} | format_times(seconds, "pandas")


def time_commands(quick: bool) -> Iterator[Row]:
    """Time each command from start to exit, in seconds, with inputs of the base size and of ten times that size."""
    with tempfile.TemporaryDirectory() as directory:
        for scale in _SCALES:
            _write_inputs(Path(directory), scale)
        for command, base_size in list(COMMANDS.items())[: 1 if quick else None]:
            # A command with a scaled input is labeled by its first two words.
            label = " ".join(command.format(scale="").split()[:2]) if base_size else command
            row: Row = {"command": label, "usual size": base_size}
            for scale in _SCALES if base_size else (1,):
                row[f"x{scale}"] = _time_python(directory, "-m", "kanzoo", *command.format(scale=scale).split())
            yield row
        if not quick:
            import_time = _time_python(directory, "-c", "from transformers import LlamaForCausalLM")
            yield {"command": "floor: import Llama", "x1": import_time}


def _time_python(directory: str, *arguments: str) -> str:
    """Return the formatted seconds of a Python process that has `directory` as its working directory and cache."""
    environment = os.environ | {"KANZOO_CACHE": directory}
    start_time = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=directory, env=environment, check=True, capture_output=True)
    return f"{time.perf_counter() - start_time:.1f}"
