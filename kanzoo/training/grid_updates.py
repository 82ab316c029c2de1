"""Grid adaptation and extension during training: `train.adapt` and `train.extend`."""

from accelerate.utils import broadcast
from torch import Tensor, nn

from kanzoo.errors import KanzooError
from kanzoo.tools.refit import adapt_grid, extend_grid, get_size_option
from kanzoo.training.ema import get_weight_tensors
from kanzoo.training.settings import TrainSettings
from kanzoo.training.task import Batch, Task

# Limits on the sample for one update. A unit is a token, an image or a window.
_MAX_SAMPLE_UNITS = 1 << 13
_MAX_SAMPLE_EXAMPLES = 256


def check_grid_schedule(model: nn.Module, settings: TrainSettings, completed_steps: int) -> None:
    """Raise if `model` does not support the updates, or if those after `completed_steps` would shrink its basis."""
    if not settings.adapt and not settings.extend:
        return
    option, current_size = get_size_option(model, needs_knots=bool(settings.adapt))
    sizes = [current_size, *(size for step, size in sorted(settings.extend.items()) if step > completed_steps)]
    if sizes != sorted(sizes):
        raise KanzooError(f"train.extend can only raise {option}, but would take it through {sizes}.")


def get_grid_sample_size(batch_size: int, units_per_example: int) -> int:
    """Return the number of examples to pass to `update_grids`."""
    return min(batch_size, _MAX_SAMPLE_EXAMPLES, max(1, _MAX_SAMPLE_UNITS // units_per_example))


def update_grids(task: Task, batch: Batch, should_adapt: bool, new_size: int | None) -> float:
    """Extend the bases to `new_size` unless it is `None`, then adapt the knots to `batch` if `should_adapt`.

    Every process must call it, and receives the main process's weights. Return the largest relative change of an
    edge function.
    """

    def run_forward(module: nn.Module) -> Tensor:
        return module(*batch)

    changes = []
    if new_size is not None:
        option, _ = get_size_option(task)
        changes.append(extend_grid(task, run_forward, **{option: new_size}))
    if should_adapt:
        changes.append(adapt_grid(task, run_forward))
    broadcast(get_weight_tensors(task))
    return max(changes)
