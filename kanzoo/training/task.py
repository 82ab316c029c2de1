"""The interfaces between the trainer and what it trains: `Job`, `Task` and `Evaluator`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import Field
from pathlib import Path
from typing import Any, ClassVar, Protocol

from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from kanzoo.training.optimizers import create_optimizers
from kanzoo.training.settings import TrainSettings

Batch = tuple[Tensor, ...]
# The results of `Evaluator.compute_sums`, added over batches and processes, as float64 NumPy scalars or arrays.
MetricSums = dict[str, Any]


class Evaluator(ABC):
    """A model and the held-out examples to evaluate it on."""

    model: PreTrainedModel
    # Which examples are evaluated, for example "the test split of data/ (100 images)". `kanzoo eval` prints it.
    description: str | None = None

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of examples."""

    @abstractmethod
    def iterate_batches(self, requests: Iterable[range]) -> Iterator[Batch]:
        """Yield one batch for each range of example indices in `requests`."""

    @abstractmethod
    def compute_sums(self, batch: Batch) -> dict[str, Tensor]:
        """Return sums and counts, never means, so that the results can be added over batches and processes."""

    @abstractmethod
    def compute_metrics(self, totals: MetricSums) -> dict[str, float]:
        """Return `loss` and the task's other metrics."""


class Task(nn.Module, ABC):
    """A transformers model with its data and loss. It is a module so that DDP wraps the loss too."""

    model: PreTrainedModel
    validation: Evaluator
    # The unit of throughput, such as "tokens", and the number of units in one example.
    unit: str = "examples"
    units_per_example: int = 1
    # The values besides the model settings that a checkpoint must match to be resumed. Error messages show the keys.
    # Only the keys that a checkpoint holds are compared, so a new key does not invalidate older checkpoints.
    identity: dict[str, Any]

    @abstractmethod
    def iterate_batches(self, requests: Iterable[range], seed: int) -> Iterator[Batch]:
        """Yield one batch for each range of positions in the infinite training stream.

        A batch must depend only on its positions and `seed`.
        """

    @abstractmethod
    def forward(self, *batch: Tensor) -> Tensor:
        """Return the mean loss, in which every example has the same weight."""

    @abstractmethod
    def get_output_layer(self) -> nn.Module:
        """Return the model's head, which is trained with AdamW and never with Muon."""

    def count_training_examples(self) -> int | None:
        """Return the number of examples in one epoch, or `None` if the task has no epochs."""
        return None

    def compute_score(self, metrics: dict[str, float]) -> list[float] | None:
        """Return a score for validation `metrics`, or `None`.

        A run exports the weights with the highest score, or the last weights if the score is `None`.
        """
        return None

    def create_optimizers(self, settings: TrainSettings) -> list[Optimizer]:
        return create_optimizers(self.model, self.get_output_layer(), settings)

    def run_solver_step(self, optimizer: Optimizer, batches: list[Batch], accelerator: Accelerator) -> float:
        """Run one step of `lm` or `lbfgs`, if the task supports them. Return the loss over all processes."""
        raise NotImplementedError

    def compute_validation_sums(self, batch: Batch) -> dict[str, Tensor]:
        """Call the validation evaluator from a method of this module, for which FSDP can gather the weights."""
        return self.validation.compute_sums(batch)

    def create_test_evaluator(self, data: Any) -> Evaluator | None:
        """Return an evaluator for the test split of the job's `data` settings, or `None` if there is no such split."""
        return None

    def get_blocks(self) -> list[nn.Module]:
        """Return the modules that FSDP shards separately."""
        return list(getattr(self.model.base_model, "blocks", ()))

    def compile_regions(self) -> None:
        """Compile each block in place, which keeps the parameter names.

        A recurrent model has no blocks, because compiling would unroll its recurrence.
        """
        for block in self.get_blocks():
            block.compile(dynamic=False)

    def save_preprocessing(self, directory: Path) -> None:
        """Save the model's tokenizer or processor, if it has one, to the model's `directory`."""

    def write_report(self, run_directory: Path) -> None:
        """Write any task-specific results, such as plots, at the end of a run."""


class Job(Protocol):
    """The settings of a run, from which its task is created: a dataclass with one field per section of the config.

    A job may also define `needs_float64 = True`, and `prepare_resume(run_directory)`, which is called before
    `create_task` when a run is resumed.
    """

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    # Settings dataclasses whose fields depend on the job.
    model: Any
    data: Any
    train: TrainSettings

    def build_meta_model(self) -> PreTrainedModel:
        """Build the model from the settings alone, without reading data. Call it under `torch.device("meta")`."""

    def create_task(self, accelerator: Accelerator) -> Task:
        """Load the data, initialize the model and return them as a task."""
