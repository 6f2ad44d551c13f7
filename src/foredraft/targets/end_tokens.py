"""The tokens that end an answer, as a model's config and generation config name them."""

from collections.abc import Iterator, Mapping
from typing import Any

from foredraft.core.errors import ForedraftError

_EOS_KEY = "eos_token_id"
# The sections under which a multimodal config nests its language model.
_TEXT_SECTIONS = ("text_config", "language_config", "llm_config", "thinker_config", "decoder")


def read_end_tokens(
    name: str, config: Mapping[str, Any], generation: Mapping[str, Any], family_default: Any
) -> tuple[int, ...]:
    """Every `eos_token_id` in config.json and generation_config.json. `Chat` adds the tokenizer's.

    `family_default` is the value that transformers' config class fills in. It counts only where
    the files name none: Llama's is 2, which is an ordinary character in many vocabularies.
    """
    sections = [generation, *_text_sections(config)]
    stated = [section[_EOS_KEY] for section in sections if section.get(_EOS_KEY) is not None]
    if not stated and family_default is not None:
        stated = [family_default]
    tokens: list[int] = []
    for value in stated:
        if isinstance(value, list | tuple):
            tokens.extend(value)
        else:
            tokens.append(value)
    if not all(isinstance(token, int) for token in tokens):
        raise ForedraftError(f"{name} has an {_EOS_KEY} that is no token id; correct it")
    return tuple(dict.fromkeys(tokens))


def _text_sections(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The config itself, and each section on the way down to its language model."""
    yield config
    for key in _TEXT_SECTIONS:
        if isinstance(config.get(key), Mapping):
            yield from _text_sections(config[key])
