"""`kanzoo train JOB --dry-run`: reports a job's size without allocating weights or reading data."""

import torch

from kanzoo.tools.flops import compute_model_costs
from kanzoo.training.memory import count_checkpointed_activations, estimate_memory
from kanzoo.training.task import Job

# The backward pass costs twice the FLOPs of the forward pass.
_TRAINING_FLOPS_FACTOR = 3


def describe_job_size(job: Job, processes: int) -> list[str]:
    """Return lines with the job's parameter count, its FLOPs, and its memory on each of `processes` processes."""
    with torch.device("meta"):
        model = job.build_meta_model()
    settings = job.train
    units_per_example = job.model.context if model.can_generate() else 1
    costs = compute_model_costs(model, units_per_example)

    # The steps of `epochs` depend on the data, which a dry run does not read.
    period, step_count = ("the run", settings.steps) if settings.epochs is None else ("a step", 1)
    unit_count = units_per_example * settings.batch_size * step_count
    training_flops = _TRAINING_FLOPS_FACTOR * costs.flops * unit_count
    flops_line = f"FLOPs per {costs.unit}, forward: {costs.flops:,.0f}"
    if costs.paper_flops not in (None, costs.flops):
        flops_line += f" ({costs.paper_flops:,.0f} as arXiv 2407.16674 counts)"

    activations_per_unit = costs.kept
    if settings.recompute:
        activations_per_unit = count_checkpointed_activations(model, activations_per_unit)
    memory = estimate_memory(model, activations_per_unit * units_per_example, settings, processes)
    state_bytes = memory.state_bytes + memory.ema_bytes
    state_line = f"  weights, gradients and optimizer: {_format_bytes(state_bytes)}"
    if processes > 1:
        state_line += f", or {_format_bytes(state_bytes / processes)} with FSDP2"
    activation_sizes = [f"{_format_bytes(memory.get_activation_bytes(name))} in {name}" for name in ("bf16", "fp32")]

    return [
        f"parameters: {model.num_parameters():,}",
        flops_line,
        f"FLOPs of {period}: {training_flops:.2e}, over {unit_count:,} {costs.unit}s",
        f"estimated memory for each of {processes} process(es):",
        state_line,
        f"  activations: {', '.join(activation_sizes)}",
    ]


def _format_bytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.2f} GB"
