"""Loads kanzoo's models and stock transformers causal language models, and checks their tokenizers and context."""

import logging
import math

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kanzoo.data.text.tokenizers import Tokenizer, load_tokenizer
from kanzoo.errors import KanzooError, check_int, summarize_error
from kanzoo.models.gpt import KANGPTForCausalLM
from kanzoo.models.rnn import KANRNNForCausalLM
from kanzoo.models.zoo import check_finite_weights, find_model_class, from_pretrained, locate, translate_load_errors

logger = logging.getLogger(__name__)

LANGUAGE_MODEL_CLASSES = (KANGPTForCausalLM, KANRNNForCausalLM)
# The logits of a whole context of 128k tokens would not fit in memory.
_MAX_DEFAULT_CONTEXT = 8192


def load_model(name_or_path: str) -> PreTrainedModel:
    """Load, in float32, any model that `from_pretrained` loads, or a stock causal language model."""
    source = locate(name_or_path)
    if not _is_stock_language_model(source):
        return from_pretrained(source, dtype=torch.float32)
    with translate_load_errors(source):
        model, loading_info = AutoModelForCausalLM.from_pretrained(
            source,
            config=_load_stock_config(source),
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    if names := sorted(loading_info["missing_keys"]):
        raise KanzooError(
            f"The model at {source} lacks {len(names)} tensor(s), such as {names[0]}: its weights do not match its "
            "config.json. Restore the directory from its source."
        )
    check_finite_weights(model, source)
    return model


def build_from_saved_config(name_or_path: str) -> PreTrainedModel:
    """Build the model that `load_model` returns, without reading its weights."""
    source = locate(name_or_path)
    if _is_stock_language_model(source):
        return AutoModelForCausalLM.from_config(_load_stock_config(source), trust_remote_code=False)
    model_class = find_model_class(source)
    return model_class(model_class.config_class.from_pretrained(source))


def _is_stock_language_model(source: str) -> bool:
    with translate_load_errors(source):
        config, _ = PreTrainedConfig.get_config_dict(source)
    class_name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(config.get("model_type")))
    # A masked language model such as BERT has the `model_type` of a causal one, but another architecture.
    return class_name is not None and class_name in (config.get("architectures") or [class_name])


def _load_stock_config(source: str) -> PreTrainedConfig:
    try:
        with translate_load_errors(source):
            return AutoConfig.from_pretrained(source, trust_remote_code=False)
    except KanzooError:
        raise
    except ValueError as error:
        raise KanzooError(f"The config.json of {source} is invalid: {summarize_error(error)}") from error


def is_causal_language_model(model: PreTrainedModel) -> bool:
    is_decoder_only = not getattr(model.config, "is_encoder_decoder", False)
    return model.can_generate() and model.main_input_name == "input_ids" and is_decoder_only


def load_model_tokenizer(model: PreTrainedModel, name_or_path: str) -> Tokenizer:
    """Load the tokenizer saved at `name_or_path`, and check that it fits `model`."""
    if not is_causal_language_model(model):
        raise KanzooError(
            f"{name_or_path} holds a {type(model).__name__}, which is not a language model that continues a text."
        )
    tokenizer = load_tokenizer(locate(name_or_path))
    check_vocabulary(model, tokenizer, name_or_path)
    return tokenizer


def check_vocabulary(model: PreTrainedModel, tokenizer: Tokenizer, name_or_path: str) -> None:
    """Raise if `tokenizer` has ordinary tokens for which `model` has no embedding."""
    vocab_size = model.config.get_text_config().vocab_size
    # Some tokenizers, such as Gemma 3's, have added tokens for images that their text-only models do not embed.
    ordinary_token_count = tokenizer.backend.get_vocab_size(with_added_tokens=False)
    if max(ordinary_token_count, tokenizer.end_of_text + 1) > vocab_size:
        raise KanzooError(
            f"The tokenizer in {name_or_path} has more tokens than the model ({tokenizer.size}, but vocab_size is "
            f"{vocab_size}): it belongs to another model."
        )


def get_context_length(model: PreTrainedModel) -> int | None:
    """Return the sequence length that `model` was built for, or `None` if its config has none."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def resolve_context(model: PreTrainedModel, context: int | None) -> int:
    """Return `context` after checking that `model` accepts it, or by default the model's context length."""
    if context is None:
        max_context = math.inf if isinstance(model, LANGUAGE_MODEL_CLASSES) else _MAX_DEFAULT_CONTEXT
        return int(min(get_context_length(model) or _MAX_DEFAULT_CONTEXT, max_context))
    check_int("context", context)
    _check_length(model, context)
    return context


def limit_new_tokens(model: PreTrainedModel, prompt_length: int, max_new_tokens: int) -> int:
    """Return the number of tokens to generate. Only kanzoo's own models continue beyond their context."""
    _check_length(model, prompt_length)
    context = get_context_length(model)
    if isinstance(model, LANGUAGE_MODEL_CLASSES) or context is None or prompt_length + max_new_tokens <= context + 1:
        return max_new_tokens
    logger.warning(f"Generation stops at the end of this model's context of {context:,} tokens.")
    return context + 1 - prompt_length


def _check_length(model: PreTrainedModel, token_count: int) -> None:
    if isinstance(model, LANGUAGE_MODEL_CLASSES):
        model.config.check_length(token_count)
    elif token_count > (context := get_context_length(model) or token_count):
        raise KanzooError(f"The input has {token_count} tokens, but this model's context is {context}: shorten it.")
