"""Running an HF model and capturing its hidden states, which both HF tiers do."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from foredraft.core.errors import ForedraftError
from foredraft.core.span import HiddenStates
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.losses import Head
from foredraft.targets.config import ModelConfig
from foredraft.targets.hf.embedding_and_head import HFEmbeddingAndHead
from foredraft.targets.hf.parts import find_parts
from foredraft.targets.interface import (
    LAST_LAYER_STREAMS,
    KVCacheMixin,
    Media,
    TargetSpec,
    UnsupportedModel,
)

# What the families' `forward` methods call their cache argument.
_CACHE_NAMES = ("cache", "cache_params", "past_key_values", "state")
# The endings of the names of a processor's outputs that have an entry for each token.
_PER_TOKEN_MEDIA = ("token_type_ids", "cross_attention_mask")


class _StopBeforeHead(Exception):
    """Ends a forward early. The engine computes logits only for the tokens that need them."""


class HFModel:
    """A loaded transformers model, with one way to call it whatever its family."""

    def __init__(
        self,
        model: Any,
        config: ModelConfig,
        spec: TargetSpec,
        kernels: Kernels,
        dtype: torch.dtype,
    ) -> None:
        self.model = model
        self.config = config
        self.spec = spec
        self.kernels = kernels
        self.parts = find_parts(model)
        arguments = inspect.signature(model.forward).parameters
        self.cache_name = next((name for name in _CACHE_NAMES if name in arguments), None)
        self.takes_positions = "position_ids" in arguments
        self.embedding_and_head = HFEmbeddingAndHead(
            spec, self.parts, kernels, dtype, self.reference_logits
        )

    def reference_logits(self, tokens: Sequence[int]) -> Tensor:
        """[T, V] with no cache and no hook of ours. Every tier is checked against these."""
        logits = self.model(**self.prepare_inputs(tokens), return_dict=True).logits
        return logits.reshape(len(tokens), -1).to(self.kernels.device)

    def prepare_inputs(
        self,
        tokens: Sequence[int],
        media: Media | None = None,
        *,
        cache: Any = None,
        num_cached: int = 0,
        use_cache: bool = False,
    ) -> dict[str, Any]:
        """What `generate` would pass to run the text `tokens` past its first `num_cached`."""
        ids = torch.tensor([tokens], device=self.kernels.device)
        model_kwargs = {"attention_mask": torch.ones_like(ids)}
        if media:
            model_kwargs.update(self._prepare_media(media, len(tokens)))
        if self.takes_positions:
            positions = self.model._prepare_position_ids_for_generation(ids, model_kwargs)
            model_kwargs["position_ids"] = positions
        if cache is not None and self.cache_name:
            model_kwargs[self.cache_name] = cache
        num_new = len(tokens) - num_cached
        inputs: dict[str, Any] = self.model.prepare_inputs_for_generation(
            ids,
            next_sequence_length=num_new if num_cached else None,
            is_first_iteration=num_cached == 0,
            use_cache=use_cache,
            **model_kwargs,
        )
        if inputs["input_ids"].shape != (1, num_new):
            raise UnsupportedModel("it rewrites its input at each step")
        inputs.pop("logits_to_keep", None)  # every token's hidden state must reach the head
        return inputs

    def _prepare_media(self, media: Media, length: int) -> dict[str, Any]:
        """A processor's outputs on our device, for a text that has grown to `length` tokens."""
        prepared = {}
        for name, value in media.items():
            if isinstance(value, Tensor):
                dtype = self.kernels.dtype if value.is_floating_point() else None
                value = value.to(self.kernels.device, dtype)
                if name.endswith(_PER_TOKEN_MEDIA):
                    # Later tokens repeat the entry of the prompt's last token, which is text.
                    value = value[:, torch.arange(length).clamp(max=value.shape[1] - 1)]
            prepared[name] = value
        return prepared

    def run(
        self, inputs: dict[str, Any], aux_layers: tuple[int, ...], return_output: bool = False
    ) -> tuple[HiddenStates, Any]:
        """Run the model on `inputs`. Returns the tokens' hidden states, and the model's output.

        Without `return_output`, the forward stops before the head and the output is None. With
        it, the head runs on the last token alone.
        """
        num_tokens = inputs["input_ids"].shape[1]
        final: Tensor | None = None
        aux_states: dict[int, Tensor] = {}

        def before_head(_module: object, args: tuple[Tensor]) -> Tensor:
            nonlocal final
            final = self.kernels.place(args[0].reshape(num_tokens, -1))
            if not return_output:
                raise _StopBeforeHead
            return args[0][..., -1:, :]

        output = None
        with ExitStack() as hooks, suppress(_StopBeforeHead):
            hooks.enter_context(self.parts.head.register_forward_pre_hook(before_head))
            for index in aux_layers:
                hooks.enter_context(self._capture_layer_input(index, num_tokens, aux_states))
            output = self.model(**inputs, return_dict=True)

        for index in aux_layers:
            if index not in aux_states:
                raise ForedraftError(
                    f"{self.spec.name} does not run layer {index}; choose other --taps"
                )
        assert final is not None, "the model did not call its head"
        if not aux_layers:
            return HiddenStates(final[:, :0], final), output
        joined = torch.cat([aux_states[index] for index in aux_layers], dim=1)
        return HiddenStates(joined, final), output

    def _capture_layer_input(
        self, index: int, num_tokens: int, aux_states: dict[int, Tensor]
    ) -> RemovableHandle:
        """Register a hook that puts the input of layer `index` in `aux_states`.

        The index after the last layer's stands for that layer's output.
        """

        def before_layer(_module: object, args: Any, kwargs: dict[str, Any]) -> None:
            states = args[0] if args else kwargs["hidden_states"]
            aux_states[index] = self._residual_stream(states, num_tokens)

        def after_layer(_module: object, _args: object, output: Any) -> None:
            states = output if isinstance(output, Tensor) else output[0]
            if index == LAST_LAYER_STREAMS:
                aux_states[index] = self.kernels.place(states.reshape(num_tokens, -1)).clone()
            else:
                aux_states[index] = self._residual_stream(states, num_tokens)

        layers = self.parts.layers
        if 0 <= index < len(layers):
            return layers[index].register_forward_pre_hook(before_layer, with_kwargs=True)
        return layers[-1].register_forward_hook(after_layer)

    def _residual_stream(self, states: Tensor, num_tokens: int) -> Tensor:
        """[T, H], copied. Where a model carries several residual streams, their mean."""
        if states.ndim == 4 and len(states) > 1:
            states = states.movedim(0, 2)  # [streams, 1, T, H] -> [1, T, streams, H]
        states = states.reshape(num_tokens, -1, self.spec.shape.width)
        return self.kernels.place(states.mean(1))


class HFTarget(KVCacheMixin):
    """The base of the hf_paged and hf_sequential targets: the `EmbeddingAndHead` that both have."""

    exact = False  # PyTorch's rounding depends on the number of tokens in a pass

    def __init__(self, hf_model: HFModel) -> None:
        self._hf_model = hf_model
        self._embedding_and_head = hf_model.embedding_and_head
        self.spec = hf_model.spec
        self.kernels = hf_model.kernels
        self.dtype = self._embedding_and_head.dtype
        self.logit_scaling = self._embedding_and_head.logit_scaling

    def embed(self, ids: Tensor) -> Tensor:
        return self._embedding_and_head.embed(ids)

    def final_norm(self, states: Tensor) -> Tensor:
        return self._embedding_and_head.final_norm(states)

    def logits(self, final: Tensor) -> Tensor:
        return self._embedding_and_head.logits(final)

    def head(self, ids: Tensor) -> Head:
        return self._embedding_and_head.head(ids)
