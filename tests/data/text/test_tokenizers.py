import pytest
import tiktoken
from helpers import run_training
from hypothesis import example, given
from hypothesis import strategies as st
from tiktoken_ext import openai_public
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from kanzoo import KanzooError
from kanzoo.data.text.tokenizers import (
    convert_tiktoken_encoding,
    create_byte_tokenizer,
    load_tiktoken_tokenizer,
    load_tokenizer,
    train_bpe,
)

EDGE_CASE_TEXT = "It's 1234567 o'clock  \n  \n\n <|endoftext|> café\r\n三 🙂 ,  . \n"


def load_gpt2_or_skip():
    try:
        return load_tiktoken_tokenizer("gpt2")
    except KanzooError as error:
        pytest.skip(str(error))


def create_small_encoding_tokenizer(name):
    """Return a tokenizer with the pre-tokenization pattern of the tiktoken encoding `name`, and synthetic merges."""
    byte_by_character = {character: byte for byte, character in bytes_to_unicode().items()}
    merged_tokens = [b"34", b"12", b"67", b" \n", b"  ", b"\n ", b"\n\n"]
    byte_tokens = [bytes([byte]) for byte in byte_by_character.values()]
    ranks = {token: rank for rank, token in enumerate(byte_tokens + merged_tokens)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: ranks)
        pattern = getattr(openai_public, name)()["pat_str"]
    special_tokens = {"<|endoftext|>": len(ranks) + 2}
    return convert_tiktoken_encoding(
        tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=ranks, special_tokens=special_tokens)
    )


TOKENIZER_FACTORIES = {
    "bytes": create_byte_tokenizer,
    "bpe": lambda: train_bpe([EDGE_CASE_TEXT * 3], 280),
    "gpt2": load_gpt2_or_skip,
    **{
        name: lambda name=name: create_small_encoding_tokenizer(name)
        for name in ("r50k_base", "cl100k_base", "o200k_base")
    },
}


@pytest.fixture(scope="module", params=TOKENIZER_FACTORIES)
def tokenizer_variants(request, tmp_path_factory):
    tokenizer = TOKENIZER_FACTORIES[request.param]()
    directory = tmp_path_factory.mktemp("tokenizer")
    tokenizer.to_transformers().save_pretrained(directory)
    return tokenizer, load_tokenizer(str(directory)), AutoTokenizer.from_pretrained(directory)


@example(text=EDGE_CASE_TEXT)
@given(text=st.text() | st.text(" \n1234567a'"))
def test_saved_tokenizer_gives_the_training_ids_and_decodes_them(tokenizer_variants, text):
    tokenizer, reloaded, auto_tokenizer = tokenizer_variants
    ids = tokenizer.encode([text])[0].tolist()
    assert reloaded.encode([text])[0].tolist() == auto_tokenizer(text).input_ids == ids
    assert auto_tokenizer.decode(ids) == text and tokenizer.end_of_text not in ids
    assert auto_tokenizer.eos_token_id == tokenizer.end_of_text
    assert tokenizer.byte_lengths[ids].sum() == len(text.encode())


def test_gpt2_tokenizer_matches_the_hub_tokenizer():
    tokenizer = load_gpt2_or_skip()
    text = EDGE_CASE_TEXT.replace("<|endoftext|>", "")
    expected_ids = AutoTokenizer.from_pretrained("openai-community/gpt2")(text).input_ids
    assert tokenizer.encode([text])[0].tolist() == expected_ids
    assert (tokenizer.size, tokenizer.end_of_text, tokenizer.get_unused_ids()) == (50257, 50256, [])


def test_saved_tokenizer_has_model_max_length(story_file, tmp_path):
    run_training(story_file, tmp_path / "run", train__steps=1)
    assert AutoTokenizer.from_pretrained(tmp_path / "run" / "model").model_max_length == 16


def test_load_tokenizer_ignores_saved_truncation_and_padding(tmp_path):
    backend = train_bpe(["b"], 257).backend
    backend.enable_truncation(4)
    backend.enable_padding(length=20)
    backend.save(str(tmp_path / "tokenizer.json"))
    assert len(load_tokenizer(str(tmp_path)).encode(["a" * 10])[0]) == 10


def test_get_unused_ids_lists_ids_without_a_token():
    assert create_small_encoding_tokenizer("cl100k_base").get_unused_ids() == [263, 264]


def test_train_bpe_is_deterministic(story):
    assert train_bpe([story], 300).fingerprint == train_bpe([story], 300).fingerprint
