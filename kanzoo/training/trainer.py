"""The training loop, which every task uses."""

import logging
import math
import time
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from kanzoo.errors import KanzooError
from kanzoo.files import update_model_directory, write_directory_atomically
from kanzoo.models.partial_weights import save_partial_weights
from kanzoo.training.checkpoint import (
    Checkpoint,
    find_latest_checkpoint,
    list_checkpoints,
    remove_old_checkpoints,
    save_checkpoint,
)
from kanzoo.training.devices import to_device
from kanzoo.training.distributed import gather_full_tensor, gather_state_dict
from kanzoo.training.ema import BestWeightsTracker, ExponentialMovingAverage
from kanzoo.training.evaluation import compute_validation_metrics
from kanzoo.training.grid_updates import check_grid_schedule, get_grid_sample_size, update_grids
from kanzoo.training.memory import measure_memory_gb
from kanzoo.training.metrics import MetricsLogger, MetricsRow
from kanzoo.training.model_setup import configure_task
from kanzoo.training.optimizers import get_parameters, load_optimizer_state
from kanzoo.training.reporting import Reporter
from kanzoo.training.run_directory import RunDirectory
from kanzoo.training.settings import SOLVERS, TrainSettings
from kanzoo.training.signals import SignalHandler, TrainingInterrupted
from kanzoo.training.task import Batch, Task
from kanzoo.training.trackers import check_trackers

logger = logging.getLogger(__name__)

# The training settings that a resumed run may not change.
_IDENTITY_SETTINGS = ("optimizer", "seed", "batch_size", "only_functions")


class DivergenceError(KanzooError):
    """The loss, the gradient or a weight is not finite."""


@dataclass
class _LogInterval:
    """Measurements of the steps since the last metrics row."""

    start_time: float = field(default_factory=time.perf_counter)
    data_seconds: float = 0.0
    # One `(loss, gradient norm)` tensor per step. They stay on the device, so that a step never synchronizes with it.
    losses_and_norms: list[Tensor] = field(default_factory=list)


class Trainer:
    """Trains a task and writes a run directory. Every process constructs one and calls `run`.

    Batches, dropout and the learning rate are functions of the step number, so a resumed run is exact.

    Attributes:
        identity: The values that a checkpoint must match to be resumed.
        late_signal_number: A stop signal that arrived during the last step or the export, which both completed, or 0.
        parallel_task: `task`, wrapped for DDP or FSDP. `run` creates this and the following components.
        optimizers: The task's optimizers, wrapped by Accelerate.
        ema: The moving average of the weights.
        best_weights: The weights with the highest validation score.
        metrics_logger: Writes metrics.jsonl and calls the trackers. `None` except on the main process.
        reporter: Shows the progress on the console. `None` except on the main process.
    """

    def __init__(
        self, task: Task, settings: TrainSettings, accelerator: Accelerator, run_directory: RunDirectory
    ) -> None:
        check_trackers(settings.report_to)
        self.task = task
        self.settings = settings
        self.accelerator = accelerator
        self.run_directory = run_directory
        self.micro_batch_size = settings.get_micro_batch_size(accelerator.num_processes)
        self.identity = task.identity | {f"train.{name}": getattr(settings, name) for name in _IDENTITY_SETTINGS}
        self.late_signal_number = 0
        self.metrics_logger: MetricsLogger | None = None
        self.reporter: Reporter | None = None
        # The validation score of the last logged step, if that step was evaluated.
        self._last_score: list[float] | None = None

    def run(self) -> None:
        """Train from the latest checkpoint, or from step 1, to `settings.steps`, and export the final model."""
        settings = self.settings
        with ExitStack() as stack:
            if self.accelerator.is_main_process:
                stack.enter_context(self.run_directory.lock())
            completed_steps = self._set_up()
            signal_handler = stack.enter_context(SignalHandler(self.accelerator, settings.timeout))
            if self.accelerator.is_main_process:
                self.run_directory.initialize()
                self.metrics_logger = stack.enter_context(
                    MetricsLogger(
                        self.run_directory.path, completed_steps, settings.report_to, self.run_directory.settings
                    )
                )
                self.reporter = stack.enter_context(Reporter(completed_steps, settings.steps, self.task.unit))

            self._interval = _LogInterval()
            steps = range(completed_steps + 1, settings.steps + 1)
            requests = (positions for step in steps for positions in self._get_micro_batch_ranges(step))
            batches = self.task.iterate_batches(requests, settings.seed)
            if isinstance(batches, Generator):
                stack.callback(batches.close)  # Terminates the data workers.
            saved_step = completed_steps
            for step in steps:
                self._set_seed(step, self.accelerator.process_index)
                micro_batches = self._load_micro_batches(batches, signal_handler)
                if signal_number := signal_handler.reduce_signal_number():
                    self._save_and_stop(step - 1, saved_step, signal_number)
                self._interval.losses_and_norms.append(self._run_step(step, micro_batches))
                self.ema.update(step)
                if step in settings.adapt or step in settings.extend:
                    self._update_grids(step)
                if self.reporter is not None:
                    self.reporter.advance()

                should_evaluate = self._is_due(step, settings.eval_every)
                should_save = self._is_due(step, settings.checkpoint_every)
                if should_evaluate or should_save or self._is_due(step, settings.log_every):
                    self._log_metrics(step, should_evaluate)
                    if should_save:
                        self._save_checkpoint(step)
                        saved_step = step
                    self._interval = _LogInterval()

            self._export_model()
            self.late_signal_number = signal_handler.reduce_signal_number()
        self.accelerator.wait_for_everyone()

    def use_final_weights(self) -> AbstractContextManager[None]:
        """Return a context in which the model has the exported weights: the best, else the average, else the last."""
        return self.ema.use_weights() if self.best_weights.weights is None else self.best_weights.use_weights()

    # Setup

    def _set_up(self) -> int:
        """Create the components and restore the latest checkpoint, if any. Return the number of completed steps."""
        settings = self.settings
        checkpoint = self._find_checkpoint()
        completed_steps = 0 if checkpoint is None else checkpoint.step
        if completed_steps > settings.steps:
            raise KanzooError(f"The run has already taken {completed_steps} steps: --train.steps cannot be less.")
        if self.accelerator.is_fsdp2 and (settings.adapt or settings.extend or settings.optimizer in SOLVERS):
            raise KanzooError(
                "train.adapt, train.extend, lm and lbfgs need the whole model on each process: launch with DDP."
            )
        if checkpoint is not None:
            checkpoint.load_weights(self.task.model)
        check_grid_schedule(self.task.model, settings, completed_steps)
        configure_task(self.task, settings, self.accelerator)
        self._create_components()
        if checkpoint is not None:
            state = checkpoint.load_state()
            self.ema.load_state_dict(state["selection"])
            self.best_weights.load_state_dict(state["selection"])
            for optimizer, optimizer_state in zip(self.optimizers, state["optimizers"], strict=True):
                load_optimizer_state(optimizer, optimizer_state)
        if self.run_directory.resume is not None:
            logger.info("Resuming after step %d.", completed_steps)
        return completed_steps

    def _find_checkpoint(self) -> Checkpoint | None:
        resumed_run = self.run_directory.resume
        if resumed_run is None:
            return None
        checkpoint = find_latest_checkpoint(resumed_run, self.identity)
        if checkpoint is None and (resumed_run / "model").exists():
            raise KanzooError(
                f"{resumed_run} holds a finished model but no checkpoint, so it cannot be resumed. "
                "To train that model further, give --model.pretrained and a new --out."
            )
        return checkpoint

    def _create_components(self) -> None:
        """Create everything that refers to the task's parameters."""
        task, accelerator = self.task, self.accelerator
        task._no_split_modules = [type(block).__name__ for block in task.get_blocks()]  # type: ignore[assignment]
        self.parallel_task, *self.optimizers = accelerator.prepare(task, *task.create_optimizers(self.settings))
        if accelerator.is_fsdp2:
            torch.distributed.fsdp.register_fsdp_forward_method(task, "compute_validation_sums")
        self.parameters = list(task.parameters())
        self.ema = ExponentialMovingAverage(task.model, self.settings.average)
        self.best_weights = BestWeightsTracker(task.model)

    # One step

    def _set_seed(self, step: int, rank: int) -> None:
        torch.manual_seed(np.random.SeedSequence([self.settings.seed, step, rank]).generate_state(1).item())

    def _get_micro_batch_ranges(self, step: int) -> list[range]:
        """Return the positions in the training stream of each of this process's micro-batches in `step`."""
        batch_size, accumulation = self.settings.batch_size, self.settings.accumulation
        micro_batch_count = self.accelerator.num_processes * accumulation
        first_index = self.accelerator.process_index * accumulation
        boundaries = [
            (step - 1) * batch_size + batch_size * index // micro_batch_count
            for index in range(first_index, first_index + accumulation + 1)
        ]
        return [range(start, stop) for start, stop in pairwise(boundaries)]

    def _load_micro_batches(self, batches: Iterator[Batch], signal_handler: SignalHandler) -> list[Batch]:
        """Load all data of a step before it starts, so that a failed load leaves a state that can be saved."""
        if signal_handler.signal_number:
            return []
        start_time = time.perf_counter()
        try:
            return [next(batches) for _ in range(self.settings.accumulation)]
        except Exception:
            # A signal to the process group can also terminate the data workers, with various errors.
            if not signal_handler.signal_number:
                raise
            return []
        finally:
            self._interval.data_seconds += time.perf_counter() - start_time

    def _run_step(self, step: int, micro_batches: list[Batch]) -> Tensor:
        """Update the weights. Return this process's loss and the gradient norm as a tensor of shape `(2,)`."""
        settings, accelerator = self.settings, self.accelerator
        loss = torch.zeros((), device=accelerator.device)
        if settings.optimizer in SOLVERS:
            micro_batches = [to_device(batch, accelerator.device) for batch in micro_batches]
            solver_loss = self.task.run_solver_step(self.optimizers[0].optimizer, micro_batches, accelerator)
            return loss.new_tensor([solver_loss, 0.0])

        for index, (positions, batch) in enumerate(zip(self._get_micro_batch_ranges(step), micro_batches, strict=True)):
            batch = to_device(batch, accelerator.device)
            # Micro-batches may differ in size, and gradients are averaged over the processes.
            loss_weight = len(positions) * accelerator.num_processes / settings.batch_size
            # Under FSDP, `no_sync` would keep the gradients unsharded.
            skips_sync = index < settings.accumulation - 1 and not accelerator.is_fsdp2
            with accelerator.no_sync(self.parallel_task) if skips_sync else nullcontext():
                with accelerator.autocast():
                    weighted_loss = self.parallel_task(*batch) * loss_weight
                accelerator.backward(weighted_loss)
            loss += weighted_loss.detach()

        gradient_norm = gather_full_tensor(accelerator.clip_grad_norm_(self.parameters, settings.clip or math.inf))
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = settings.get_learning_rate(step) * group["rate_scale"]
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack([loss, gradient_norm.to(loss)])

    def _update_grids(self, step: int) -> None:
        """Apply `settings.adapt` and `settings.extend`, on examples that do not depend on the rank or world size.

        This resets the moving average, the best weights, and the optimizer state of every resized parameter.
        """
        settings = self.settings
        start = (step - 1) * settings.batch_size
        positions = range(start, start + get_grid_sample_size(settings.batch_size, self.task.units_per_example))
        self._set_seed(step, rank=0)
        batch = to_device(next(self.task.iterate_batches([positions], settings.seed)), self.accelerator.device)
        max_change = update_grids(self.task, batch, step in settings.adapt, settings.extend.get(step))

        states = {}
        if settings.optimizer not in SOLVERS:
            for optimizer in self.optimizers:
                states.update(optimizer.state)
        # The old DDP wrapper must remove its hooks before the new one registers any.
        del self.parallel_task
        self.accelerator.free_memory()
        self.task._is_accelerate_prepared = False  # type: ignore[assignment]
        self._create_components()
        for optimizer in self.optimizers:
            for parameter in get_parameters(optimizer):
                if parameter in states:
                    optimizer.state[parameter] = states[parameter]
        logger.info("Changed the grids after step %d; no input's curves moved by over %.2f%%.", step, 100 * max_change)

    # Metrics

    def _is_due(self, step: int, period: int) -> bool:
        return step == self.settings.steps or (period > 0 and step % period == 0)

    def _log_metrics(self, step: int, should_evaluate: bool) -> None:
        """Write a row for the steps since the last one, with validation metrics if `should_evaluate`."""
        row = self._compute_training_metrics(step)
        self._last_score = None
        if should_evaluate:
            metrics, self._last_score = self._evaluate(step)
            row |= {f"val_{name}": value for name, value in metrics.items()}
        if self.metrics_logger is not None:
            self.metrics_logger.write_row(row)
        if self.reporter is not None:
            self.reporter.record(row)

    def _compute_training_metrics(self, step: int) -> MetricsRow:
        history = self.accelerator.reduce(torch.stack(self._interval.losses_and_norms), "mean").tolist()
        seconds = time.perf_counter() - self._interval.start_time
        for history_step, (loss, gradient_norm) in enumerate(history, step - len(history) + 1):
            self._check_finite(math.isfinite(loss), "The loss is", history_step)
            self._check_finite(math.isfinite(gradient_norm), "The gradient is", history_step)
        unit_count = len(history) * self.settings.batch_size * self.task.units_per_example
        mean_loss, mean_gradient_norm = np.mean(history, axis=0).tolist()
        row = {"step": step, "world_size": self.accelerator.num_processes, "loss": mean_loss}
        if self.settings.optimizer not in SOLVERS:
            row |= {"grad_norm": mean_gradient_norm, "learning_rate": self.settings.get_learning_rate(step)}
        return row | {
            f"{self.task.unit}_per_second": unit_count / seconds,
            "data_wait": self._interval.data_seconds / seconds,
            "memory_gb": measure_memory_gb(self.accelerator.device),
        }

    def _evaluate(self, step: int) -> tuple[dict[str, float], list[float]]:
        """Return the validation metrics, and the score by which checkpoints are ranked."""
        with self.ema.use_weights():
            metrics = compute_validation_metrics(self.task, self.accelerator, self.micro_batch_size)
            self._check_finite(math.isfinite(metrics["loss"]), "The validation loss is", step)
            score = self.task.compute_score(metrics)
            if score is not None:
                self.best_weights.update(step, score)
        measure_memory_gb(self.accelerator.device)  # Resets the peak, so that the next row excludes this evaluation.
        return metrics, score or [-metrics["loss"]]

    def _check_finite(self, is_finite: bool, subject: str, step: int) -> None:
        if is_finite:
            return
        checkpoints = list_checkpoints(self.run_directory.path)
        status = f"The last good checkpoint is {checkpoints[-1]}" if checkpoints else "There is no checkpoint yet"
        raise DivergenceError(
            f"{subject} not finite at step {step}, so the run has stopped. {status}. "
            f"Try --resume {self.run_directory.path} with a lower --train.learning_rate."
        )

    # Saving

    def _save_checkpoint(self, step: int) -> None:
        # Every training loss was computed before the last update, so one validation batch checks that update.
        metrics = compute_validation_metrics(self.task, self.accelerator, self.micro_batch_size, max_batches=1)
        self._check_finite(math.isfinite(metrics["loss"]), "The loss is", step)
        are_finite = all(gather_full_tensor(parameter.detach().isfinite().all()) for parameter in self.parameters)
        self._check_finite(are_finite, "The weights are", step)
        state = {
            "optimizers": [optimizer.optimizer.state_dict()["state"] for optimizer in self.optimizers],
            "selection": self.ema.state_dict() | self.best_weights.state_dict(),
        }
        manifest = {"step": step, "score": self._last_score, "identity": self.identity}
        # The frozen parameters of a pretrained model can be loaded from it again.
        is_pretrained = bool(self.run_directory.settings.get("model", {}).get("pretrained"))
        omit_frozen = self.settings.only_functions and is_pretrained
        save_model = partial(self._save_model, weights_step=step, completed_steps=step, omit_frozen=omit_frozen)
        save_checkpoint(self.run_directory.path, self.accelerator, save_model, state, manifest)
        if self.accelerator.is_main_process:
            remove_old_checkpoints(self.run_directory.path, self.settings.keep)

    def _save_and_stop(self, step: int, saved_step: int, signal_number: int) -> NoReturn:
        """Save a checkpoint of `step`, unless that is `saved_step`, and raise `TrainingInterrupted`."""
        if self._interval.losses_and_norms:
            self._log_metrics(step, should_evaluate=False)
        if step > saved_step:
            self._save_checkpoint(step)
        self.accelerator.wait_for_everyone()
        status = f"Saved step {step}" if step else "Stopped before step 1"
        message = f"{status}. Continue with --resume {self.run_directory.path}"
        raise TrainingInterrupted(message if self.accelerator.is_main_process else "", signal_number)

    def _export_model(self) -> None:
        """Write the final weights to `model/` in the run directory, and the task's report."""
        is_main_process = self.accelerator.is_main_process
        weights_step = self.settings.steps
        if self.best_weights.weights is not None:
            weights_step = self.best_weights.step
            logger.info("Keeping the weights of step %d, the best on validation.", weights_step)
        model_directory = self.run_directory.path / "model"
        # An existing directory may also hold the user's files, such as a model card.
        write_directory = update_model_directory if model_directory.exists() else write_directory_atomically
        with self.use_final_weights():
            with write_directory(model_directory) if is_main_process else nullcontext(model_directory) as directory:
                self._save_model(directory, weights_step, self.settings.steps)
            if is_main_process:
                self.task.write_report(self.run_directory.path)

    def _save_model(self, directory: Path, weights_step: int, completed_steps: int, omit_frozen: bool = False) -> None:
        """Write the model from the main process. Every process must call it, to gather sharded weights."""
        state_dict = gather_state_dict(self.task.model, keep_tensors=self.accelerator.is_main_process)
        if self.accelerator.is_main_process:
            progress = {"weights_step": weights_step, "completed_steps": completed_steps}
            model = self.task.model
            if omit_frozen:
                save_partial_weights(model, state_dict or model.state_dict(), directory, progress)  # type: ignore[arg-type]
            else:
                model.save_pretrained(directory, state_dict=state_dict, training_progress=progress)
            self.task.save_preprocessing(directory)
