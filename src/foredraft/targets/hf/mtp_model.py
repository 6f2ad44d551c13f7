"""transformers' `MtpModel` for a target: the source of its modules' layers, or a whole drafter."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.layers import Foreign
from foredraft.targets.config import ModelConfig
from foredraft.targets.hf.borrowed import ATTENTION_KINDS, BorrowedLayer, install_weights, rebuilt
from foredraft.targets.hf.hooks import configs_of
from foredraft.targets.hf.indexer import SPARSE_FAMILIES
from foredraft.targets.hf.parts import find_parts
from foredraft.targets.interface import LAST_LAYER_STREAMS, UnsupportedModel
from foredraft.targets.quiet import quiet, summary


def is_mapped(config: ModelConfig) -> bool:
    """Whether transformers knows this family's MTP modules."""
    return getattr(config.text, "num_mtp_layers", None) is not None


def needs_whole_model(config: ModelConfig) -> bool:
    """Whether its modules are more than two norms, a projection, an attention layer and a norm.

    Inkling's have convolutions with a state, and Qwen4's have several residual streams.
    """
    has_streams = getattr(config.text, "hc_count", 1) > 1
    kinds = getattr(config.text, "mtp_layer_types", None) or ()
    return has_streams or (is_mapped(config) and not set(kinds) <= set(ATTENTION_KINDS))


def borrow_layers(config: ModelConfig, like_layer: int, count: int) -> list[BorrowedLayer]:
    """The decoder layers of `count` modules, on the meta device.

    Unless transformers says what they are, they are like the target's layer `like_layer`.
    """
    model = config.skeleton()
    parts = find_parts(model)
    rotary = getattr(parts.decoder, "rotary_emb", None)
    if rotary is None:
        raise UnsupportedModel("it has no RoPE")
    is_sparse = config.whole.model_type in SPARSE_FAMILIES
    # The target's own layer may lack the indexer that a module has, and borrow an earlier layer's.
    if is_mapped(config) or is_sparse:
        mtp = mtp_skeleton(model, config, count)
        layers = [module.mtp_block for module in mtp.layers]
        kinds = getattr(mtp.config, "layer_types", None)
    else:
        layers = [copy.deepcopy(parts.layers[like_layer]) for _ in range(count)]
        kinds = config.layer_kinds[like_layer : like_layer + 1] * count

    borrowed = []
    for index, layer in enumerate(layers):
        kind = kinds[index] if kinds else "full_attention"
        if kind not in ATTENTION_KINDS and not is_sparse:
            raise UnsupportedModel(f"its layers are of type {kind}")
        window = config.text.sliding_window if kind == "sliding_attention" else None
        borrowed.append(BorrowedLayer(layer, rotary, kind, window))
    return borrowed


def shares_final_norm(config: ModelConfig) -> bool:
    """Whether a module ends in the target's own final norm, as ERNIE's does."""
    return is_mapped(config) and bool(getattr(config.skeleton(), "_keys_shared_with_mtp", ()))


def has_zero_centred_norms(config: ModelConfig) -> bool:
    """Whether the family's norms multiply by 1 + weight."""
    norm = find_parts(config.skeleton()).norm
    if norm is None:
        return False
    zeros = {name: torch.zeros(each.shape) for name, each in norm.named_parameters()}
    signs = (-1.0) ** torch.arange(len(zeros["weight"]))
    return bool(torch.func.functional_call(norm, zeros, signs[None]).any())


class WholeMtp(Foreign):
    """An `MtpModel` that runs as transformers wrote it, on one text at a time and its own cache.

    A module's output is its head's input, and then what the next module reads, if that differs.
    """

    layer: Any

    def __init__(self, config: ModelConfig, count: int) -> None:
        super().__init__()
        self.layer = mtp_skeleton(config.skeleton(), config, count)
        if not hasattr(self.layer, "forward_layer"):
            raise UnsupportedModel("transformers before 5.20 cannot run one module at a time")
        del self.layer.embed_tokens, self.layer.shared_head  # the target's are used
        if self.layer.rotary_emb is not None:
            self.layer.rotary_emb = rebuilt(self.layer.rotary_emb)
        for each in configs_of(self.layer, self.layer.layers):
            each._experts_implementation = "eager"
        text = self.layer.config
        self._width: int = text.hidden_size
        self._streams: int = getattr(text, "hc_count", 1)
        # Inkling divides by this before its head, so the target's final hidden state is divided.
        self._divisor: float = getattr(text, "logits_mup_width_multiplier", None) or 1.0
        self.aux_layers = (LAST_LAYER_STREAMS,) if self._streams > 1 else ()
        if self._streams > 1:
            for module in self.layer.layers:
                module.hyper_connection_mixer.register_forward_hook(_keep_streams)

    def install(self, kernels: Kernels, tensors: Mapping[str, Tensor]) -> None:
        install_weights(self.layer, kernels, tensors)
        if self.layer.rotary_emb is not None:
            self.layer.rotary_emb.to(kernels.device)

    def new_cache(self) -> Any:
        from transformers.cache_utils import MtpCache

        return MtpCache(config=self.layer.config)

    def first_states(self, streams: Tensor, final: Tensor) -> Tensor:
        """What the first module reads, from the target's `aux_layers` and final hidden states."""
        return streams if self._streams > 1 else final * self._divisor

    def head_inputs(self, outputs: Tensor) -> Tensor:
        """[T, H] for the target's head, from a module's outputs."""
        return outputs[:, : self._width] / self._divisor

    def forward(
        self, module: int, cache: Any, start: int, embeds: Tensor, states: Tensor
    ) -> Tensor:
        """Run a module on the positions from `start` on, which follow those in `cache`."""
        # transformers gives a module's entry the position of the token that it reads.
        positions = start + module + 1 + torch.arange(len(embeds), device=embeds.device)[None]
        if hasattr(self.layer.rotary_emb, "mrope_section"):
            positions = positions[None]
        states = states[None, :, -self._streams * self._width :]
        outputs = self.layer.forward_layer(
            module, states, positions, cache, inputs_embeds=embeds[None]
        )
        return outputs[0]


def _keep_streams(_mixer: nn.Module, inputs: tuple[Tensor], mixed: Tensor) -> Tensor:
    return torch.cat([mixed, inputs[0]], dim=-1)


def mtp_skeleton(model: Any, config: ModelConfig, count: int) -> Any:
    """An `MtpModel` on the meta device. What the config leaves open is as in the last layer."""
    from transformers.modeling_layers import MtpModel

    text = model.config.get_text_config(decoder=True)
    try:
        text.num_mtp_layers = count
        for name in ("layer_types", "mlp_layer_types"):
            of_layers = getattr(text, name, None)
            if of_layers and not getattr(text, f"mtp_{name}", None):
                setattr(text, f"mtp_{name}", [of_layers[config.last_attention_index]] * count)
        with quiet(), torch.device("meta"):
            return MtpModel(model, count).eval()
    except Exception as error:  # a model's constructor may raise anything
        raise UnsupportedModel(f"transformers cannot build them ({summary(error)})") from None
