"""The differential equation job."""

import hashlib
import logging
import runpy
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from kanzoo.data.paths import to_absolute_path
from kanzoo.errors import KanzooError, check_choice
from kanzoo.science import pde
from kanzoo.science.levenberg_marquardt import LBFGS, LevenbergMarquardt
from kanzoo.science.pde.collocation import Collocation, slice_terms
from kanzoo.science.pde.solver import create_field
from kanzoo.training.plots import save_png
from kanzoo.training.settings import SOLVERS, TrainSettings
from kanzoo.training.task import Batch, Evaluator, MetricSums, Task

logger = logging.getLogger(__name__)


@dataclass
class FieldSettings:
    """The model settings.

    Args:
        widths: The hidden layer sizes (`hidden_sizes`).
        basis: The basis of every KAN layer. By default splines have degree 5 and 10 intervals.
        basis_options: The options of the basis, as in --model.basis_options.grid_size 20.
        twin: Whether to train the MLP baseline instead (`baseline`): a tanh MLP with as many parameters.
    """

    widths: list[int] = field(default_factory=lambda: [8])
    basis: str = "bspline"
    basis_options: dict[str, Any] = field(default_factory=dict)
    twin: bool = False


@dataclass
class ProblemSettings:
    """The equation to solve.

    Args:
        problem: poisson, heat, burgers, plate, inverse, or a Python file that defines `problem`. The file is executed.
    """

    problem: str = "poisson"

    def resolve_paths(self) -> None:
        if self.problem not in pde.EXAMPLES:
            self.problem = str(to_absolute_path(self.problem))

    def compute_fingerprint(self) -> str:
        """Return a bundled problem's name, or a digest of the problem file that ignores line endings."""
        if self.problem in pde.EXAMPLES:
            return self.problem
        return hashlib.sha256(b"\n".join(Path(self.problem).read_bytes().splitlines())).hexdigest()[:32]

    def load_problem(self) -> pde.Problem:
        if not self.problem.endswith(".py"):
            check_choice("problem", self.problem, pde.EXAMPLES)
            return pde.EXAMPLES[self.problem]
        problem = runpy.run_path(self.problem).get("problem")
        if not isinstance(problem, pde.Problem):
            raise KanzooError(f"{self.problem} must set `problem` to a kanzoo.science.pde.Problem.")
        return problem


class FieldEvaluator(Evaluator):
    """Evaluates on points that are not used for training. All of them together count as one example."""

    def __init__(self, model: PreTrainedModel, problem: pde.Problem) -> None:
        self.model = model
        self.problem = problem

    def __len__(self) -> int:
        return 1

    def iterate_batches(self, requests: Iterable[range]) -> Iterator[Batch]:
        return (() for _ in requests)

    def compute_sums(self, batch: Batch) -> dict[str, Tensor]:
        errors = pde.errors(self.problem, self.model)
        return {name: torch.tensor(error, dtype=torch.float64) for name, error in errors.items()}

    def compute_metrics(self, totals: MetricSums) -> dict[str, float]:
        return {name: float(value) for name, value in totals.items()}


class FieldTask(Task):
    """Every step uses the same collocation points. A batch is one tensor with the start and stop of a slice of them."""

    unit = "points"

    def __init__(self, model: PreTrainedModel, problem: pde.Problem, point_count: int, seed: int) -> None:
        super().__init__()
        self.model = model
        self.problem = problem
        self.point_count = point_count
        self.terms = problem.create_loss_terms(point_count, seed)
        self.validation = FieldEvaluator(model, problem)
        self.identity = {"the problem's domain": model.config.ranges}

    def iterate_batches(self, requests: Iterable[range], seed: int) -> Iterator[Batch]:
        for positions in requests:
            start = positions.start % self.point_count
            yield (torch.tensor([start, start + len(positions)]),)

    def forward(self, *batch: Tensor) -> Tensor:
        start, stop = batch[0].tolist()
        collocation = Collocation(self.problem, self.model, slice_terms(self.terms, start, stop, self.point_count))
        # DDP requires a gradient for every parameter, but a field's bias may appear in no derivative of this slice.
        zero_loss = sum(0 * parameter.sum() for parameter in collocation.parameters)
        return (sum(collocation.iterate_losses()) + zero_loss) * (self.point_count / (stop - start))

    def create_optimizers(self, settings: TrainSettings) -> list[Optimizer]:
        if settings.optimizer not in SOLVERS:
            return super().create_optimizers(settings)
        solver_class = LevenbergMarquardt if settings.optimizer == "lm" else LBFGS
        return [solver_class(self.model.parameters())]

    def run_solver_step(self, optimizer: Optimizer, batches: list[Batch], accelerator: Accelerator) -> float:
        assert isinstance(optimizer, LevenbergMarquardt | LBFGS)
        # A process's micro-batches are adjacent slices, which a solver takes at once.
        start, _ = batches[0][0].tolist()
        _, stop = batches[-1][0].tolist()
        terms = slice_terms(self.terms, start, stop, self.point_count)
        return optimizer.step(
            Collocation(self.problem, self.model, terms, lambda tensor: accelerator.reduce(tensor, "sum"))
        )

    def get_output_layer(self) -> nn.Module:
        return self.model.layers[-1]

    def write_report(self, run_directory: Path) -> None:
        save_png(pde.plot_solution(self.problem, self.model), run_directory / "solution.png", dpi=110)


@dataclass
class PDEJob:
    """Solves a differential equation with a physics-informed KAN, or its MLP baseline. A batch is all the points."""

    needs_float64: ClassVar[bool] = True

    model: FieldSettings = field(default_factory=FieldSettings)
    data: ProblemSettings = field(default_factory=ProblemSettings)
    train: TrainSettings = field(
        default_factory=lambda: TrainSettings(
            steps=150, batch_size=1024, optimizer="lm", weight_decay=0, clip=0, eval_every=50, checkpoint_every=50
        )
    )

    def build_meta_model(self) -> PreTrainedModel:
        with torch.device("cpu"):
            problem = self.data.load_problem()
        return create_field(problem, **asdict(self.model))

    def create_task(self, accelerator: Accelerator) -> FieldTask:
        problem = self.data.load_problem()
        if accelerator.is_fsdp2:
            raise KanzooError("Derivatives of the fields need the whole model on each process: launch with DDP.")
        if problem.energy is not None and self.train.optimizer == "lm":
            raise KanzooError(
                "train.optimizer=lm needs a sum of squares, but the problem has an energy: "
                "give --train.optimizer lbfgs."
            )
        torch.manual_seed(self.train.seed)
        task = FieldTask(create_field(problem, **asdict(self.model)), problem, self.train.batch_size, self.train.seed)
        task.identity["the problem"] = self.data.compute_fingerprint()
        # Report an error in the problem's formulas before the run directory is created.
        Collocation(problem, task.model, task.terms).check_initial_loss()
        logger.info(f"{task.model.num_parameters():,} parameters.")
        return task
