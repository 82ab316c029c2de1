"""Validates conversation records, and encodes them as token ids in which the answers are marked."""

import copy
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError

from kanzoo.data.text.files import ConversationRecord, TextSplit
from kanzoo.data.text.tokenizers import Tokenizer
from kanzoo.errors import KanzooError, summarize_error

# For a tokenizer that has no chat template.
_DEFAULT_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ (eos_token or sep_token) if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)

Message = dict[str, Any]


class Chat(NamedTuple):
    """Messages, of which those at `answer_indices` are trained on."""

    messages: list[Message]
    answer_indices: list[int]


class Completion(NamedTuple):
    """Plain text, to which no chat template is applied."""

    prompt: str
    completion: str


class EncodedExample(NamedTuple):
    """For each token: its id, whether it belongs to an answer, and the number of answer bytes that it encodes."""

    ids: np.ndarray
    is_target: np.ndarray
    byte_counts: np.ndarray


def parse_conversation(record: ConversationRecord) -> Chat | Completion:
    """Validate a record of messages, of two strings, or of a prompt's and a completion's messages."""
    match record.values:
        case [str(prompt), str(completion)]:
            return Completion(prompt, completion)
        case [list(completion_items)]:
            prompt_items = list[object]()
        case [list(prompt_items), list(completion_items)]:
            pass
        case _:
            raise KanzooError(
                f"{record.location}: expected a list of messages, or a prompt and a completion that are both strings "
                f"or both lists of messages, but got {' and '.join(type(value).__name__ for value in record.values)}."
            )
    messages = [_parse_message(item, record.location) for item in prompt_items + completion_items]
    indices = [index for index in range(len(prompt_items), len(messages)) if messages[index]["role"] == "assistant"]
    # A greeting before the first prompt answers nothing.
    if not (answer_indices := [index for index in indices if index > 0]):
        raise KanzooError(f"{record.location}: no message with role 'assistant' follows a prompt. Add the answer.")
    return Chat(messages, answer_indices)


def _parse_message(item: object, location: str) -> Message:
    match item:
        case {"role": str(), "content": str()} | {"role": str(), "tool_calls": list()}:
            assert isinstance(item, dict)
            # Arrow gives every message the fields of all messages, and a template tests for their presence.
            return {"content": ""} | {key: value for key, value in item.items() if value is not None}
    raise KanzooError(f"{location}: each message needs the strings 'role' and 'content', unlike {item!r:.100}.")


def read_conversation_texts(split: TextSplit) -> Iterator[str]:
    """Yield the text of each message, prompt and completion."""
    for conversation in map(parse_conversation, split.read_conversations()):
        if isinstance(conversation, Chat):
            yield from (str(message["content"]) for message in conversation.messages)
        else:
            yield from conversation


def get_chat_template(tokenizer: Tokenizer) -> str:
    """Return the tokenizer's chat template, or the default one if it has none."""
    if tokenizer.original is not None and tokenizer.original.chat_template:
        return tokenizer.original.get_chat_template()
    return "{{ bos_token }}" * len(tokenizer.prompt_prefix_ids) + _DEFAULT_CHAT_TEMPLATE


class ConversationEncoder:
    """Encodes conversations with `tokenizer` and its chat template."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.renderer = tokenizer.to_transformers()
        self.chat_template = get_chat_template(tokenizer)
        self.backend = copy.deepcopy(tokenizer.backend)
        # A template spells out special tokens, and a post-processor may trim the spaces from the offsets.
        self.backend.encode_special_tokens = False
        self.backend.post_processor = None
        added_tokens = self.backend.get_added_tokens_decoder()
        special_tokens = {token_id: token.content for token_id, token in added_tokens.items() if token.special}
        self.special_tokens = tuple(special_tokens.values())
        # The unknown token stands for text, unless it also separates documents, as in GPT-2.
        self.control_ids = [*(special_tokens.keys() - {self.renderer.unk_token_id}), tokenizer.end_of_text]

    def encode_chat_prompt(self, content: str) -> list[int]:
        """Return the token ids of a user message, up to the start of the answer."""
        text = self._render([{"role": "user", "content": content}], "--prompt", add_generation_prompt=True)
        return self.backend.encode(text, add_special_tokens=False).ids

    def encode_record(self, record: ConversationRecord) -> list[EncodedExample]:
        """Return one example, or one for each answer if the template rewrites earlier turns."""
        conversation = parse_conversation(record)
        if isinstance(conversation, Completion):
            return [self._encode_completion(conversation, record.location)]
        turns = [
            self._render_turn(conversation.messages, index, record.location) for index in conversation.answer_indices
        ]
        last_text, _ = turns[-1]
        if all(last_text.startswith(text[: answer.stop]) for text, answer in turns):
            return [self._encode_text(last_text, [answer for _, answer in turns], record.location)]
        return [self._encode_text(text, [answer], record.location) for text, answer in turns]

    def _encode_completion(self, pair: Completion, location: str) -> EncodedExample:
        end_of_text = self.renderer.convert_ids_to_tokens(self.tokenizer.end_of_text)
        prefix = "".join(self.renderer.convert_ids_to_tokens(self.tokenizer.prompt_prefix_ids))
        # The first token is never a target, so an empty prompt starts a new document.
        prompt = (prefix + pair.prompt) or end_of_text
        text = prompt + pair.completion.removesuffix(end_of_text) + end_of_text
        return self._encode_text(text, [range(len(prompt), len(text))], location)

    def _render_turn(self, messages: list[Message], index: int, location: str) -> tuple[str, range]:
        """Return the text of the messages up to the answer `messages[index]`, and that answer's character range."""
        prompt = self._render(messages[:index], location, add_generation_prompt=True)
        text = self._render(messages[: index + 1], location)
        # Generation stops at the end-of-turn token, so the whitespace after it is not part of the answer.
        if text.rstrip().endswith(self.special_tokens):
            text = text.rstrip()
        return text, range(len(os.path.commonprefix([prompt, text])), len(text))  # noqa: RUF071

    def _render(self, messages: list[Message], location: str, add_generation_prompt: bool = False) -> str:
        try:
            return self.renderer.apply_chat_template(
                messages, chat_template=self.chat_template, add_generation_prompt=add_generation_prompt, tokenize=False
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise KanzooError(
                f"{location}: the chat template rejects the messages: {summarize_error(error)}"
            ) from error

    def _encode_text(self, text: str, answers: list[range], location: str) -> EncodedExample:
        """Tokenize `text`. A token is a target if it ends inside one of the character ranges `answers`."""
        if re.search("[\ud800-\udfff]", text):
            raise KanzooError(f"{location}: the text contains an unpaired surrogate. Remove it.")
        encoding = self.backend.encode(text, add_special_tokens=False)
        ids = np.array(encoding.ids, np.int32)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        code_points = np.frombuffer(text.encode("utf-32-le"), "<u4")
        character_bytes = 1 + np.searchsorted([0x80, 0x800, 0x10000], code_points, side="right")
        is_answer = np.zeros(len(text), bool)
        for answer in answers:
            is_answer[answer.start : answer.stop] = True
        is_target = is_answer[ends - 1]
        is_target[:1] = False
        is_control = np.isin(ids, self.control_ids)
        for start, end in zip(starts[is_control], ends[is_control], strict=True):
            character_bytes[start:end] = 0
        # Whitespace that the tokenizer drops counts toward the next token.
        cumulative_bytes = np.append(0, np.cumsum(character_bytes * is_answer))
        return EncodedExample(ids, is_target, np.diff(cumulative_bytes[ends], prepend=0).astype(np.int32))
