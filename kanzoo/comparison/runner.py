"""Trains every run of a comparison: the cost probes, the learning rate search and the seeds."""

import copy
import io
import json
import logging
import math
import statistics
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from kanzoo.comparison.plan import Plan, create_plan, write_plan
from kanzoo.comparison.report import write_results
from kanzoo.comparison.statistics import RunResult, SummaryRow, summarize_results
from kanzoo.comparison.variants import Variant
from kanzoo.errors import KanzooError
from kanzoo.files import remove_directory, write_atomically
from kanzoo.tasks.launch import prepare_run
from kanzoo.tools.flops import compute_model_costs
from kanzoo.training.checkpoint import check_identity
from kanzoo.training.evaluation import compute_metric_sums
from kanzoo.training.metrics import read_metrics
from kanzoo.training.run_directory import CONFIG_FILE, RunDirectory, lock_directory
from kanzoo.training.signals import TrainingInterrupted
from kanzoo.training.task import Job, Task
from kanzoo.training.trainer import DivergenceError

logger = logging.getLogger(__name__)

# The values of `--match`.
MATCHED_COSTS = ("parameters", "flops", "paper_flops", "time")

_RESULT_FILE = "result.json"
_TIMING_PROBE_STEPS = 30


def run_comparison(
    job: Job,
    variants: Sequence[Variant],
    output_directory: Path,
    accelerator: Accelerator,
    match: str,
    rate_multipliers: Sequence[float],
    seed_count: int,
) -> list[SummaryRow]:
    """Run or resume a comparison, write its results to `output_directory`, and return a row for each variant.

    Args:
        job: The settings that `variants` were created from.
        variants: The KAN variants and their baselines.
        output_directory: The directory of all runs and results. It is locked while the runs train.
        accelerator: The accelerator of every run.
        match: The cost that is equal for a variant and its baseline: one of `MATCHED_COSTS`.
        rate_multipliers: The multiples of the job's learning rate to search.
        seed_count: The number of runs of each variant at its best learning rate.
    """
    runner = ComparisonRunner(output_directory, accelerator, create_plan(job, match))
    try:
        with lock_directory(output_directory, accelerator.is_main_process):
            rows = runner.run(variants, match, sorted(set(rate_multipliers)), seed_count)
    except TrainingInterrupted as interruption:
        # The trainer's message recommends --resume, which a comparison does not take.
        message = "Stopped. The same command again continues the comparison." if accelerator.is_main_process else ""
        interruption.args = (message,)
        raise
    if accelerator.is_main_process:
        write_results(output_directory, rows)
    return rows


class ComparisonRunner:
    """Trains each run in its own directory. A run with a result.json is finished, and any other run is resumed.

    Args:
        output_directory: The parent of the directories of all variants.
        accelerator: The accelerator of every run.
        plan: The contents of plan.json, or `None` to write no plan.
    """

    def __init__(self, output_directory: Path, accelerator: Accelerator, plan: Plan | None = None) -> None:
        self.output_directory = output_directory
        self.accelerator = accelerator
        self.plan = plan
        # The values of `model.pretrained`, or `None`, for which a run's identity has been checked.
        self.checked_models: set[str | None] = set()

    def run(
        self, variants: Sequence[Variant], match: str, rate_multipliers: Sequence[float], seed_count: int
    ) -> list[SummaryRow]:
        """Train all runs, and return a row for each variant. `rate_multipliers` must be sorted."""
        step_counts = self._compute_step_counts(variants, match)
        results = {
            variant.name: self._run_seeds(variant, step_counts[variant.name], rate_multipliers, seed_count)
            for variant in variants
        }
        baseline_names = {variant.name: variant.baseline_name for variant in variants}
        has_several_models = len({_get_pretrained(variant.job) for variant in variants}) > 1
        return summarize_results(results, baseline_names, may_differ_in_tokenizer=has_several_models)

    def run_variant(
        self, variant: Variant, step_count: int, rate_multiplier: float, seed_offset: int, is_probe: bool = False
    ) -> RunResult:
        """Return the result of one run, training it unless it is finished. A probe only measures the cost per step."""
        run_name = "probe" if is_probe else f"rate-{rate_multiplier:g}-seed-{seed_offset}"
        run_path = self.output_directory / variant.directory_name / run_name
        job = copy.deepcopy(variant.job)
        job.train.steps = step_count
        job.train.seed += seed_offset
        job.train.learning_rate = rate_multiplier * job.train.get_peak_learning_rate()
        if is_probe:
            job.train.log_every = 1
            job.train.adapt = []
            job.train.extend = {}

        result_path = run_path / _RESULT_FILE
        (result,) = broadcast_object_list([json.loads(result_path.read_text()) if result_path.is_file() else None])
        if result is not None:
            self._check_identity(job, run_path, result.get("identity", {}))
            return result
        self.checked_models.add(_get_pretrained(job))
        logger.info("%s: %s", variant.name, run_name)
        # Training progress is shown only on a terminal, so that redirected output holds just the results.
        with redirect_stdout(sys.stdout if sys.stdout.isatty() else io.StringIO()):
            result = self._train(job, run_path)
        if self.accelerator.is_main_process:
            write_atomically(result_path, json.dumps(result))
            remove_directory(run_path / "checkpoints")
        return result

    def _run_seeds(
        self, variant: Variant, step_count: int, rate_multipliers: Sequence[float], seed_count: int
    ) -> list[RunResult]:
        """Select the learning rate by the validation loss of the first seed, and return each seed's result with it."""
        validation_losses = {
            multiplier: self.run_variant(variant, step_count, multiplier, 0)["validation"]
            for multiplier in rate_multipliers
        }
        best_multiplier = min(rate_multipliers, key=lambda multiplier: validation_losses[multiplier])
        is_at_edge = len(rate_multipliers) > 1 and best_multiplier in (rate_multipliers[0], rate_multipliers[-1])
        results = [self.run_variant(variant, step_count, best_multiplier, offset) for offset in range(seed_count)]
        for result in results:
            result["rate_at_edge"] = is_at_edge
        return results

    def _compute_step_counts(self, variants: Sequence[Variant], match: str) -> dict[str, int]:
        """Return the steps of each variant: the job's for a baseline, and for a KAN as many as cost the same."""
        if match == "parameters":
            return {variant.name: variant.job.train.steps for variant in variants}
        costs = {variant.name: self._measure_cost(variant, match) for variant in variants}
        step_counts = {}
        for variant in variants:
            cost, baseline_cost = costs[variant.name], costs[variant.baseline_name or variant.name]
            if cost is None or baseline_cost is None:
                raise KanzooError("--match paper_flops supports only B-splines: use --match flops.")
            step_counts[variant.name] = max(1, round(variant.job.train.steps * baseline_cost / cost))
        return step_counts

    def _measure_cost(self, variant: Variant, match: str) -> float | None:
        """Return the seconds per step or the FLOPs of `variant`. `paper_flops` is `None` except for B-splines."""
        if match == "time":
            return self.run_variant(variant, _TIMING_PROBE_STEPS, 1.0, 0, is_probe=True)["step_seconds"]
        result = self.run_variant(variant, 1, 1.0, 0, is_probe=True)
        return result["flops"] if match == "flops" else result["paper_flops"]

    def _check_identity(self, job: Job, run_path: Path, saved_identity: dict[str, object]) -> None:
        """Raise if the data or the pretrained model differ from a finished run's. One check for each model suffices."""
        if _get_pretrained(job) not in self.checked_models:
            with redirect_stdout(io.StringIO()):
                _, trainer = prepare_run(job, RunDirectory(run_path, run_path, asdict(job)), self.accelerator)
            check_identity(saved_identity, trainer.identity)
            self.checked_models.add(_get_pretrained(job))

    def _train(self, job: Job, run_path: Path) -> RunResult:
        accelerator = self.accelerator
        (has_started,) = broadcast_object_list([(run_path / CONFIG_FILE).is_file()])
        run_directory = RunDirectory(run_path, run_path if has_started else None, asdict(job))
        task, trainer = prepare_run(job, run_directory, accelerator)
        if self.plan is not None and accelerator.is_main_process:
            # The plan is written only once `prepare_run` has validated the settings and the data.
            write_plan(self.output_directory, self.plan)
        test_evaluator = task.create_test_evaluator(job.data)
        try:
            trainer.run()
        except DivergenceError:
            metrics, validation_loss = {}, math.inf
        else:
            if trainer.late_signal_number:
                raise TrainingInterrupted("", trainer.late_signal_number)
            metrics = self._read_validation_metrics(run_path, trainer.best_weights.step or job.train.steps)
            validation_loss = metrics["loss"]
            if test_evaluator is not None:
                with trainer.use_final_weights():
                    sums = compute_metric_sums(test_evaluator, accelerator, trainer.micro_batch_size)
                    metrics = test_evaluator.compute_metrics(sums)
        accelerator.free_memory()
        step_seconds = _compute_median_step_seconds(task, job.train.batch_size, run_path)
        costs = compute_model_costs(task.model, task.units_per_example)
        return {
            "unit": costs.unit,
            "flops": costs.flops,
            "paper_flops": costs.paper_flops,
            "kept": costs.kept,
            "parameters": task.model.num_parameters(),
            "trainable_parameters": task.model.num_parameters(only_trainable=True),
            "steps": job.train.steps,
            "learning_rate": job.train.get_peak_learning_rate(),
            "step_seconds": step_seconds,
            "seconds": step_seconds * job.train.steps,
            "split": "validation" if test_evaluator is None else "test",
            "validation": validation_loss,
            "figures": metrics,
            "identity": trainer.identity,
        }

    def _read_validation_metrics(self, run_path: Path, step: int) -> dict[str, float]:
        rows = read_metrics(run_path) if self.accelerator.is_main_process else ()
        (row,) = broadcast_object_list([next((row for row in rows if row["step"] == step), None)])
        return {name.removeprefix("val_"): value for name, value in row.items() if name.startswith("val_")}


def _get_pretrained(job: Job) -> str | None:
    return getattr(job.model, "pretrained", None)


def _compute_median_step_seconds(task: Task, batch_size: int, run_path: Path) -> float:
    """Return the median duration of a step from the main process's throughput, or 0 if no step was logged."""
    units_per_step = batch_size * task.units_per_example
    durations = [units_per_step / row[f"{task.unit}_per_second"] for row in read_metrics(run_path)]
    (median_duration,) = broadcast_object_list([statistics.median(durations) if durations else 0.0])
    return median_duration
