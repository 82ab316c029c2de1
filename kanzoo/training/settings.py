"""The settings of the training loop."""

import math
from dataclasses import dataclass, field
from fractions import Fraction

from kanzoo.errors import KanzooError, check_choice, check_fraction, check_int, check_number

_DEFAULT_LEARNING_RATES = {"muon": 5e-3, "adamw": 1.5e-3, "lm": 1.0, "lbfgs": 1.0}
# Full-batch optimizers, which choose their own step size.
SOLVERS = ("lm", "lbfgs")
_MAX_EPOCHS = 10**9


@dataclass
class TrainSettings:
    """The training settings.

    Args:
        steps: The number of optimizer steps (`max_steps`).
        epochs: The number of passes over the training set (`num_train_epochs`), which may be fractional. It replaces
            steps, and the run records the resulting steps.
        batch_size: The number of examples per step, summed over all processes (`global_batch_size`).
        accumulation: The number of micro-batches per process and step (`gradient_accumulation_steps`).
            A higher value needs less memory.
        optimizer: muon (Muon for weight matrices, AdamW for the other parameters) or adamw. For pde also lm
            (Levenberg-Marquardt) or lbfgs.
        learning_rate: The peak learning rate (`lr`). By default 5e-3 with muon and 1.5e-3 with adamw; for a
            pretrained model 1e-4, or 1e-3 with only_functions.
        function_rate: The learning rate multiplier for the coefficients of shared functions, which must grow to
            the scale of the activations.
        weight_decay: The weight decay of weight matrices and embeddings.
        warmup: The fraction of steps over which the learning rate rises from zero (`warmup_ratio`, that is
            `warmup_steps` divided by steps).
        decay: The final fraction of steps over which the learning rate falls linearly to zero.
        clip: The maximum gradient norm (`max_grad_norm`). 0 disables gradient clipping.
        average: The decay of an exponential moving average of the weights (`ema_decay`), which is then evaluated
            and saved instead of the trained weights. 0 disables it.
        seed: The random seed for the initial weights, the data order and dropout.
        precision: The compute precision (`mixed_precision`): fp32, bf16, fp8 (bf16, with wide KAN layers in FP8),
            or auto, which is bf16 on a GPU that supports it.
        compile: Whether to compile the blocks and the loss (`torch_compile`). By default only on a GPU.
        threads: The number of CPU threads per process (`num_threads`). By default the cores are divided among
            the processes.
        log_every: The number of steps between rows of metrics.jsonl (`logging_steps`).
        eval_every: The number of steps between evaluations (`eval_steps`). 0 evaluates only at the end.
        checkpoint_every: The number of steps between checkpoints (`save_steps`). 0 saves only at the end.
        keep: The number of most recent checkpoints to keep (`save_total_limit`), in addition to the one with the
            best validation score.
        adapt: The steps after which spline knots are adapted to the distribution of their inputs, as in [100, 300].
        extend: The steps after which the basis is enlarged, each with its new grid_size (or degree, for a basis
            without a grid), as in {200: 8, 400: 16}.
        only_functions: Whether to freeze all parameters except those of the KAN layers and a classifier's head.
        recompute: Whether a transformer saves only each block's input and recomputes its activations in the
            backward pass (`gradient_checkpointing`, `activation_checkpointing`).
        timeout: The timeout of collective operations during training, in seconds (`ddp_timeout`).
        report_to: The experiment trackers that receive the metrics, as in [tensorboard, wandb]. [] writes only
            metrics.jsonl.
    """

    steps: int = 500
    batch_size: int = 12
    accumulation: int = 1
    optimizer: str = "muon"
    learning_rate: float | None = None
    function_rate: float = 3.0
    weight_decay: float = 0.1
    warmup: float = 0.02
    decay: float = 0.7
    clip: float = 1.0
    average: float = 0.0
    seed: int = 0
    precision: str = "auto"
    compile: bool | None = None
    threads: int | None = None
    log_every: int = 10
    eval_every: int = 250
    checkpoint_every: int = 250
    keep: int = 2
    adapt: list[int] = field(default_factory=list)
    extend: dict[int, int] = field(default_factory=dict)
    only_functions: bool = False
    recompute: bool = False
    timeout: int = 1800
    report_to: list[str] = field(default_factory=lambda: ["tensorboard"])
    epochs: float | None = None

    def check(self) -> None:
        for name in ("steps", "batch_size", "accumulation", "log_every", "keep", "timeout"):
            check_int(f"train.{name}", getattr(self, name))
        for step in (*self.adapt, *self.extend):
            check_int("Each step in train.adapt and train.extend", step)
        for name in ("seed", "eval_every", "checkpoint_every"):
            check_int(f"train.{name}", getattr(self, name), 0, 2**32 - 1)
        for name in ("warmup", "decay", "average"):
            check_fraction(f"train.{name}", getattr(self, name))
        for name in ("weight_decay", "clip"):
            if getattr(self, name) != 0:
                check_number(f"train.{name}", getattr(self, name), 0)
        check_number("train.function_rate", self.function_rate, 0)
        if self.epochs is not None:
            check_number("train.epochs", self.epochs, 0, _MAX_EPOCHS)
        if self.threads is not None:
            check_int("train.threads", self.threads, 1, 4096)
        check_choice("optimizer", self.optimizer, _DEFAULT_LEARNING_RATES)
        check_choice("precision", self.precision, ("auto", "bf16", "fp32", "fp8"))
        check_number("train.learning_rate", self.get_peak_learning_rate(), 0)

    def count_examples(self) -> int | None:
        """Return the number of examples that the run trains on, or `None` while `epochs` is unresolved."""
        return self.steps * self.batch_size if self.epochs is None else None

    def resolve_epochs(self, example_count: int) -> None:
        """Replace `epochs` by the fewest `steps` that cover that many passes over `example_count` examples."""
        if self.epochs is not None:
            self.steps = math.ceil(Fraction(str(self.epochs)) * example_count / self.batch_size)
            self.epochs = None

    def get_peak_learning_rate(self) -> float:
        return _DEFAULT_LEARNING_RATES[self.optimizer] if self.learning_rate is None else self.learning_rate

    def get_learning_rate(self, step: int) -> float:
        """Return the warmup-stable-decay schedule's rate, which is positive for every `step` from 1 to `steps`."""
        warmup_factor = step / max(1.0, self.warmup * self.steps)
        decay_factor = (self.steps + 1 - step) / max(1.0, self.decay * self.steps)
        return self.get_peak_learning_rate() * min(1.0, warmup_factor, decay_factor)

    def get_micro_batch_size(self, world_size: int) -> int:
        """Return the number of examples in the largest micro-batch of a step on `world_size` processes."""
        micro_batch_count = world_size * self.accumulation
        if self.batch_size < micro_batch_count:
            raise KanzooError(
                f"train.batch_size is {self.batch_size}, too few for {world_size} process(es) with accumulation "
                f"{self.accumulation}. It counts examples over all processes: make it at least {micro_batch_count}."
            )
        return (self.batch_size + micro_batch_count - 1) // micro_batch_count
