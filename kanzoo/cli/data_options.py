"""The `--data.*` options of the commands that run a saved model, and the evaluator that they select."""

from dataclasses import dataclass, fields

from jsonargparse import Namespace
from transformers import PreTrainedModel

from kanzoo.cli.parser import Parser
from kanzoo.data.images.examples import load_image_examples
from kanzoo.data.images.sources import ImageSource
from kanzoo.data.series.source import SeriesSource
from kanzoo.data.splits import ALL_SPLIT, select_evaluation_split
from kanzoo.data.tables.source import TableSource
from kanzoo.data.text.conversation_corpus import tokenize_conversations
from kanzoo.data.text.corpus import TextSource, load_split
from kanzoo.errors import KanzooError
from kanzoo.tasks.classification import ClassificationEvaluator, load_processor_and_classes
from kanzoo.tasks.conversation import ConversationEvaluator
from kanzoo.tasks.forecasting import ForecastEvaluator, read_model_series
from kanzoo.tasks.language import LanguageEvaluator
from kanzoo.tasks.language_models import load_model_tokenizer, resolve_context
from kanzoo.training.task import Evaluator

# These determine the default batch sizes.
_TOKENS_PER_BATCH = 2048
_PIXELS_PER_BATCH = 2**17
_SERIES_PER_BATCH = 2048

_IMAGE_WORKER_COUNT = 2


@dataclass
class AnySource(TableSource, SeriesSource, ImageSource, TextSource):  # type: ignore[misc]
    """The data settings.

    Args:
        path: Text, images, a series or a table, in any format that training accepts.
        column: The column that holds the text or the images.
    """


def add_data_arguments(parser: Parser) -> None:
    parser.add_class_arguments(AnySource, "data", skip={"columns"}, instantiate=False)
    parser.add_argument("--split", help="The split to use. By default the test split, or all data if it has no splits.")
    parser.add_argument(
        "--context", type=int, help="The sequence length in tokens (`seq_len`). By default the model's context length."
    )


def create_table_source(options: Namespace) -> TableSource:
    return _create_source(TableSource, options)


def create_evaluator(model: PreTrainedModel, options: Namespace, with_confusion: bool = False) -> tuple[Evaluator, int]:
    """Return the evaluator of `model` on the data in `options`, and its default batch size.

    With `with_confusion`, the sums of an image classifier include the confusion matrix.
    """
    if model.main_input_name == "past_values":
        return _create_forecast_evaluator(model, options)
    if model.main_input_name not in ("pixel_values", "input_ids"):
        raise KanzooError(f"A {type(model).__name__} is not scored on files: its run's metrics.jsonl has its errors.")
    if options.data.path is None:
        raise KanzooError("Give the text or the images to evaluate with --data.path.")
    if model.main_input_name == "pixel_values":
        return _create_image_evaluator(model, options, with_confusion)
    return _create_text_evaluator(model, options)


def _create_forecast_evaluator(model: PreTrainedModel, options: Namespace) -> tuple[Evaluator, int]:
    series = read_model_series(model.config, _create_source(SeriesSource, options))
    evaluator = ForecastEvaluator.for_split(model, series, options.split)
    return evaluator, max(1, _SERIES_PER_BATCH // len(series.columns))


def _create_image_evaluator(model: PreTrainedModel, options: Namespace, with_confusion: bool) -> tuple[Evaluator, int]:
    processor, classes = load_processor_and_classes(model, options.model)
    examples = load_image_examples(_create_source(ImageSource, options), options.split, classes, processor)
    evaluator = ClassificationEvaluator(model, examples, _IMAGE_WORKER_COUNT, with_confusion)
    return evaluator, max(1, _PIXELS_PER_BATCH // processor.image_size**2)


def _create_text_evaluator(model: PreTrainedModel, options: Namespace) -> tuple[Evaluator, int]:
    tokenizer = load_model_tokenizer(model, options.model)
    source = _create_source(TextSource, options)
    splits = source.load_splits()
    split = select_evaluation_split(splits, options.split, source.path)
    description = f"all of {source.path}" if split == ALL_SPLIT else f"the {split} split of {source.path}"
    if splits[split].has_conversations():
        examples = tokenize_conversations(splits[split], tokenizer, resolve_context(model, options.context), split)
        answer_evaluator = ConversationEvaluator(model, examples)
        answer_evaluator.description = f"{description} ({examples.target_counts.sum():,} answer tokens)"
        return answer_evaluator, max(1, _TOKENS_PER_BATCH // int(examples.lengths.max()))
    evaluator = LanguageEvaluator(model, tokenizer, load_split(source, options.split, tokenizer), options.context)
    evaluator.description = f"{description} ({len(evaluator.ids) - 1:,} tokens)"
    return evaluator, max(1, _TOKENS_PER_BATCH // evaluator.context)


def _create_source[Source: (TableSource, SeriesSource, ImageSource, TextSource)](
    source_class: type[Source], options: Namespace
) -> Source:
    """Create `source_class` from those of its `--data.*` options that are set."""
    values = {field.name: options.data.get(field.name) for field in fields(source_class)}
    return source_class(**{name: value for name, value in values.items() if value is not None})
