"""Evaluates a model on an entire split, on any number of processes."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast, gather_object
from rich.console import Console
from rich.progress import track

from kanzoo.training.devices import to_device
from kanzoo.training.out_of_range import count_out_of_range
from kanzoo.training.task import Batch, Evaluator, MetricSums, Task

_RANGE_COUNTS_KEY = "out_of_range_counts"


def compute_metric_sums(
    evaluator: Evaluator,
    accelerator: Accelerator,
    batch_size: int,
    max_batches: int | None = None,
    show_progress: bool = False,
    compute_sums: Callable[[Batch], dict[str, torch.Tensor]] | None = None,
) -> MetricSums:
    """Return the evaluator's sums over all batches and processes, in float64. Every process must call it.

    Args:
        evaluator: The model and the examples.
        accelerator: The processes among which the batches are divided.
        batch_size: The number of examples in each batch.
        max_batches: The maximum number of batches over all processes, or `None` for the entire split.
        show_progress: Whether to show a progress bar if stderr is a terminal.
        compute_sums: A replacement for `evaluator.compute_sums`.
    """
    compute_sums = compute_sums or evaluator.compute_sums
    all_starts = range(0, len(evaluator), batch_size)[:max_batches]
    local_starts = list(all_starts[accelerator.process_index :: accelerator.num_processes])
    local_batch_count = len(local_starts)
    # FSDP gathers the weights for each batch, so a process with one batch fewer runs a padding batch.
    if accelerator.is_fsdp2 and local_batch_count < len(all_starts[:: accelerator.num_processes]):
        local_starts.append(0)
    requests = [range(start, min(start + batch_size, len(evaluator))) for start in local_starts]
    batches: Iterable[Batch] = evaluator.iterate_batches(requests)
    console = Console(stderr=True)
    if show_progress and console.is_terminal and accelerator.is_main_process:
        batches = track(batches, "Scoring", total=len(requests), console=console, transient=True)

    local_sums: MetricSums = defaultdict(int)
    was_training = evaluator.model.training
    evaluator.model.eval()
    # Compiling for evaluation's mode and shapes would take longer than it saves.
    with torch.no_grad(), accelerator.autocast(), torch.compiler.set_stance("force_eager"):
        for index, batch in enumerate(batches):
            is_padding = index >= local_batch_count
            for name, value in compute_sums(to_device(batch, accelerator.device)).items():
                local_sums[name] += 0 if is_padding else value.cpu().double().numpy()
    evaluator.model.train(was_training)
    sums_by_rank = gather_object([dict(local_sums)])
    return {name: sum(sums.get(name, 0) for sums in sums_by_rank) for name in sums_by_rank[0]}


def compute_validation_metrics(
    task: Task, accelerator: Accelerator, batch_size: int, max_batches: int | None = None
) -> dict[str, float]:
    """Evaluate a task during training. Every process must call it.

    If the model has grids, the task's metrics are followed by `out_of_range`: the fraction of inputs outside them.
    """

    def compute_sums(batch: Batch) -> dict[str, torch.Tensor]:
        with count_out_of_range(task.model) as counts:
            return task.compute_validation_sums(batch) | {_RANGE_COUNTS_KEY: counts}

    # BatchNorm statistics differ between processes, and those of the main process are saved.
    broadcast([buffer for buffer in task.buffers() if buffer.is_floating_point()])
    totals = compute_metric_sums(task.validation, accelerator, batch_size, max_batches, compute_sums=compute_sums)
    if accelerator.is_fsdp2:
        task.reshard()  # type: ignore[operator]
    out_of_range_count, input_count = totals.pop(_RANGE_COUNTS_KEY)
    metrics = task.validation.compute_metrics(totals)
    if input_count:
        metrics["out_of_range"] = float(out_of_range_count / input_count)
    return metrics
