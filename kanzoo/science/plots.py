"""Plots of edge functions. Each returns a matplotlib `Figure`, and user-supplied names are not parsed as math text."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from torch import Tensor, nn

from kanzoo.errors import KanzooError, check_int
from kanzoo.layers.activation import KANActivation
from kanzoo.layers.base import FunctionLayer
from kanzoo.layers.conv import KANConvNd
from kanzoo.layers.stack import StackLayer
from kanzoo.models.kan import KAN
from kanzoo.ops.precision import to_compute_dtype
from kanzoo.science.edges import Edge, compute_layer_inputs, find_layer, sample_edge, sample_layer
from kanzoo.science.layer_types import ScoredLayer, get_spline_basis, get_stack_layers
from kanzoo.science.scores import compute_function_stds, edge_scores, get_function_evaluator, get_function_layer
from kanzoo.tools.hooks import ModelInputs

MAX_PLOTTED_EDGE_COUNT = 64
MAX_TITLE_LENGTH = 100
_MAX_NODE_LABEL_LENGTH = 24
_MAX_SCATTER_POINT_COUNT = 5000
_MAX_PANEL_COLUMN_COUNT = 4
_POINTS_PER_FUNCTION = 200
_DEFAULT_SAMPLE_COUNT = 512
_HISTOGRAM_BIN_COUNT = 30
# The layout of `plot_network`, in inches: the horizontal distance between edge insets, and the side of an inset.
_INSET_SPACING = 0.95
_INSET_SIZE = 0.72


def can_plot_network(model: KAN) -> bool:
    return all(layer.get_active_edges().sum() <= MAX_PLOTTED_EDGE_COUNT for layer in get_stack_layers(model))


@torch.no_grad()
def plot_network(
    model: KAN, x: ArrayLike, names: Sequence[str] | None = None, outputs: Sequence[str] | None = None
) -> Figure:
    """Plot a `KAN` as a graph with the inputs at the bottom, and each edge function in an inset on its edge.

    The opacity of an edge increases with its score from `edge_scores`. Symbolic edges are red.

    Args:
        model: A `KAN` with at most 64 active edges per layer.
        x: Sample inputs of shape `(rows, inputs)`. They determine the plotted ranges and the scores.
        names: A label for each column of `x`. The default is `x1`, `x2` and so on.
        outputs: A label for each output. By default the outputs have none.

    Returns:
        The matplotlib figure.
    """
    layer_inputs = compute_layer_inputs(model, x)
    layer_scores = list(edge_scores(model, x).values())
    if not can_plot_network(model):
        raise KanzooError(
            f"plot_network supports at most {MAX_PLOTTED_EDGE_COUNT} edges per layer: call prune first, or use "
            "plot_strongest."
        )
    layers = get_stack_layers(model)
    max_edge_count = max(int(layer.get_active_edges().sum()) for layer in layers)
    figure_width = _INSET_SPACING * max(max_edge_count, 4)
    layer_height = 2.0 + max_edge_count / 12
    graph_height = layer_height * len(layers)
    figure = Figure(figsize=(figure_width, graph_height + 1.0))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, figure_width), ylim=(-0.5, graph_height + 0.5))
    axes.axis("off")
    for index, layer in enumerate(layers):
        _draw_layer(axes, layer, layer_inputs[index], layer_scores[index], index, figure_width, layer_height)

    kept_columns = model.config.kept_inputs or range(layer_inputs[0].shape[1])
    input_labels = [f"x{column + 1}" if names is None else str(names[column]) for column in kept_columns]
    for labels, label_y in ((input_labels, -0.2), (outputs or (), graph_height + 0.3)):
        for label_x, label in zip(_compute_x_positions(len(labels), figure_width), labels, strict=True):
            axes.text(label_x, label_y, label[:_MAX_NODE_LABEL_LENGTH], ha="center", va="center", parse_math=False)
    return figure


def plot_edge(model: nn.Module, x: ModelInputs, edge: Edge) -> Figure:
    """Plot one edge function over the histogram of its input. A `KANActivation` also shows its initial activation.

    Args:
        model: A module that contains KAN layers.
        x: A batch for `model`, or a dict of its keyword arguments. For a `KAN`, its shape is `(rows, inputs)`.
        edge: `(layer, input, output)`, where `layer` is the index or the module name of a KAN layer. Function `i` of
            a `KANActivation` is `(layer, i, 0)`.

    Returns:
        The matplotlib figure.
    """
    name, layer, samples = sample_edge(model, x, edge)
    index_or_name, input_index, output_index = edge
    title = f"layer {index_or_name}" if isinstance(model, KAN) else name
    return _plot_functions(layer, samples, [(output_index, input_index)], title, show_histograms=True)


def plot_strongest(
    model: nn.Module,
    inputs: ModelInputs | None = None,
    layer: str | None = None,
    count: int = 12,
    histograms: bool = True,
) -> Figure:
    """Plot the edge functions of one layer that have the largest standard deviations.

    For a `KANActivation`, plot the functions that differ most from the initial activation, which is dashed.

    Args:
        model: A module that contains KAN layers.
        inputs: A batch for `model`, or a dict of its keyword arguments. By default the layer's inputs are sampled
            uniformly over its knots, or from a standard normal distribution if it holds no knots.
        layer: The module name of the layer. The default is the first KAN layer.
        count: The maximum number of functions to plot, from 1 to 64.
        histograms: Whether to plot each function over the histogram of its input. It requires `inputs`.

    Returns:
        The matplotlib figure, with one panel per function.
    """
    check_int("count", count, 1, MAX_PLOTTED_EDGE_COUNT)
    layer_name, module = find_layer(model, 0 if layer is None else layer)
    if inputs is None:
        samples = create_default_samples(get_function_layer(module))
    else:
        samples = sample_layer(model, inputs, layer_name).samples
    if isinstance(module, KANActivation):
        magnitudes = _compute_activation_changes(module, samples)[None]
    else:
        magnitudes = compute_function_stds(module, samples)
    flat_indices = magnitudes.flatten().topk(min(count, magnitudes.numel())).indices
    index_pairs = torch.stack(torch.unravel_index(flat_indices, magnitudes.shape), dim=1).tolist()
    return _plot_functions(module, samples, index_pairs, layer_name, show_histograms=histograms and inputs is not None)


def plot_predictions(target: pd.Series, predictions: Mapping[str, np.ndarray]) -> Figure:
    """Plot each model's predictions against `target` in its own panel, for at most 5,000 of the rows."""
    figure, panels = create_panels(len(predictions), f"Held-out {target.name}"[:MAX_TITLE_LENGTH])
    stride = len(target) // _MAX_SCATTER_POINT_COUNT + 1
    target_range = [target.min(), target.max()]
    for axes, (model_name, predicted) in zip(panels, predictions.items(), strict=True):
        axes.plot(target_range, target_range, color="0.7")
        axes.plot(target.to_numpy()[::stride], predicted[::stride], ".", markersize=3)
        axes.set(title=model_name, xlabel="actual", ylabel="predicted")
    return figure


def create_default_samples(layer: FunctionLayer) -> Tensor:
    """Return `(512, inputs)` samples: uniform over the layer's knots if it holds any, otherwise standard normal."""
    parameter = next(layer.parameters())
    generator = torch.Generator().manual_seed(0)
    input_count = layer.groups if isinstance(layer, KANActivation) else cast(int, layer.in_features)
    shape = _DEFAULT_SAMPLE_COUNT, input_count
    knots = getattr(layer, "knots", None)
    if knots is None:
        return torch.randn(shape, generator=generator).to(parameter)
    degree = get_spline_basis(layer).degree
    low, high = knots[:, [degree, -degree - 1]].T.to(parameter)
    return torch.lerp(low, high, torch.rand(shape, generator=generator).to(parameter))


def create_panels(panel_count: int, title: str = "") -> tuple[Figure, list[Axes]]:
    column_count = min(panel_count, _MAX_PANEL_COLUMN_COUNT)
    row_count = math.ceil(panel_count / column_count)
    figure = Figure(figsize=(max(3.0 * column_count, 4.5), 2.4 * row_count + 0.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]


def add_histogram(axes: Axes, samples: Sequence[float] | np.ndarray) -> None:
    """Draw a histogram of `samples` behind the bottom third of `axes`."""
    histogram_axes = axes.twinx()
    # Explicit bin edges also work for a constant that is too large for NumPy to widen into a range.
    bin_edges = np.linspace(min(samples, default=0), max(samples, default=0), _HISTOGRAM_BIN_COUNT + 1, dtype=float)
    bin_counts, _, _ = histogram_axes.hist(samples, bins=bin_edges.tolist(), color="0.85")
    histogram_axes.set(yticks=[], ylim=(0, 3 * np.max(bin_counts)), zorder=axes.get_zorder() - 1)
    axes.patch.set_visible(False)


def _draw_layer(
    axes: Axes,
    layer: StackLayer,
    samples: Tensor,
    scores: Tensor,
    layer_index: int,
    figure_width: float,
    layer_height: float,
) -> None:
    """Draw the active edges and the output nodes of one layer of `plot_network`."""
    active_edges = layer.get_active_edges().T.nonzero().tolist()
    node_indices = layer.get_node_indices()
    function_names = {(output, source): str(name) for output, source, name in layer.get_spec().symbolic}
    points = _create_plot_points(samples)
    values = layer.evaluate_edges(points).cpu()

    input_xs = _compute_x_positions(samples.shape[1], figure_width)
    inset_xs = _compute_x_positions(len(active_edges), figure_width)
    factor_xs = _compute_x_positions(len(node_indices), figure_width)
    node_xs = _compute_x_positions(node_indices[-1] + 1, figure_width)
    input_y = layer_height * layer_index
    inset_center_y = layer_height * (layer_index + 0.45)
    inset_bottom_y = inset_center_y - _INSET_SIZE / 2
    inset_top_y = inset_center_y + _INSET_SIZE / 2
    factor_y = input_y + 0.86 * layer_height
    node_y = input_y + layer_height

    for inset_x, (input_index, output_index) in zip(inset_xs, active_edges, strict=True):
        function_name = function_names.get((output_index, input_index), "")
        relative_score = float(scores[output_index, input_index] / scores.max().clamp(min=1e-30))
        style: dict[str, Any] = {"color": "C3" if function_name else "black", "alpha": 0.1 + 0.9 * relative_score**0.5}
        lower_path = [(input_xs[input_index], input_y), (inset_x, inset_bottom_y)]
        upper_path = [(inset_x, inset_top_y), (node_xs[node_indices[output_index]], node_y)]
        if layer.products:
            # The edges of each factor join before they reach the multiplication node.
            upper_path.insert(1, (factor_xs[output_index], factor_y))
        for path in (lower_path, upper_path):
            axes.plot(*zip(*path, strict=True), linewidth=1.2, **style)
        inset_bounds = inset_x - _INSET_SIZE / 2, inset_bottom_y, _INSET_SIZE, _INSET_SIZE
        inset = axes.inset_axes(inset_bounds, transform=axes.transData)
        inset.plot(points[:, input_index].cpu(), values[:, output_index, input_index], linewidth=1.5, **style)
        inset.set(xticks=[], yticks=[])
        inset.text(0.04, 0.96, function_name, va="top", size=7, transform=inset.transAxes, color="C3")
        for spine in inset.spines.values():
            spine.set_alpha(style["alpha"])
    for node_index, node_x in enumerate(node_xs):
        symbol = "+" if node_index < layer.sums else "\N{MULTIPLICATION SIGN}"
        axes.text(node_x, node_y, symbol, ha="center", va="center", bbox={"boxstyle": "circle", "fc": "w"})


def _compute_x_positions(item_count: int, figure_width: float) -> list[float]:
    return [figure_width * (index + 0.5) / item_count for index in range(item_count)]


@torch.no_grad()
def _plot_functions(
    layer: ScoredLayer, samples: Tensor, index_pairs: Sequence[Sequence[int]], title: str, show_histograms: bool
) -> Figure:
    """Plot a panel for each `(function index, input index)` in `index_pairs`."""
    figure, panels = create_panels(len(index_pairs), title)
    points = _create_plot_points(samples)
    evaluate_functions = get_function_evaluator(layer)
    for axes, (function_index, input_index) in zip(panels, index_pairs, strict=True):
        values = evaluate_functions(points, slice(function_index, function_index + 1))[:, 0, input_index]
        axes.plot(points[:, input_index].cpu(), values.cpu(), label="learned")
        if isinstance(layer, KANActivation):
            initial_values = layer.evaluate_initial_activation(points[:, input_index])
            axes.plot(points[:, input_index].cpu(), initial_values.cpu(), "--", color="0.3", lw=1, label="initial")
        axes.set_title(_format_panel_title(layer, function_index, input_index), size=9)
        if show_histograms:
            add_histogram(axes, samples[:, input_index].float().cpu().numpy())
    if isinstance(layer, KANActivation):
        panels[0].legend(fontsize=8)
    return figure


@torch.no_grad()
def _compute_activation_changes(layer: KANActivation, samples: Tensor) -> Tensor:
    """Return the RMS difference of each function from the initial activation over `samples`, as `(groups,)`."""
    samples = to_compute_dtype(samples)
    differences = layer.evaluate_functions(samples)[:, 0] - layer.evaluate_initial_activation(samples)
    return differences.square().mean(0).sqrt()


def _format_panel_title(layer: ScoredLayer, function_index: int, input_index: int) -> str:
    if isinstance(layer, KANActivation):
        return f"function {input_index}"
    if isinstance(layer, KANConvNd):
        output_channels = layer.expand_to_functions(torch.arange(layer.out_channels))
        tap_count = len(output_channels) * layer.groups // layer.out_channels
        output_channel = int(output_channels[function_index, input_index])
        return f"channel {input_index} to {output_channel}, tap {function_index % tap_count}"
    return f"input {input_index} to output {function_index}"


def _create_plot_points(samples: Tensor) -> Tensor:
    """Return `(200, inputs)` equally spaced points over the range of each column of `samples`."""
    low, high = samples.to(torch.promote_types(samples.dtype, torch.float32)).aminmax(dim=0)
    return torch.lerp(low, high, torch.linspace(0, 1, _POINTS_PER_FUNCTION).to(low)[:, None])
