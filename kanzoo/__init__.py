"""A model zoo with Kolmogorov-Arnold (KAN) blocks. Importing it registers its models with transformers."""

import importlib
from typing import TYPE_CHECKING, Any

from kanzoo.bases import Basis, list_bases, register_basis
from kanzoo.errors import KanzooError
from kanzoo.layers.activation import KANActivation
from kanzoo.layers.bivariate import KANBivariate
from kanzoo.layers.cells import KANGRUCell, KANLSTMCell, KANRNNCell, TKANCell
from kanzoo.layers.conv import KANConv1d, KANConv2d, KANConv3d
from kanzoo.layers.conversion import convert_basis
from kanzoo.layers.feedforward import FeedForwardFactory, register_feed_forward
from kanzoo.layers.linear import KANLinear, use_fp8
from kanzoo.layers.recurrent import KANGRU, KANLSTM, KANRNN, TKAN
from kanzoo.layers.wavkan import WavKANLinear
from kanzoo.models.convnet import KANConvNetConfig, KANConvNetForImageClassification, KANConvNetModel
from kanzoo.models.field import KANField, KANFieldConfig
from kanzoo.models.forecaster import KANRNNForForecasting
from kanzoo.models.gpt import (
    KANGPTForCausalLM,
    KANGPTForSequenceClassification,
    KANGPTForTokenClassification,
    KANGPTModel,
)
from kanzoo.models.gpt_config import KANGPTConfig
from kanzoo.models.image_processing import KANImageProcessor
from kanzoo.models.importers import import_weights
from kanzoo.models.kan import KAN, KANConfig
from kanzoo.models.rnn import (
    KANRNNForCausalLM,
    KANRNNForSequenceClassification,
    KANRNNForTokenClassification,
    KANRNNModel,
)
from kanzoo.models.rnn_config import KANRNNConfig
from kanzoo.models.vit import KANViTConfig, KANViTForImageClassification, KANViTModel
from kanzoo.models.zoo import from_pretrained, list_pretrained
from kanzoo.ops.backend import set_backend
from kanzoo.plugins import load_installed_plugins
from kanzoo.tools.adapters import load_adapter, save_adapter
from kanzoo.tools.distillation import distil
from kanzoo.tools.kanify import kanify
from kanzoo.tools.peft_hook import install_peft_hook

if TYPE_CHECKING:
    from kanzoo.science.estimators.sklearn_api import KANClassifier, KANRegressor

install_peft_hook()

__version__ = "0.3.0"

__all__ = [
    "KAN",
    "KANGRU",
    "KANLSTM",
    "KANRNN",
    "TKAN",
    "Basis",
    "FeedForwardFactory",
    "KANActivation",
    "KANBivariate",
    "KANClassifier",
    "KANConfig",
    "KANConv1d",
    "KANConv2d",
    "KANConv3d",
    "KANConvNetConfig",
    "KANConvNetForImageClassification",
    "KANConvNetModel",
    "KANField",
    "KANFieldConfig",
    "KANGPTConfig",
    "KANGPTForCausalLM",
    "KANGPTForSequenceClassification",
    "KANGPTForTokenClassification",
    "KANGPTModel",
    "KANGRUCell",
    "KANImageProcessor",
    "KANLSTMCell",
    "KANLinear",
    "KANRNNCell",
    "KANRNNConfig",
    "KANRNNForCausalLM",
    "KANRNNForForecasting",
    "KANRNNForSequenceClassification",
    "KANRNNForTokenClassification",
    "KANRNNModel",
    "KANRegressor",
    "KANViTConfig",
    "KANViTForImageClassification",
    "KANViTModel",
    "KanzooError",
    "TKANCell",
    "WavKANLinear",
    "convert_basis",
    "distil",
    "from_pretrained",
    "import_weights",
    "kanify",
    "list_bases",
    "list_pretrained",
    "load_adapter",
    "register_basis",
    "register_feed_forward",
    "save_adapter",
    "set_backend",
    "use_fp8",
]


def __getattr__(name: str) -> Any:
    """Import the science toolkit on first use, since it imports matplotlib and scikit-learn, which is slow."""
    if name == "science":
        return importlib.import_module("kanzoo.science")
    if name in ("KANClassifier", "KANRegressor"):
        return getattr(importlib.import_module("kanzoo.science.estimators.sklearn_api"), name)
    raise AttributeError(f"module 'kanzoo' has no attribute {name!r}")


# Last, because a plugin uses the names above.
load_installed_plugins()
