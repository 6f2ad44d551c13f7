"""The tokenizer, the chat template and the end tokens of a GGUF file.

The tokenizer is put together here, since transformers' `gguf_file=` gives other ids than the
model's own. It splits text as GPT-2 does for any rule that it lacks, such as SmolLM's, and cuts up
special tokens that are not ASCII, such as DeepSeek's.
"""

import logging
from typing import Any

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from foredraft.core.errors import ForedraftError, first_line
from foredraft.targets.gguf.file import GgufFile
from foredraft.targets.gguf.header import damaged
from foredraft.targets.gguf.pre_tokenizers import GENERIC_NAME, PRE_TOKENIZERS, PreTokenizer
from foredraft.targets.quiet import quiet

log = logging.getLogger(__name__)

_BYTE_LEVEL = "gpt2"
_SENTENCEPIECE = ("llama", "gemma4")
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # for a file that states none
_SPACE = "▁"  # how SentencePiece spells one
_TEMPLATE_KEY = "tokenizer.chat_template"
# Finding SentencePiece's merges takes time in the square of a token's length. Real ones are short.
_MAX_MERGED_LENGTH = 256

# A file states one EOS token, where a generation config lists several. llama.cpp finds the others
# by their spelling.
_END_TOKENS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
)


def read_tokens(file: GgufFile) -> list[str]:
    """The vocabulary, with any padding that the embedding has."""
    tokens = file.get_list("tokenizer.ggml.tokens", str)
    if not tokens:
        raise ForedraftError(f"{file.path} has no tokenizer; convert the model again, with it")
    return tokens


def read_token_id(file: GgufFile, role: str) -> int | None:
    """The id of the token with this role, such as "bos"."""
    token_id = file.get(f"tokenizer.ggml.{role}_token_id", int)
    if token_id is None and file.get("tokenizer.ggml.model", str) == "llama":
        token_id = _SENTENCEPIECE_IDS.get(role)
    if token_id is not None and not 0 <= token_id < len(read_tokens(file)):
        raise damaged(file.path, f"its {role} token, {token_id}, is not in its vocabulary")
    return token_id


def read_end_tokens(file: GgufFile) -> list[int]:
    """The tokens that end a text, a turn or a message."""
    stated = [read_token_id(file, role) for role in ("eos", "eot", "eom")]
    spelt = {token: index for index, token in enumerate(read_tokens(file)) if token in _END_TOKENS}
    if "<|return|>" in spelt:  # in GPT-OSS, an answer goes on after <|end|>
        spelt.pop("<|end|>", None)
    return list(dict.fromkeys(token for token in [*stated, *spelt.values()] if token is not None))


def build_tokenizer(file: GgufFile) -> Any:
    """A transformers tokenizer, with the file's chat template."""
    from transformers import PreTrainedTokenizerFast

    kind = file.require("tokenizer.ggml.model", str)
    if kind != _BYTE_LEVEL and kind not in _SENTENCEPIECE:
        raise file.refusal(f"has a tokenizer of the kind {kind!r:.40}, which is not supported")
    tokens = read_tokens(file)
    special = {}
    for role, name in (("bos", "bos_token"), ("eos", "eos_token"), ("unknown", "unk_token")):
        token_id = read_token_id(file, role)
        special[name] = None if token_id is None else tokens[token_id]
    try:
        if kind == _BYTE_LEVEL:
            rule = _read_pre_tokenizer(file)
            backend = _byte_level(file, rule)
            _add_bos(backend, file, by_default=rule.adds_bos)
        else:
            backend = _sentencepiece(file, special["unk_token"])
            _add_bos(backend, file, by_default=True)
        with quiet():
            return PreTrainedTokenizerFast(
                tokenizer_object=backend, chat_template=_read_chat_template(file), **special
            )
    except ForedraftError:
        raise
    except Exception as error:  # the Rust backend raises bare Exceptions
        raise damaged(file.path, f"its tokenizer fails: {first_line(error):.100}") from None


def _read_pre_tokenizer(file: GgufFile) -> PreTokenizer:
    name = file.get("tokenizer.ggml.pre", str)
    if not name:
        log.warning(
            "%s does not say how to split text, so its tokens may differ from the model's own. "
            "A file that was converted more recently does.",
            file.path.name,
        )
        name = GENERIC_NAME
    if name not in PRE_TOKENIZERS:
        raise file.refusal(f"has the pre-tokenizer {name!r:.40}, which is not supported")
    return PRE_TOKENIZERS[name]


def _byte_level(file: GgufFile, rule: PreTokenizer) -> Tokenizer:
    tokens = read_tokens(file)
    vocabulary = _vocabulary(tokens)
    merges = _read_merges(file, vocabulary)
    if merges is None and any(len(token) > 1 for token in _of_type(file, TokenType.NORMAL)):
        raise damaged(file.path, "its tokenizer has no merges")
    tokenizer = Tokenizer(models.BPE(vocabulary, merges or [], ignore_merges=rule.keeps_words))
    if rule.normalizes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    _add_whole_tokens(tokenizer, file)
    return tokenizer


def _sentencepiece(file: GgufFile, unknown: str | None) -> Tokenizer:
    # The converter writes runs of spaces out, where the model's own tokenizer does not.
    tokens = [_respelt(token) for token in read_tokens(file)]
    vocabulary = _vocabulary(tokens)
    merges = _read_merges(file, vocabulary) or _merges_from_scores(file, vocabulary)
    model = models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    is_phi3 = file.architecture == "phi3"
    if file.get("tokenizer.ggml.add_space_prefix", bool) is not False:
        if is_phi3:  # it adds a space even before a space
            steps = [normalizers.Prepend(_SPACE), tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence(steps)
        else:
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "always", split=False)
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(decoding)
    _add_whole_tokens(tokenizer, file, strips_spaces=is_phi3)
    return tokenizer


def _respelt(token: str) -> str:
    return token if token.strip(" ") else _SPACE * len(token)


def _vocabulary(tokens: list[str]) -> dict[str, int]:
    """Without the names that the converter made up for the embedding's padding."""
    count = len(tokens)
    while count and tokens[count - 1] == f"[PAD{count - 1}]":
        count -= 1
    return {token: index for index, token in enumerate(tokens[:count])}


def _read_merges(file: GgufFile, vocabulary: dict[str, int]) -> list[tuple[str, str]] | None:
    stated = file.get_list("tokenizer.ggml.merges", str)
    if not stated:
        return None
    merges = []
    for merge in stated:
        left, _, right = merge.partition(" ")
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise damaged(file.path, f"the merge {merge!r:.40} is not of its tokens")
        merges.append((left, right))
    return merges


def _merges_from_scores(file: GgufFile, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the highest score."""
    scores = _per_token(file, "tokenizer.ggml.scores", float)
    if scores is None:
        raise damaged(file.path, "its tokenizer has neither merges nor scores")
    ordinary = [token for token in _of_type(file, TokenType.NORMAL) if token in vocabulary]
    ordinary.sort(key=lambda token: -scores[vocabulary[token]])
    return [
        (token[:cut], token[cut:])
        for token in ordinary
        if len(token) <= _MAX_MERGED_LENGTH
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]


def _add_whole_tokens(tokenizer: Tokenizer, file: GgufFile, strips_spaces: bool = False) -> None:
    """Have the special and the user-defined tokens matched whole, before the text is split.

    With `strips_spaces`, those that mark turns swallow the whitespace after them.
    """
    control = _of_type(file, TokenType.CONTROL, TokenType.UNKNOWN)
    user_defined = _of_type(file, TokenType.USER_DEFINED)
    # Some converters leave an end token unmarked.
    control += [token for token in read_tokens(file) if token in _END_TOKENS]
    special = set(control)
    added = []
    for token in dict.fromkeys(control + user_defined):
        spelling = token if tokenizer.token_to_id(token) is not None else _respelt(token)
        if not token or tokenizer.token_to_id(spelling) is None:
            continue
        strips = strips_spaces and token not in ("<unk>", "<s>", "<|endoftext|>")
        is_respelt = spelling != token  # so it can match only once the text's spaces are too
        added.append(
            AddedToken(spelling, special=token in special, normalized=is_respelt, rstrip=strips)
        )
    tokenizer.add_tokens(added)


def _add_bos(tokenizer: Tokenizer, file: GgufFile, by_default: bool) -> None:
    stated = file.get("tokenizer.ggml.add_bos_token", bool)
    adds_bos = by_default if stated is None else stated
    token_id = read_token_id(file, "bos")
    if adds_bos and token_id is not None:
        bos = {"id": "bos", "ids": [token_id], "tokens": [read_tokens(file)[token_id]]}
        tokenizer.post_processor = processors.TemplateProcessing(
            single="bos $A", pair="bos $A bos $B", special_tokens=[bos]
        )


def _read_chat_template(file: GgufFile) -> str | dict[str, str] | None:
    """The template, or several by name, as a model with one for tool use has."""
    default = file.get(_TEMPLATE_KEY, str)
    named = {
        key.removeprefix(f"{_TEMPLATE_KEY}."): file.require(key, str)
        for key in file.metadata
        if key.startswith(f"{_TEMPLATE_KEY}.")
    }
    return {"default": default, **named} if default and named else default


def _of_type(file: GgufFile, *types: TokenType) -> list[str]:
    tokens = read_tokens(file)
    token_types = _per_token(file, "tokenizer.ggml.token_type", int)
    if token_types is None:
        return list(tokens) if TokenType.NORMAL in types else []
    return [token for token, kind in zip(tokens, token_types, strict=True) if kind in types]


def _per_token(file: GgufFile, key: str, kind: type) -> list[Any] | None:
    values: list[Any] | None = file.get_list(key, kind)
    if values is not None and len(values) != len(read_tokens(file)):
        raise damaged(file.path, f"its {key} does not have one value for each token")
    return values
