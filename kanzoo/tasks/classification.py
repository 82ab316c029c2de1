"""Image classification, for any transformers image classifier."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from kanzoo.data.images.augmentation import Augmentation, draw_random_values
from kanzoo.data.images.examples import ImageExamples, ImageSet, ImageSettings, load_image_examples
from kanzoo.data.order import get_shuffled_indices
from kanzoo.data.prefetch import prefetch_batches
from kanzoo.errors import KanzooError, summarize_error
from kanzoo.models.image_processing import Box, KANImageProcessor
from kanzoo.models.zoo import from_pretrained, locate
from kanzoo.training.devices import to_device
from kanzoo.training.settings import TrainSettings
from kanzoo.training.task import Batch, Evaluator, MetricSums, Task


def load_classifier(name_or_path: str) -> tuple[PreTrainedModel, KANImageProcessor, list[str]]:
    """Load a saved image classifier in float32, with its processor and its class names."""
    model = from_pretrained(name_or_path, dtype=torch.float32)
    return model, *load_processor_and_classes(model, name_or_path)


def load_processor_and_classes(model: PreTrainedModel, name_or_path: str) -> tuple[KANImageProcessor, list[str]]:
    if "ForImageClassification" not in type(model).__name__:
        raise KanzooError(f"{name_or_path} holds a {type(model).__name__}, which is not an image classifier.")
    try:
        processor = KANImageProcessor.from_pretrained(locate(name_or_path))
    except (OSError, TypeError, ValueError) as error:
        raise KanzooError(f"Cannot read the image processor of {name_or_path}: {summarize_error(error)}") from error
    return processor, [model.config.id2label[index] for index in range(model.config.num_labels)]


def get_classifier_head(model: PreTrainedModel) -> nn.Module:
    if hasattr(model, "timm_model"):
        return model.timm_model.get_classifier()
    if not hasattr(model, "classifier"):
        raise KanzooError(f"A {type(model).__name__} has no single `classifier` layer, which this job needs.")
    return model.classifier


class ClassificationEvaluator(Evaluator):
    """Evaluates loss and accuracy. With `with_confusion`, the sums include the confusion matrix."""

    def __init__(
        self, model: PreTrainedModel, examples: ImageExamples, workers: int, with_confusion: bool = False
    ) -> None:
        self.model = model
        self.examples = examples
        self.with_confusion = with_confusion
        # Cached images need no worker processes.
        self.workers = workers if examples.pixels is None else 0
        self.description = examples.description

    def __len__(self) -> int:
        return len(self.examples)

    def iterate_batches(self, requests: Iterable[range]) -> Iterator[Batch]:
        return prefetch_batches(self.examples.load_batch, map(np.array, requests), self.workers)

    def compute_sums(self, batch: Batch) -> dict[str, Tensor]:
        pixels, labels = batch
        logits = self.model(self.examples.processor.standardize(pixels)).logits.float()
        class_count = logits.shape[1]
        top_classes = logits.topk(min(5, class_count)).indices
        sums = {
            "examples": torch.tensor(len(labels)),
            "nats": F.cross_entropy(logits, labels, reduction="sum"),
            "top1": (top_classes[:, 0] == labels).sum(),
            "top5": (top_classes == labels[:, None]).sum(),
        }
        if self.with_confusion:
            flat_indices = labels * class_count + top_classes[:, 0]
            sums["confusion"] = torch.bincount(flat_indices, minlength=class_count**2).view(class_count, -1)
        return sums

    def compute_metrics(self, totals: MetricSums) -> dict[str, float]:
        sum_names = {"loss": "nats", "accuracy": "top1", "top5_accuracy": "top5"}
        return {metric: float(totals[sum_name] / totals["examples"]) for metric, sum_name in sum_names.items()}


class ClassificationTask(Task):
    """Trains an image classifier, and exports the weights with the highest validation accuracy."""

    unit = "images"

    def __init__(self, model: PreTrainedModel, data: ImageSet, augmentation: Augmentation, workers: int) -> None:
        super().__init__()
        self.model = model
        self.data = data
        self.augmentation = augmentation
        self.workers = workers if data.train.pixels is None else 0
        self.validation = ClassificationEvaluator(model, data.validation, workers)
        self.identity = {"data.size": data.processor.image_size} | data.identity

    def iterate_batches(self, requests: Iterable[range], seed: int) -> Iterator[Batch]:
        load_batch = partial(_load_training_batch, self.data.train, self.augmentation, seed)
        for pixels, labels, random_values in prefetch_batches(load_batch, requests, self.workers):
            pixels, labels = to_device((pixels, labels), self.model.device)
            pixel_values = self.data.processor.standardize(pixels)
            yield self.augmentation.apply_affine_transform(pixel_values, random_values), labels

    def forward(self, *batch: Tensor) -> Tensor:
        return self.augmentation.compute_loss(self.model, *batch)

    def count_training_examples(self) -> int:
        return len(self.data.train)

    def compute_score(self, metrics: dict[str, float]) -> list[float]:
        return [metrics["accuracy"], -metrics["loss"]]

    def create_test_evaluator(self, data: ImageSettings) -> Evaluator | None:
        test_images = data.load_splits().get("test")
        if test_images is None or test_images.is_unlabeled:
            return None
        return ClassificationEvaluator(
            self.model, load_image_examples(data, "test", self.data.classes, self.data.processor), data.workers
        )

    def get_output_layer(self) -> nn.Module:
        return get_classifier_head(self.model)

    def create_optimizers(self, settings: TrainSettings) -> list[Optimizer]:
        # The head may be new, so `only_functions` trains it too, under whichever name the host gives it.
        self.get_output_layer().requires_grad_(True)
        return super().create_optimizers(settings)

    def get_blocks(self) -> list[nn.Module]:
        return super().get_blocks() or list(getattr(self.model, "stages", ()))

    def compile_regions(self) -> None:
        # A ViT's blocks share one compiled graph. A ConvNet's stages all differ, so it is compiled as one region.
        for region in super().get_blocks() or [self.model]:
            region.compile(dynamic=False)

    def save_preprocessing(self, directory: Path) -> None:
        self.data.processor.save_pretrained(directory)


def _load_training_batch(
    examples: ImageExamples, augmentation: Augmentation, seed: int, positions: range
) -> tuple[Tensor, Tensor, np.ndarray]:
    """Return the pixels, the labels, and each example's random values for the remaining augmentation."""
    random_values = draw_random_values(positions, seed)

    def sample_crop_box(index: int, width: int, height: int) -> Box:
        return augmentation.sample_crop_box(random_values[index], width, height)

    _, indices = get_shuffled_indices(positions, len(examples), seed)
    pixels, labels = examples.load_batch(indices, None if augmentation.crop == 1 else sample_crop_box)
    return pixels, labels, random_values
