"""Compares language-modeling loss on novels: KAN blocks against SwiGLU at equal parameter counts, and FP8."""

import os
import shlex
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks.timing import ON_GPU, Row
from kanzoo import use_fp8
from kanzoo.cli.job_parser import JobParser
from kanzoo.comparison.runner import ComparisonRunner
from kanzoo.comparison.statistics import RunResult, summarize_results
from kanzoo.comparison.variants import Variant
from kanzoo.tasks.gpt import GPTJob
from kanzoo.training.devices import create_accelerator
from kanzoo.training.task import Job

CPU_FLAGS = (
    "--model.width=64 --model.layers=4 --model.context=64 --data.tokenizer=bpe --data.vocab_size=512 "
    "--train.steps=1000 --train.batch_size=16 --train.learning_rate=0.01"
)
GPU_FLAGS = "--config=small"
QUICK_FLAGS = "--model.width=32 --model.layers=4 --model.context=16 --train.steps=2 --train.batch_size=8"
BASELINES = {
    "swiglu": "--model.ffn=swiglu",
    "gelu": "--model.ffn=gelu",
    "gelu in every other block": "--model.ffn=[gelu,swiglu]",
}
# `{third}` is replaced by the first step after a third of the run.
CANDIDATES = {
    "gated": "--model.ffn=gated",
    "gated, 8 functions": "--model.ffn=gated --model.groups=8",
    "gated, 8 functions at 10 times the rate": "--model.ffn=gated --model.groups=8 --train.function_rate=10",
    "gated, 8 functions, grid 4 to 12": "--model.ffn=gated --model.groups=8 --train.extend='{{{third}: 12}}'",
    "shared in every other block": "--model.ffn=[shared,swiglu]",
    "dense in every fourth block": "--model.ffn=[dense,swiglu,swiglu,swiglu]",
}


@contextmanager
def _open_comparison(quick: bool, variants: dict[str, str]) -> Iterator[Callable[[str, int], RunResult]]:
    """Yield a function from a name in `variants` and a seed to that run's metrics. Each run is trained only once."""
    full_size_flags = GPU_FLAGS if ON_GPU else CPU_FLAGS
    size_flags = QUICK_FLAGS if quick else full_size_flags
    with tempfile.TemporaryDirectory() as directory:
        if quick:
            data_path = Path(directory, "code.txt")
            data_path.write_text(Path(__file__).read_text())
        else:
            data_path = Path(os.environ["KANZOO_TEST_DATA"], "data", "eltec-eng")

        def create_job(flags: str) -> Job:
            arguments = shlex.split(f"{size_flags} {flags} --train.eval_every=0 --train.checkpoint_every=0")
            arguments.append(f"--data.path={data_path}")
            parser = JobParser()
            parser.add_job_arguments("gpt", GPTJob)
            parser.parse_command_line(arguments)
            return parser.parse_job(arguments)[0]

        step_count = create_job("").train.steps
        runner = ComparisonRunner(Path(directory), create_accelerator("auto"))

        def run_variant(name: str, seed: int) -> RunResult:
            flags = variants[name].format(third=step_count // 3 + 1)
            variant = Variant(name, create_job(flags), baseline_name=None)
            return runner.run_variant(variant, step_count, rate_multiplier=1.0, seed_offset=seed)

        yield run_variant


def compare_blocks(quick: bool) -> Iterator[Row]:
    """Compare all blocks on the validation split with one seed, then the best KAN and SwiGLU on the test split with 3.

    It uses the `small` config on a GPU, and 0.23M parameters on a CPU. It reads `$KANZOO_TEST_DATA/data/eltec-eng`.
    """
    with _open_comparison(quick, BASELINES | CANDIDATES) as run_variant:
        validation_results = {name: run_variant(name, 0) for name in BASELINES | CANDIDATES}
        best_name = min(CANDIDATES, key=lambda name: validation_results[name]["validation"])
        final_results = {name: [run_variant(name, seed) for seed in range(3)] for name in (best_name, "swiglu")}
    summaries = {row["variant"]: row for row in summarize_results(final_results, {best_name: "swiglu", "swiglu": None})}
    for name, metrics in validation_results.items():
        row: Row = {
            "block": name,
            "parameters": f"{metrics['parameters']:,}",
            "validation": f"{metrics['validation']:.3f}",
        }
        if name in summaries:
            row["test"] = "{mean:.3f} ± {interval:.3f}".format_map(summaries[name])
        if name == best_name:
            row["against SwiGLU"] = "{difference:+.3f} ± {difference_interval:.3f}: {verdict}".format_map(
                summaries[name]
            )
        yield row


def compare_fp8_loss(quick: bool) -> Iterator[Row]:
    """Compare the test loss of the `dense` block with and without FP8, over three seeds, at the sizes of `blocks`.

    All KAN layers use FP8, whatever their width. A CPU emulates the FP8 products, and uses float32 for the rest.
    """
    variants = {"usual": "--model.ffn=dense", "fp8": "--model.ffn=dense --train.precision=fp8"}
    with _open_comparison(quick, variants) as run_variant, ExitStack() as patches:
        if not ON_GPU:
            patches.enter_context(mock.patch("kanzoo.ops.fp8.check_support"))
        patches.enter_context(mock.patch("kanzoo.training.model_setup.use_fp8", partial(use_fp8, min_width=16)))
        runs = {name: [run_variant(name, seed) for seed in range(2 if quick else 3)] for name in variants}
    for row in summarize_results(runs, {"usual": None, "fp8": "usual"}):
        difference = "{difference:+.4f} ± {difference_interval:.4f}".format_map(row) if row["twin"] else ""
        yield {
            "products": row["variant"],
            "test": "{mean:.4f} ± {interval:.4f}".format_map(row),
            "FP8's cost": difference,
        }
