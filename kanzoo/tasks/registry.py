"""The training jobs by name."""

import pkgutil
from collections.abc import Mapping

from kanzoo.errors import check_choice
from kanzoo.training.task import Job

# The values are import paths under `kanzoo.tasks`, so that a command imports only the libraries of its job.
JOBS = {"gpt": "gpt:GPTJob", "vision": "vision:VisionJob", "rnn": "rnn:RNNJob", "pde": "pde:PDEJob"}
COMPARISON_JOBS = {name: JOBS[name] for name in ("gpt", "vision", "rnn")} | {"table": "table_job:TableJob"}


def get_job_class(name: str, jobs: Mapping[str, str] = JOBS) -> type[Job]:
    """Import and return the class of the job `name`, which must be a key of `jobs`."""
    check_choice("job", name, jobs)
    return pkgutil.resolve_name(f"kanzoo.tasks.{jobs[name]}")
