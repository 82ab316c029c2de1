"""`kanzoo plot MODEL`: plots the network of a `KAN`, or the strongest edge functions in one layer of any model."""

from collections.abc import Callable
from pathlib import Path

import torch
from jsonargparse import Namespace
from torch import Tensor
from transformers import PreTrainedModel

from kanzoo.cli.data_options import add_data_arguments, create_evaluator, create_table_source
from kanzoo.cli.parser import MODEL_HELP, Parser, check_new_image_file
from kanzoo.errors import KanzooError
from kanzoo.files import create_file_atomically
from kanzoo.models.kan import KAN
from kanzoo.models.zoo import from_pretrained, locate
from kanzoo.science.estimators.predictor import TABLE_FILE, TablePredictor, encode_table
from kanzoo.science.plots import can_plot_network, create_default_samples, plot_network, plot_strongest
from kanzoo.science.scores import find_scored_layers
from kanzoo.tasks.tables import parse_model_features

_RANDOM_SAMPLE_COUNT = 512

# Runs the model on one batch, so that hooks can record the inputs of its layers.
_ForwardCall = Callable[[object], object]


def main(arguments: list[str]) -> None:
    parser = Parser(
        prog="kanzoo plot", description="Plots learned functions, with histograms of their inputs if data is given."
    )
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("--layer", help="The index, from 0, or the name of a KAN layer. By default the first.")
    parser.add_argument("--count", type=int, default=12, help="The number of strongest edge functions to plot.")
    parser.add_argument("--out", default="plot.png", help="A new .png, .pdf or .svg file.")
    add_data_arguments(parser)
    options = parser.parse_args(arguments)
    output_path = Path(options.out)
    check_new_image_file("--out", output_path)

    model = from_pretrained(options.model, dtype=torch.float32)
    layer_names = list(find_scored_layers(model))
    layer_names_by_index = {str(index): name for index, name in enumerate(layer_names)}
    layer_name = layer_names_by_index.get(options.layer, options.layer)
    has_data = options.data.path is not None
    inputs: Tensor | _ForwardCall | None = None
    input_names = None
    if isinstance(model, KAN):
        inputs, input_names = _create_kan_inputs(model, options)
    elif has_data:
        inputs = _create_forward_call(model, options)

    if isinstance(model, KAN) and layer_name is None and can_plot_network(model):
        assert isinstance(inputs, Tensor)
        figure = plot_network(model, inputs, input_names)
        subject = "the network"
    else:
        figure = plot_strongest(model, inputs, layer_name, options.count, histograms=has_data)
        subject = f"{layer_name or layer_names[0]}, one of {len(layer_names)} KAN layers,"
    with create_file_atomically(output_path) as temporary_path:
        figure.savefig(temporary_path, dpi=110)
    print(f"Drew {subject} in {options.out}.")


def _create_forward_call(model: PreTrainedModel, options: Namespace) -> _ForwardCall:
    """Return a function that runs `model` on the first batch of the data in `options`."""
    evaluator, batch_size = create_evaluator(model, options)
    batch = next(evaluator.iterate_batches([range(min(len(evaluator), batch_size))]))
    return lambda _: [evaluator.compute_sums(batch)]


def _create_kan_inputs(model: PreTrainedModel, options: Namespace) -> tuple[Tensor, list[str] | None]:
    """Return input samples of shape `(rows, in_features)`, and the input names if the model was fitted to a table."""
    table_path = options.data.path
    if not Path(locate(options.model), TABLE_FILE).is_file():
        if table_path is not None:
            raise KanzooError("This KAN was not saved with its table's columns: leave out --data.path.")
        return _create_default_inputs(model), None
    predictor = TablePredictor.load(options.model)
    if table_path is None:
        # Encoded columns lie in [-1, 1].
        shape = (_RANDOM_SAMPLE_COUNT, model.layers[0].edges.in_features)
        inputs = 2 * torch.rand(shape, generator=torch.Generator().manual_seed(0)) - 1
    else:
        source = create_table_source(options)
        features = parse_model_features(predictor, source.read_cells(table_path), table_path, source)
        inputs = encode_table(predictor.columns, features)
    return inputs, predictor.get_input_names()


def _create_default_inputs(model: PreTrainedModel) -> Tensor:
    """Return the first layer's default samples, with zeros in the columns of pruned inputs."""
    samples = create_default_samples(model.layers[0].edges)
    if model.config.kept_inputs is None:
        return samples
    inputs = samples.new_zeros(len(samples), model.config.in_features)
    return inputs.index_copy(1, torch.tensor(model.config.kept_inputs), samples)
