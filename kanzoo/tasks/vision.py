"""The image classification job."""

import copy
import json
import logging
import math
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from transformers import PreTrainedModel

from kanzoo.data.images.augmentation import Augmentation
from kanzoo.data.images.examples import LEGACY_IDENTITY_KEY, ImageSettings, load_image_set
from kanzoo.errors import KanzooError, check_choice
from kanzoo.models.baselines import get_baseline_block_kind
from kanzoo.models.convnet import ARCHITECTURES, KANConvNetConfig, KANConvNetForImageClassification
from kanzoo.models.vit import KANViTConfig, KANViTForImageClassification
from kanzoo.models.zoo import find_model_class
from kanzoo.tasks.classification import ClassificationTask, get_classifier_head, load_processor_and_classes
from kanzoo.tasks.pretrained import load_pretrained_model
from kanzoo.training.checkpoint import MANIFEST_FILE, list_checkpoints
from kanzoo.training.memory import check_memory, count_min_image_activations
from kanzoo.training.settings import TrainSettings

logger = logging.getLogger(__name__)

_CONVNET_SETTINGS = ("unit", "widths", "depths", "stem_stride")
_VIT_SETTINGS = ("ffn", "layers", "width", "heads", "patch")
# The data that `build_meta_model` assumes where the settings do not specify it.
_DEFAULT_IMAGE_SIZE = 32
_DEFAULT_CHANNEL_COUNT = 3
_DEFAULT_CLASS_COUNT = 10


@dataclass
class ClassifierSettings:
    """The model settings.

    Args:
        architecture: small, vgg, resnet, flat or vit.
        basis: The basis of every KAN layer.
        basis_options: The options of the basis, as in --model.basis_options.grid_size 8.
        twin: Whether to train the MLP baseline of this model instead (`baseline`). It has as many parameters.
        dropout: The dropout probability before a ConvNet's classifier, or after each sublayer of a ViT.
        unit: The kind of unit (dense, shared, bottleneck, multiresolution, plain), or a list that repeats over stages.
        widths: The number of channels in each stage, or for flat the hidden layer sizes (`hidden_sizes`).
        depths: The number of additional units (vgg) or residual blocks (resnet) in each stage. By default 1.
        stem_stride: The stride of the first unit, for large images.
        ffn: For vit, the feed-forward kind, or a list that repeats over blocks.
        layers: For vit, the number of transformer blocks (`num_hidden_layers`).
        width: For vit, the size of the residual stream (`hidden_size`).
        heads: For vit, the number of attention heads (`num_attention_heads`).
        patch: For vit, the side length of a patch in pixels (`patch_size`).
        pretrained: A saved or bundled model to fine-tune (`model_name_or_path`). It determines every model setting,
            and gets a new head if the data has different classes.
    """

    architecture: str = "small"
    basis: str = "bspline"
    basis_options: dict[str, Any] = field(default_factory=dict)
    twin: bool = False
    dropout: float = 0.0
    unit: str | list[str] = "dense"
    widths: list[int] = field(default_factory=lambda: [16, 32, 48])
    depths: int | list[int] | None = None
    stem_stride: int = 1
    ffn: str | list[str] = "dense"
    layers: int = 4
    width: int = 96
    heads: int = 3
    patch: int = 4
    pretrained: str | None = None

    def build_model(self, image_size: int, channel_count: int, classes: list[str]) -> PreTrainedModel:
        """Build a new classifier of square images."""
        self._check_architecture()
        shared_options: dict[str, Any] = {
            "basis": self.basis,
            "basis_options": self.basis_options,
            "image_size": image_size,
            "num_channels": channel_count,
            "id2label": dict(enumerate(classes)),
            "label2id": {name: index for index, name in enumerate(classes)},
        }
        if self.architecture == "vit":
            block_kinds = [self.ffn] if isinstance(self.ffn, str) else self.ffn
            vit_config = KANViTConfig(
                **shared_options,
                num_hidden_layers=self.layers,
                hidden_size=self.width,
                num_attention_heads=self.heads,
                ffn=[get_baseline_block_kind(kind) for kind in block_kinds] if self.twin else self.ffn,
                patch_size=self.patch,
                hidden_dropout_prob=self.dropout,
            )
            return KANViTForImageClassification(vit_config)
        config = KANConvNetConfig(
            **shared_options,
            architecture=self.architecture,
            dropout=self.dropout,
            unit=self.unit,
            widths=self.widths,
            depths=self.depths,
            stem_stride=self.stem_stride,
        )
        return KANConvNetForImageClassification(config.twin() if self.twin else config)

    def _check_architecture(self) -> None:
        """Raise if `architecture` is unknown, or if a setting that it does not use differs from its default."""
        check_choice("architecture", self.architecture, (*ARCHITECTURES, "vit"))
        is_vit = self.architecture == "vit"
        defaults = ClassifierSettings()
        for name in _CONVNET_SETTINGS if is_vit else _VIT_SETTINGS:
            if getattr(self, name) != getattr(defaults, name):
                valid_names = ", ".join(_VIT_SETTINGS if is_vit else _CONVNET_SETTINGS)
                raise KanzooError(
                    f"model.{name} does not apply to {self.architecture}, whose settings are: {valid_names}."
                )


@dataclass
class VisionJob:
    """Trains a ConvKAN, a KAN ViT or its MLP baseline to classify images."""

    model: ClassifierSettings = field(default_factory=ClassifierSettings)
    data: ImageSettings = field(default_factory=ImageSettings)
    augment: Augmentation = field(default_factory=Augmentation)
    train: TrainSettings = field(
        default_factory=lambda: TrainSettings(steps=300, batch_size=64, average=0.99, eval_every=100)
    )

    # Without an annotation this is not a dataclass field, and so not a setting.
    _is_legacy_run = False

    def prepare_resume(self, run_directory: Path) -> None:
        """Use the file selection, split and scaling with which the run in `run_directory` was started."""
        checkpoints = list_checkpoints(run_directory)
        # A damaged manifest is reported when the checkpoint is loaded.
        with suppress(IndexError, KeyError, OSError, TypeError, ValueError):
            manifest = json.loads((checkpoints[-1] / MANIFEST_FILE).read_text())
            self._is_legacy_run = LEGACY_IDENTITY_KEY in manifest["identity"]

    def build_meta_model(self) -> PreTrainedModel:
        """Build the model without reading data, with defaults for the image size, the channels and the classes."""
        self.data.check()
        self.augment.check()
        image_size = self.data.size or math.lcm(_DEFAULT_IMAGE_SIZE, max(1, self.model.patch))
        classes = self.data.labels or [str(index) for index in range(_DEFAULT_CLASS_COUNT)]
        return self._build_model(image_size, self.data.channels or _DEFAULT_CHANNEL_COUNT, classes)

    def create_task(self, accelerator: Accelerator) -> ClassificationTask:
        with torch.device("meta"):
            meta_model = self.build_meta_model()
        processor = None
        if self.model.pretrained is not None:
            processor, _ = load_processor_and_classes(meta_model, self.model.pretrained)
        data = load_image_set(self.data, processor, self._is_legacy_run)
        image_size = data.processor.image_size
        channel_count = len(data.processor.image_mean)
        self._check_memory(accelerator, image_size, channel_count, data.classes)
        if self.augment.crop == 1:
            data.train.cache_if_small(accelerator.device, self.data.workers)
        data.validation.cache_if_small(accelerator.device, self.data.workers)

        torch.manual_seed(self.train.seed)
        model = self._build_model(image_size, channel_count, data.classes)
        epoch_count = self.train.epochs or self.train.steps * self.train.batch_size / len(data.train)
        logger.info(
            f"{model.num_parameters():,} parameters; {len(data.train):,} training and {len(data.validation):,} "
            f"validation images of {image_size}x{image_size}x{channel_count} in {len(data.classes)} classes; "
            f"{epoch_count:.1f} epochs."
        )
        for note in data.notes:
            logger.info(note)
        return ClassificationTask(model, data, self.augment, self.data.workers)

    def _build_model(self, image_size: int, channel_count: int, classes: list[str]) -> PreTrainedModel:
        if self.model.pretrained is None:
            return self.model.build_model(image_size, channel_count, classes)
        # A model that `kanify` converted keeps the class name of its host.
        model_class = find_model_class(self.model.pretrained)
        model_classes = [model_class] if "ForImageClassification" in model_class.__name__ else []
        model = load_pretrained_model(self.model, self.train, model_classes)
        return model if list(model.config.id2label.values()) == classes else _replace_head(model, classes)

    def _check_memory(self, accelerator: Accelerator, image_size: int, channel_count: int, classes: list[str]) -> None:
        with torch.device("meta"):
            meta_model = self._build_model(image_size, channel_count, classes)
        has_feature_maps = self.model.architecture not in ("flat", "vit")
        features_per_pixel = self.model.widths[0] // self.model.stem_stride**2 if has_feature_maps else 0
        activations = count_min_image_activations(image_size, channel_count, features_per_pixel)
        check_memory(meta_model, activations, self.train, accelerator)


def _replace_head(model: PreTrainedModel, classes: list[str]) -> PreTrainedModel:
    """Return a copy of `model` with a newly initialized classifier for `classes`."""
    config = copy.deepcopy(model.config)
    config.id2label = dict(enumerate(classes))
    config.label2id = {name: index for index, name in enumerate(classes)}
    if hasattr(config, "label_names"):  # The config of a timm model saves this instead of `id2label`.
        config.label_names = classes
    new_model = type(model)(config)
    head = get_classifier_head(model)
    head_prefix = next(f"{name}." for name, module in model.named_modules() if module is head)
    backbone_state = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(head_prefix)}
    new_model.load_state_dict(backbone_state, strict=False)
    return new_model
