"""A GGUF file's metadata as the config.json of its model.

The sizes come through transformers' table of GGUF keys. Its `gguf_file=` stops there, and leaves
the rest at the config class's defaults: RoPE scaling, most head sizes, biases, experts' sizes. So
`architectures.py` completes the config, and an architecture that it lacks is refused.
"""

import re

from foredraft.core.errors import ForedraftError
from foredraft.targets.gguf.architectures import ARCHITECTURES, Config
from foredraft.targets.gguf.file import GgufFile
from foredraft.targets.gguf.header import damaged
from foredraft.targets.gguf.tokenizer import read_end_tokens, read_token_id, read_tokens

_MAX_SIZE = 1 << 31  # no count or length of a model comes near this


def read_config(file: GgufFile) -> Config:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if file.architecture in ("t5", "t5encoder"):
        raise ForedraftError(f"{file.path} is an encoder-decoder model; use a decoder-only one")
    if file.architecture not in ARCHITECTURES:
        raise file.refusal(
            f"has the architecture {file.architecture!r:.40}, which is not read from GGUF files"
        )
    if file.get("{arch}.attention.causal", bool) is False:
        raise ForedraftError(f"{file.path} is an embedding model; give one that generates text")
    _check_sizes(file)
    model_type, complete = ARCHITECTURES[file.architecture]
    config: Config = {"model_type": model_type}
    config |= _mapped_fields(file, model_type)
    config |= {
        "vocab_size": len(read_tokens(file)),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "bos_token_id": read_token_id(file, "bos"),
        "eos_token_id": read_end_tokens(file),
        "pad_token_id": None,
    }
    config |= complete(file)
    config.pop("rope_theta", None)  # it is in `rope_parameters`
    config["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]]
    return config


def _check_sizes(file: GgufFile) -> None:
    """Refuse sizes that no model has. Even on the meta device, it could be slow to build."""
    for key, value in file.metadata.items():
        if not key.startswith(f"{file.architecture}.") or not isinstance(value, int | float):
            continue
        is_size = isinstance(value, int) or key.endswith("epsilon")
        if is_size and not 0 <= value < _MAX_SIZE:
            raise damaged(file.path, f"its {key!r:.80} is {value}")
    stated = file.require("{arch}.block_count", int)
    layers = {match[1] for name in file.tensors if (match := re.match(r"blk\.(\d+)\.", name))}
    if stated != len(layers) or not layers:
        raise damaged(file.path, f"it claims {stated:,} layers, and has tensors for {len(layers)}")


def _mapped_fields(file: GgufFile, model_type: str) -> Config:
    from transformers.integrations import GGUF_CONFIG_MAPPING

    names = GGUF_CONFIG_MAPPING.get(model_type) or GGUF_CONFIG_MAPPING.get(file.architecture, {})
    fields = {name: file.metadata.get(f"{file.architecture}.{key}") for key, name in names.items()}
    return {name: value for name, value in fields.items() if name and value is not None}
