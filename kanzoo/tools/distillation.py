"""Replaces a transformer's feed-forward blocks with `dense` KAN blocks that are trained to match their outputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import PreTrainedModel

from kanzoo.errors import KanzooError, check_int
from kanzoo.layers.activation import KANActivation
from kanzoo.layers.feedforward import FeedForward, FeedForwardFactory
from kanzoo.layers.float64 import get_float64_device
from kanzoo.layers.least_squares import evaluate_basis_features
from kanzoo.layers.linear import KANLinear
from kanzoo.layers.replacements import install_replacement
from kanzoo.models.kanified import KanifiedModel
from kanzoo.models.transformer import TransformerConfig
from kanzoo.tools.hooks import call_model, register_forward_hooks

Batch = Tensor | np.ndarray | Mapping[str, Tensor] | Callable[[nn.Module], object]

_BATCH_SIZE = 512
_LEARNING_RATE = 1e-3
_WARMUP_STEPS = 20
_MIN_TOKEN_COUNT = 20
_MAX_WHITENING_ROWS = 2048
_WHITENING_DAMPING = 0.1


def distil(
    model: PreTrainedModel, batches: Iterable[Batch], blocks: Sequence[int], steps: int = 500
) -> dict[int, float]:
    """Replace feed-forward blocks, in place, with `dense` KAN blocks that are trained to match their outputs.

    Each new block has the default budget of about `8 * hidden_size**2` parameters. The model's outputs change.

    Args:
        model: A `KANGPTForCausalLM`, a `KANViTForImageClassification`, or a transformers model that `kanify`
            returned and whose blocks each have an `mlp`.
        batches: The model inputs on which to record the blocks' inputs and outputs. Each is the main input, such as
            token ids of shape `(batch, tokens)`, a mapping of keyword arguments, or a function that calls the model.
        blocks: The indices of the transformer blocks to replace.
        steps: The number of optimizer steps for each block.

    Returns:
        For each index in `blocks`, the median relative error of the new block on the last 10% of the tokens, which are
        held out from training.
    """
    has_block_kinds = isinstance(getattr(model, "config", None), TransformerConfig)
    if not has_block_kinds and not isinstance(model, KanifiedModel):
        raise KanzooError(f"distil takes a KAN GPT or ViT, not a {type(model).__name__}: kanify it first.")
    check_int("steps", steps)
    transformer_blocks = getattr(model.base_model, "blocks", [])
    if not transformer_blocks or not all(hasattr(block, "mlp") for block in transformer_blocks):
        raise KanzooError(f"distil replaces the `mlp` of a transformer block, and a {type(model).__name__} has none.")
    for index in blocks:
        check_int("Each block index", index, 0, len(transformer_blocks) - 1)
    teachers = {str(index): transformer_blocks[index].mlp for index in blocks}
    errors = {}
    for name, chunks in _record_activations(model, batches, teachers).items():
        token_count = sum(chunk.shape[1] for chunk in chunks)
        if token_count < _MIN_TOKEN_COUNT:
            raise KanzooError(
                f"There is too little data to distil on: {token_count} tokens. Pass at least {_MIN_TOKEN_COUNT}."
            )
        index = int(name)
        inputs, targets = torch.cat(chunks, dim=1).float()
        student = (
            model.config.build_feed_forward("dense") if has_block_kinds else _build_student(teachers[name], inputs)
        )
        errors[index] = _train_student(student.to(model.device).eval(), inputs, targets, steps)
        student.to(model.dtype).train(model.training)
        if has_block_kinds:
            transformer_blocks[index].mlp = student
            block_kinds = model.config.get_block_kinds()
            model.config.ffn = [*block_kinds[:index], "dense", *block_kinds[index + 1 :]]
            model.config.resolve_fields()
        else:
            install_replacement(transformer_blocks[index], "mlp", student, "dense")
    model.update_config_from_layers()
    return errors


def _build_student(teacher: nn.Module, inputs: Tensor) -> FeedForward:
    """Return a `dense` block with the basis of the converted `teacher`, and with biases if that has any."""
    layer = next((module for module in teacher.modules() if isinstance(module, KANActivation | KANLinear)), None)
    basis, options = ("bspline", {}) if layer is None else (layer.basis_name, layer.get_options())
    has_bias = any(name.endswith("bias") for name, _ in teacher.named_parameters())
    factory = FeedForwardFactory(inputs.shape[1], basis, options, bias=has_bias)
    return factory.build_block("dense", factory.find_matching_hidden_size("dense"))


@torch.no_grad()
def _record_activations(
    model: nn.Module, batches: Iterable[Batch], modules: Mapping[str, nn.Module]
) -> dict[str, list[Tensor]]:
    """Return, for each module, the stacked input and output of each call, of shape `(2, tokens, hidden_size)`."""
    activations: dict[str, list[Tensor]] = {name: [] for name in modules}

    def record_call(name: str, inputs: Tensor, outputs: Tensor) -> None:
        if not isinstance(outputs, Tensor) or outputs.shape != inputs.shape:
            raise KanzooError(
                f"distil needs an `mlp` that returns one tensor of its input's shape, unlike block {name}."
            )
        activations[name].append(torch.stack([inputs, outputs]).flatten(1, -2))

    with register_forward_hooks(modules, record_call):
        for batch in batches:
            call_model(model, batch)
    return activations


class _WhiteningParametrization(nn.Module):
    """Parametrizes a `KANLinear` weight in coordinates where the basis features of each input are uncorrelated.

    The inputs of a pretrained block may cover only a small part of the grid range. The basis features are then nearly
    collinear, and Adam converges slowly.
    """

    transform: Tensor

    def __init__(self, layer: KANLinear, inputs: Tensor) -> None:
        super().__init__()
        device = get_float64_device(inputs.device)
        knots = None if layer.knots is None else layer.knots.to(device)
        features = evaluate_basis_features(layer.basis, knots, inputs.to(device).double())
        eigenvalues, eigenvectors = torch.linalg.eigh(features.mT @ features / len(inputs))
        # Damping, relative to the second largest eigenvalue, keeps the smallest components from fitting noise.
        eigenvalues = eigenvalues + _WHITENING_DAMPING * eigenvalues[:, -2:-1] + 1e-12
        # The largest component is nearly a constant function, which every input contributes.
        eigenvalues[:, -1] *= layer.in_features
        self.register_buffer("transform", (eigenvectors * eigenvalues.rsqrt()[:, None]).to(inputs))

    def forward(self, weight: Tensor) -> Tensor:
        in_features = len(self.transform)
        return torch.einsum("ikj,oji->oki", self.transform, weight.unflatten(1, (-1, in_features))).flatten(1)


@torch.no_grad()
def _register_whitening(student: FeedForward, inputs: Tensor) -> None:
    """Whiten both layers of `student`, and initialize the first randomly in the whitened coordinates."""
    up, down = student.up, student.down
    # Wavelet layers have no basis features.
    if not (isinstance(up, KANLinear) and isinstance(down, KANLinear)):
        return
    parametrize.register_parametrization(up, "weight", _WhiteningParametrization(up, inputs))
    up.get_parameter("parametrizations.weight.original").normal_(std=up.weight.shape[1] ** -0.5)
    parametrize.register_parametrization(down, "weight", _WhiteningParametrization(down, student.between(up(inputs))))


@torch.enable_grad()
def _train_student(student: FeedForward, inputs: Tensor, targets: Tensor, steps: int) -> float:
    """Train `student` on the first 90% of the rows, and return its median relative error on the others."""
    # The split is contiguous, not random, because neighboring tokens and patches are correlated.
    train_count = len(inputs) * 9 // 10
    # A median, because a few rows of a pretrained model's activations are extreme outliers.
    target_scale = targets[:train_count].square().mean(1).median().sqrt().clamp(min=1e-12)
    for parameter in student.down.parameters():
        nn.init.zeros_(parameter)
    stride = train_count // _MAX_WHITENING_ROWS + 1
    _register_whitening(student, inputs[:train_count:stride])

    generator = torch.Generator().manual_seed(0)
    optimizer = torch.optim.Adam(student.parameters(), fused=True)
    for step in range(steps):
        rows = torch.randint(train_count, (_BATCH_SIZE,), generator=generator)
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min((step + 1) / _WARMUP_STEPS, 1 - step / steps)
        nn.functional.smooth_l1_loss(student(inputs[rows]), targets[rows] / target_scale).backward()
        optimizer.step()
        optimizer.zero_grad()
    for layer in (student.up, student.down):
        if parametrize.is_parametrized(layer):
            parametrize.remove_parametrizations(layer, "weight")

    with torch.no_grad():
        for name, parameter in student.down.named_parameters():
            if name in ("weight", "bias"):
                parameter.mul_(target_scale)
        held_out_targets = targets[train_count:]
        error_norms = (student(inputs[train_count:]) - held_out_targets).norm(dim=1)
        # The outliers would dominate a mean, and fitting them worsens the other rows and the model's loss.
        return (error_norms / held_out_targets.norm(dim=1).clamp(min=1e-30)).median().item()
