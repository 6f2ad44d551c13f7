"""The tokenizer, the chat template and the end tokens of a GGUF file."""

from typing import Any

from foredraft.core.errors import ForedraftError, first_line
from foredraft.targets.gguf.file import GgufFile
from foredraft.targets.gguf.header import damaged
from foredraft.targets.quiet import quiet


def read_tokens(file: GgufFile) -> list[str]:
    """The vocabulary, with any padding that the embedding has."""
    tokens = file.get_list("tokenizer.ggml.tokens", str)
    if not tokens:
        raise ForedraftError(f"{file.path} has no tokenizer; convert the model again, with it")
    return tokens


def read_token_id(file: GgufFile, role: str) -> int | None:
    """The id of the token with this role, such as "bos"."""
    token_id = file.get(f"tokenizer.ggml.{role}_token_id", int)
    if token_id is not None and not 0 <= token_id < len(read_tokens(file)):
        raise damaged(file.path, f"its {role} token, {token_id}, is not in its vocabulary")
    return token_id


def read_end_tokens(file: GgufFile) -> list[int]:
    stated = [read_token_id(file, role) for role in ("eos", "eot", "eom")]
    return list(dict.fromkeys(token for token in stated if token is not None))


def build_tokenizer(file: GgufFile) -> Any:
    from tokenizers import pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.integrations.gguf import convert_gguf_tokenizer

    tokens = read_tokens(file)
    fields = {
        "tokenizer_type": file.get("tokenizer.ggml.model", str),
        "pre_tokenizer_type": file.get("tokenizer.ggml.pre", str),
        "tokens": tokens,
        "scores": file.get_list("tokenizer.ggml.scores", float),
        "token_type": file.get_list("tokenizer.ggml.token_type", int),
        "merges": file.get_list("tokenizer.ggml.merges", str) or None,
    }
    fields = {name: value for name, value in fields.items() if value is not None}
    if fields.get("tokenizer_type") == "gpt2":
        fields.setdefault("merges", [])
    special = {}
    for role in ("bos", "eos"):
        token_id = read_token_id(file, role)
        special[f"{role}_token"] = None if token_id is None else tokens[token_id]
    try:
        with quiet():
            backend, _ = convert_gguf_tokenizer(file.architecture, fields)
            if fields.get("pre_tokenizer_type") == "smollm":
                backend.pre_tokenizer = pre_tokenizers.Sequence(
                    [pre_tokenizers.Digits(individual_digits=True), backend.pre_tokenizer]
                )
            return PreTrainedTokenizerFast(
                tokenizer_object=backend,
                chat_template=file.get("tokenizer.chat_template", str),
                **special,
            )
    except Exception as error:  # the Rust backend raises bare Exceptions
        raise damaged(file.path, f"its tokenizer fails: {first_line(error):.100}") from None
