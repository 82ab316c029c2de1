"""`kanzoo train JOB`: trains a model, or resumes a run."""

import os
import time
from dataclasses import asdict, replace
from pathlib import Path

from accelerate.utils import broadcast_object_list

from kanzoo.cli.dry_run import describe_job_size
from kanzoo.cli.job_parser import JobParser
from kanzoo.errors import KanzooError, check_int
from kanzoo.tasks.launch import create_job_accelerator, prepare_run
from kanzoo.tasks.registry import JOBS, get_job_class
from kanzoo.training.run_directory import CONFIG_FILE, RunDirectory
from kanzoo.training.task import Job


def main(arguments: list[str]) -> None:
    job_name, *flags = arguments or ["--help"]
    if job_name in ("-h", "--help"):
        print("usage: kanzoo train JOB [--help] ...\n")
        print("\n".join(f"  {name:10}{get_job_class(name).__doc__}" for name in JOBS))
        return
    job, run_directory, dry_run_world_size = read_settings(job_name, flags)
    if dry_run_world_size is not None:
        check_int("The number after --dry-run", dry_run_world_size)
        print("\n".join(describe_job_size(job, dry_run_world_size)))
        return
    accelerator = create_job_accelerator(job)
    if run_directory.has_generated_name:
        # The name contains the current time, which differs between processes.
        (directory_name,) = broadcast_object_list([run_directory.path.name])
        run_directory = replace(run_directory, path=run_directory.path.with_name(directory_name))
    _, trainer = prepare_run(job, run_directory, accelerator)
    trainer.run()
    if accelerator.is_main_process:
        print(f"The model is in {run_directory.path / 'model'}")
    accelerator.end_training()


def read_settings(job_name: str, flags: list[str]) -> tuple[Job, RunDirectory, int | None]:
    """Return the job, its run directory, and the number of processes of a dry run (`None` for a real run)."""
    parser = _create_parser(job_name)
    command_line = parser.parse_command_line(flags)
    output_directory = _resolve_optional_path(command_line.out)
    resumed_run = _resolve_optional_path(command_line.resume)
    if resumed_run is not None and not (resumed_run / CONFIG_FILE).is_file():
        if resumed_run != output_directory:
            raise KanzooError(f"There is no run to resume in {resumed_run}: it holds no {CONFIG_FILE}.")
        resumed_run = None
    job, _ = parser.parse_job(flags, resumed_run, reserved_options=("out", "resume"))
    if any(flag.partition("=")[0] == "--train.steps" for flag in flags):
        if command_line.train.epochs is not None:
            raise KanzooError("--train.steps and --train.epochs both set the length of the run: give only one.")
        # The flag takes precedence over the `epochs` of a config file.
        job.train.epochs = None

    has_generated_name = output_directory is None and resumed_run is None
    path = output_directory or resumed_run or Path("runs", time.strftime(f"{job_name}-%Y%m%d-%H%M%S")).resolve()
    return job, RunDirectory(path, resumed_run, asdict(job), has_generated_name), command_line.dry_run


def _create_parser(job_name: str) -> JobParser:
    job_class = get_job_class(job_name)
    parser = JobParser(prog=f"kanzoo train {job_name}", description=job_class.__doc__, usage="%(prog)s [options]")
    parser.add_argument("--out", help=f"A new run directory (`output_dir`). By default runs/{job_name}-DATE-TIME.")
    parser.add_argument(
        "--resume",
        help="A run directory to resume (`resume_from_checkpoint`). If --out is the same directory and holds no run, "
        "a new run starts there.",
    )
    parser.add_argument(
        "--dry-run",
        "--dry_run",
        type=int,
        nargs="?",
        const=int(os.environ.get("WORLD_SIZE", 1)),
        metavar="PROCESSES",
        help="Print the parameters, FLOPs and estimated memory for this many processes, without training.",
    )
    parser.add_job_arguments(job_name, job_class)
    return parser


def _resolve_optional_path(path: str | None) -> Path | None:
    return None if path is None else Path(path).expanduser().resolve()
