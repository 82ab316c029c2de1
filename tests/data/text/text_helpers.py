"""Helpers shared by the tests of `kanzoo.data.text`."""

import json

import numpy as np

from kanzoo.data.text.corpus import TextSource, load_split
from kanzoo.data.text.tokenizers import create_byte_tokenizer

DOCUMENTS = ["First café.\nSecond line.", "<|endoftext|> stays text", "三"]


def load_token_ids(path, split=None, tokenizer=None):
    return np.asarray(load_split(TextSource(str(path)), split, tokenizer or create_byte_tokenizer())).tolist()


def encode_documents(*documents):
    return [token for document in documents for token in (256, *document.encode())]


def encode_json_lines(documents, key="text", end="\n"):
    return "".join(json.dumps({"id": 1, key: document}) + end for document in documents).encode()
