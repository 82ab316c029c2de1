"""Copies of a model's weights to evaluate and export: their moving average, and the best on the validation split."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import compress
from typing import Any

from torch import Tensor, nn

from kanzoo._compat import foreach_lerp_
from kanzoo.training.distributed import distribute_like, get_local_shard, is_sharded

# The decay is at most `step / (step + _EMA_WARMUP_STEPS)`, so that the random initialization leaves the average early.
_EMA_WARMUP_STEPS = 9


def get_weight_tensors(model: nn.Module) -> list[Tensor]:
    """Return detached views of the floating-point parameters and buffers. Tied weights appear once."""
    return [tensor.detach() for tensor in _list_weights(model)]


def _list_weights(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]


class _ChangingWeights:
    """The weights of a model that training can change: its buffers, and the parameters that are not frozen."""

    def __init__(self, model: nn.Module) -> None:
        self._is_selected = [
            tensor.requires_grad or not isinstance(tensor, nn.Parameter) for tensor in _list_weights(model)
        ]
        self.tensors = list(compress(get_weight_tensors(model), self._is_selected))

    def distribute_saved(self, saved_weights: list[Tensor] | None) -> list[Tensor] | None:
        """Return a saved copy of `tensors`, sharded as they are."""
        if saved_weights is None:
            return None
        # Earlier releases also saved the frozen parameters.
        if len(saved_weights) == len(self._is_selected):
            saved_weights = list(compress(saved_weights, self._is_selected))
        return list(map(distribute_like, saved_weights, self.tensors))


class ExponentialMovingAverage:
    """A moving average of a model's weights. A `decay` of 0 disables it.

    Buffers are included, so that BatchNorm statistics match the averaged parameters.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        self._changing_weights = _ChangingWeights(model)
        self._model_weights = self._changing_weights.tensors
        self.weights = [tensor.clone() for tensor in self._model_weights] if decay else None

    def update(self, step: int) -> None:
        if self.weights is not None:
            decay = min(self.decay, step / (step + _EMA_WARMUP_STEPS))
            foreach_lerp_(_get_local_shards(self.weights), _get_local_shards(self._model_weights), 1 - decay)

    def use_weights(self) -> AbstractContextManager[None]:
        """Return a context in which the model has the averaged weights, if averaging is enabled."""
        return _swap_weights(self._model_weights, self.weights)

    def state_dict(self) -> dict[str, Any]:
        return {"average": self.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the average. If the saved run had none, start it from the model's current weights."""
        if self.weights is not None:
            saved_weights = self._changing_weights.distribute_saved(state["average"])
            _copy_weights(self.weights, saved_weights or self._model_weights)


class BestWeightsTracker:
    """Keeps a copy of a model's weights from the step with the highest score. Scores compare lexicographically."""

    def __init__(self, model: nn.Module) -> None:
        self._changing_weights = _ChangingWeights(model)
        self._model_weights = self._changing_weights.tensors
        self.weights: list[Tensor] | None = None
        self.step = 0
        self.score = [-math.inf]

    def update(self, step: int, score: list[float]) -> None:
        """Copy the model's current weights if `score` is the highest so far."""
        if score > self.score:
            self.step = step
            self.score = score
            self.weights = [
                tensor.clone() if is_sharded(tensor) else tensor.to("cpu", copy=True) for tensor in self._model_weights
            ]

    def use_weights(self) -> AbstractContextManager[None]:
        """Return a context in which the model has the best weights, if any were recorded."""
        return _swap_weights(self._model_weights, self.weights)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.weights, "best_step": self.step, "best_score": self.score}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weights = self._changing_weights.distribute_saved(state["best"])
        self.step = state["best_step"]
        self.score = state["best_score"]


@contextmanager
def _swap_weights(model_weights: list[Tensor], replacements: list[Tensor] | None) -> Iterator[None]:
    if replacements is None:
        yield
        return
    originals = [tensor.clone() for tensor in model_weights]
    _copy_weights(model_weights, replacements)
    try:
        yield
    finally:
        _copy_weights(model_weights, originals)


def _copy_weights(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        get_local_shard(target).copy_(get_local_shard(source))


def _get_local_shards(tensors: list[Tensor]) -> list[Tensor]:
    return [get_local_shard(tensor) for tensor in tensors]
