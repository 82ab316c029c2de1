"""Creates the jobs of a comparison from the names in `--variants`: each KAN variant and its baseline."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml

from kanzoo.bases import list_bases
from kanzoo.bases.registry import NONLINEAR_BASIS_DESCRIPTIONS
from kanzoo.data.paths import to_absolute_path
from kanzoo.errors import KanzooError, check_choice
from kanzoo.layers.conv_units import UNIT_KINDS
from kanzoo.layers.families import resolve_basis_options
from kanzoo.layers.feedforward import describe_registered_kinds
from kanzoo.models.baselines import get_baseline_block_kind
from kanzoo.tools.hooks import find_function_layers
from kanzoo.training.task import Job

_FINE_TUNING_KINDS = ("full", "functions")


@dataclass
class Variant:
    """One model of a comparison.

    Args:
        name: The name in the results, from which the directory name is derived.
        job: The settings of its runs.
        baseline_name: The name of its baseline, or `None` if it is a baseline.
    """

    name: str
    job: Job
    baseline_name: str | None

    @property
    def directory_name(self) -> str:
        # Signs, decimal points and commas stay, so that different option values give different directories.
        return re.sub(r"[^\w=.,+-]", "-", self.name)


class _KindOptions(NamedTuple):
    """The model setting that a variant's kind selects (if any), its valid kinds, and the kinds compared by default."""

    setting: str | None
    kinds: list[str]
    default_kinds: list[str]


def create_variants(job: Job, names: Sequence[str]) -> list[Variant]:
    """Return a variant for each of `names`, or the default variants if it is empty, followed by their baselines."""
    if getattr(job.model, "twin", False):
        raise KanzooError("kanzoo compare builds the MLP baselines itself: omit model.twin.")
    if getattr(job.model, "pretrained", None):
        variants = _create_fine_tuning_variants(job, names)
    else:
        variants = _create_architecture_variants(job, names)
    _check_model_settings(variants)
    return variants


def _create_architecture_variants(job: Job, names: Sequence[str]) -> list[Variant]:
    """Return a variant for each `KIND[:BASIS][:OPTION=VALUE,...]` in `names`, followed by their MLP baselines.

    The variants of a transformer share the GELU and SwiGLU baselines. Every other variant has its own baseline.
    """
    setting, kinds, default_kinds = _get_kind_options(job)
    kan_variants, baselines = [], {}
    for name in dict.fromkeys(names or default_kinds):
        kind, basis, basis_options = _parse_variant_name(name)
        check_choice("kind of variant", kind, kinds)
        kan_job = copy.deepcopy(job)
        if setting is not None:
            setattr(kan_job.model, setting, kind)
        if basis and basis != kan_job.model.basis:
            check_choice("basis", basis, [*list_bases(), *NONLINEAR_BASIS_DESCRIPTIONS])
            kan_job.model.basis = basis
            kan_job.model.basis_options = {}
        if basis_options:
            kan_job.model.basis_options |= basis_options
            resolve_basis_options(kan_job.model.basis, kan_job.model.basis_options)
        if setting == "ffn":
            # A dense block has no MLP of its own shape, so it is compared with the stronger one.
            baseline_name = get_baseline_block_kind(kind, dense_baseline="swiglu")
            baseline_job = copy.deepcopy(job)
            baseline_job.model.ffn = baseline_name
        else:
            # The suffix is part of the saved directory names and results.
            baseline_name = f"{name} twin"
            baseline_job = copy.deepcopy(kan_job)
            baseline_job.model.twin = True
        kan_variants.append(Variant(name, kan_job, baseline_name))
        baselines[baseline_name] = Variant(baseline_name, baseline_job, None)
    return [*kan_variants, *baselines.values()]


def _parse_variant_name(name: str) -> tuple[str, str, dict[str, Any]]:
    """Split `KIND[:BASIS][:OPTION=VALUE,...]`. The basis is `""` if it is omitted, and the values are read as YAML."""
    syntax_error = KanzooError(
        f"The variant {name!r} must have the form KIND[:BASIS][:OPTION=VALUE,...], as in dense:bspline:grid_size=8."
    )
    match = re.fullmatch(r"([^:=]*)(?::([^:=]*))?(?::([^:]*=[^:]*))?", name)
    if match is None:
        raise syntax_error
    kind, basis, options_text = match.groups(default="")
    try:
        options = yaml.safe_load("{" + options_text.replace("=", ": ") + "}")
    except yaml.YAMLError:
        raise syntax_error from None
    # A value without a name, or a repeated name.
    if len(options) != options_text.count("=") or not all(isinstance(option, str) for option in options):
        raise syntax_error
    return kind, basis, options


def _create_fine_tuning_variants(job: Job, names: Sequence[str]) -> list[Variant]:
    """Return a variant for each `KIND[:MODEL]` in `names`, then the baseline: full fine-tuning of the job's model."""
    if job.train.only_functions:
        raise KanzooError("With model.pretrained, omit train.only_functions: the variant `functions` sets it.")
    baseline = Variant("full", copy.deepcopy(job), None)
    variants: dict[str, Variant] = {}
    for name in names or ["functions"]:
        kind, _, name_or_path = name.partition(":")
        check_choice("kind of variant for model.pretrained", kind, _FINE_TUNING_KINDS)
        variant_job = copy.deepcopy(job)
        variant_job.train.only_functions = kind == "functions"
        variant_name = kind
        if name_or_path:
            variant_job.model.pretrained = to_absolute_path(name_or_path)
            variant_name += f":{_get_model_label(variant_job.model.pretrained)}"
        variant = Variant(variant_name, variant_job, baseline.name)
        if variants.setdefault(variant.directory_name, variant) != variant:
            raise KanzooError(f"Two models in --variants have the name {variant_name!r}: rename one directory.")
    variants.pop(baseline.directory_name, None)
    return [*variants.values(), baseline]


def _get_model_label(name_or_path: str) -> str:
    """Return a bundled name or a Hub id unchanged, and the name of a local model's directory or of its run."""
    path = Path(name_or_path)
    if not path.is_absolute():
        return name_or_path
    return path.parent.name if path.name == "model" else path.name


def _get_kind_options(job: Job) -> _KindOptions:
    is_convolutional = getattr(job.model, "architecture", "vit") != "vit"
    if is_convolutional:
        return _KindOptions("unit", [kind for kind in UNIT_KINDS if kind != "plain"], ["dense", "shared"])
    if hasattr(job.model, "ffn"):
        return _KindOptions(
            "ffn", ["dense", "shared", "gated", *describe_registered_kinds()], ["dense", "shared", "gated"]
        )
    if hasattr(job.model, "kan"):
        return _KindOptions("kan", ["both", "input", "recurrent"], [job.model.kan])
    return _KindOptions(None, ["dense"], ["dense"])


def _check_model_settings(variants: Sequence[Variant]) -> None:
    """Build each model on the meta device, so that invalid settings raise before the first run starts.

    For a pretrained model this also sets the default learning rate of fine-tuning, which `--rates` multiplies.
    """
    for variant in variants:
        # The model of a table job depends on its data.
        if hasattr(variant.job, "build_meta_model"):
            with torch.device("meta"):
                model = variant.job.build_meta_model()
            if variant.job.train.only_functions:
                find_function_layers(model)
