"""`kanzoo compare JOB`: trains KAN variants and their MLP baselines with equal budgets, over several seeds."""

from pathlib import Path

from kanzoo.cli.job_parser import JobParser, get_legacy_flags
from kanzoo.cli.parser import check_new_directory
from kanzoo.comparison.plan import check_plan, read_plan
from kanzoo.comparison.report import format_results_table
from kanzoo.comparison.runner import MATCHED_COSTS, run_comparison
from kanzoo.comparison.variants import create_variants
from kanzoo.errors import KanzooError, check_choice, check_int, check_number
from kanzoo.tasks.launch import create_job_accelerator
from kanzoo.tasks.registry import COMPARISON_JOBS, get_job_class
from kanzoo.training.task import Job

_MIN_SEED_COUNT, _MAX_SEED_COUNT = 2, 100


def main(arguments: list[str]) -> None:
    job_name, *flags = arguments or ["--help"]
    if job_name in ("-h", "--help"):
        print(f"usage: kanzoo compare {'|'.join(COMPARISON_JOBS)} [--help] ...\n\n{__doc__}")
        return
    parser = _create_parser(job_name)
    # A config file can also set `out`.
    output_name = parser.parse_command_line(flags).out or parser.parse_job(flags)[1].out
    job, options = parser.parse_job([*_get_pinned_flags(parser.job_class, output_name), *flags])
    if options.out is None:
        parser.error("The option --out is required")
    check_choice("match", options.match, MATCHED_COSTS)
    if options.match != "parameters" and job.train.epochs is not None:
        raise KanzooError(f"--match {options.match} scales the steps: give --train.steps, not --train.epochs.")
    check_int("seeds", options.seeds, _MIN_SEED_COUNT, _MAX_SEED_COUNT)
    for multiplier in options.rates:
        check_number("Each of the rates", multiplier, 0)
    variants = create_variants(job, options.variants)

    output_directory = Path(options.out).expanduser().resolve()
    accelerator = create_job_accelerator(job, can_shard=False)
    if accelerator.is_main_process:
        _check_output_directory(output_directory, job, options.match)
    rows = run_comparison(job, variants, output_directory, accelerator, options.match, options.rates, options.seeds)
    if accelerator.is_main_process:
        print(f"{format_results_table(rows)}\nThe table, its plot and every run are in {output_directory}")
    accelerator.end_training()


def _create_parser(job_name: str) -> JobParser:
    job_class = get_job_class(job_name, COMPARISON_JOBS)
    parser = JobParser(
        prog=f"kanzoo compare {job_name}",
        description="Trains KAN variants and their MLP baselines under equal conditions.",
        usage="%(prog)s [options]",
    )
    # Not `required=True`: a config file may set it, and `parse_command_line` reads no config file.
    parser.add_argument(
        "--out", help="Required. The directory for all runs and results (`output_dir`). Repeat the command to resume."
    )
    parser.add_argument(
        "--variants",
        nargs="+",
        default=[],
        help="KIND[:BASIS][:OPTION=VALUE,...], as in gated dense:chebyshev dense:grid_size=8,degree=2. "
        "With --model.pretrained, full[:MODEL] or functions[:MODEL].",
    )
    parser.add_argument(
        "--match",
        default="parameters",
        help="The cost to equalize: parameters, or in addition flops, paper_flops or time by scaling the step count.",
    )
    parser.add_argument(
        "--seeds", type=int, default=3, help="The number of runs of each variant at its best learning rate."
    )
    parser.add_argument(
        "--rates", type=float, nargs="+", default=[0.4, 1, 2.5], help="The learning rate multipliers to search."
    )
    parser.add_job_arguments(job_name, job_class)
    return parser


def _get_pinned_flags(job_class: type[Job], output_directory: str | None) -> list[str]:
    """Return flags for the dataset revision and pipeline version of the comparison saved in `output_directory`."""
    plan = None if output_directory is None else read_plan(Path(output_directory).expanduser())
    if plan is None:
        return []
    flags = get_legacy_flags(job_class, plan["job"])
    for name in ("revision", "pipeline_version"):
        value = plan["job"]["data"].get(name)
        if value is not None and hasattr(job_class().data, name):
            flags.append(f"--data.{name}={value}")
    return flags


def _check_output_directory(output_directory: Path, job: Job, match: str) -> None:
    """Raise unless `output_directory` is new, or holds a comparison with the same settings."""
    if (saved_plan := read_plan(output_directory)) is not None:
        check_plan(saved_plan, job, match, output_directory)
        return
    # A comparison that failed before its first run leaves only its lock file.
    has_only_lock = output_directory.is_dir() and {entry.name for entry in output_directory.iterdir()} == {".lock"}
    if not has_only_lock:
        check_new_directory("--out", output_directory)
