"""Writing a drafter's GGUF file, which llama.cpp loads with `-md`."""

from pathlib import Path

import gguf
import torch
from torch import Tensor

from foredraft.methods.checkpoint.llama_cpp import GGUF_VERSION_KEY, GgufContents
from foredraft.targets.source import TargetSource

_FORMAT_VERSION = 1


def write_gguf(path: Path, contents: GgufContents, source: TargetSource) -> None:
    writer = gguf.GGUFWriter(path, contents.architecture)
    writer.add_uint32(GGUF_VERSION_KEY, _FORMAT_VERSION)
    add_by_type = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        list: writer.add_array,
    }
    for key, value in contents.settings.items():
        add_by_type[type(value)](f"{contents.architecture}.{key}", value)  # type: ignore[operator]

    # llama.cpp tokenizes with the target's file. Of this one's vocabulary it uses only the size
    # and the mask token, so the kind that needs no merges and no pre-tokenizer will do.
    writer.add_tokenizer_model("llama")
    writer.add_token_list(_token_names(source))
    if contents.mask_token is not None:
        writer.add_mask_token_id(contents.mask_token)

    for name, tensor in contents.tensors.items():
        _add_tensor(writer, name, tensor.cpu().contiguous())
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _token_names(source: TargetSource) -> list[str]:
    """A distinct name for each row of the target's head, padding included."""
    names = {index: name for name, index in source.tokenizer.get_vocab().items()}
    return [names.get(index, f"[PAD{index}]") for index in range(source.spec.vocabulary)]


def _add_tensor(writer: gguf.GGUFWriter, name: str, tensor: Tensor) -> None:
    if tensor.is_floating_point() and tensor.ndim == 1:  # llama.cpp takes vectors only in fp32
        tensor = tensor.float()
    if tensor.dtype == torch.bfloat16:  # numpy has no such type
        data = tensor.view(torch.uint8).numpy()
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType.BF16)
    else:
        writer.add_tensor(name, tensor.numpy())
