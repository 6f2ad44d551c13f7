"""A model as transformers runs it, with its features captured on the way."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.core.span import HiddenStates
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.losses import Head
from foredraft.targets.config import ModelConfig
from foredraft.targets.hf.embedding_and_head import HFEmbeddingAndHead
from foredraft.targets.hf.parts import find_parts
from foredraft.targets.interface import Cached, Media, TargetSpec, UnsupportedModel

_CACHE_NAMES = ("cache", "cache_params", "past_key_values", "state")


class _AtTheHead(Exception):
    """Ends a forward early. The engine computes logits only for the rows that need them."""


class HFModel:
    def __init__(
        self, model: Any, config: ModelConfig, spec: TargetSpec, kernels: Kernels, dtype: Any
    ) -> None:
        self.model, self.config, self.spec, self.kernels = model, config, spec, kernels
        self.parts = find_parts(model)
        self._arguments = inspect.signature(model.forward).parameters
        self.cache_name = next((name for name in _CACHE_NAMES if name in self._arguments), None)
        self.takes_positions = "position_ids" in self._arguments
        self.ends = HFEmbeddingAndHead(spec, self.parts, kernels, dtype, self.own_logits)

    def own_logits(self, tokens: Sequence[int]) -> Tensor:
        """[T, V] with no cache and no hook of ours: the reference for every tier."""
        logits = self.model(**self.inputs(tokens), return_dict=True).logits
        return logits.reshape(len(tokens), -1).to(self.kernels.device)

    def inputs(
        self,
        tokens: Sequence[int],
        media: Media | None = None,
        cache: Any = None,
        cached: int = 0,
        use_cache: bool = False,
    ) -> dict[str, Any]:
        """What `generate` would pass to run the text past its first `cached` tokens."""
        ids = torch.tensor([tokens], device=self.kernels.device)
        extra = {"attention_mask": torch.ones_like(ids)} | self._fit(media or {}, len(tokens))
        if self.takes_positions:
            extra["position_ids"] = self.model._prepare_position_ids_for_generation(ids, extra)
        if cache is not None and self.cache_name:
            extra[self.cache_name] = cache
        inputs: dict[str, Any] = self.model.prepare_inputs_for_generation(
            ids,
            next_sequence_length=len(tokens) - cached if cached else None,
            is_first_iteration=not cached,
            use_cache=use_cache,
            **extra,
        )
        if inputs["input_ids"].shape != (1, len(tokens) - cached):
            raise UnsupportedModel("it rewrites its input at each step")
        inputs.pop("logits_to_keep", None)
        return inputs

    def _fit(self, media: Media, length: int) -> dict[str, Any]:
        """Inputs with an entry for each token go on as the prompt's last token, which is text."""
        fitted = {}
        for name, value in media.items():
            if isinstance(value, Tensor):
                dtype = self.kernels.dtype if value.is_floating_point() else None
                value = value.to(self.kernels.device, dtype)
                if name.endswith(("token_type_ids", "cross_attention_mask")):
                    value = value[:, torch.arange(length).clamp(max=value.shape[1] - 1)]
            fitted[name] = value
        return fitted

    def run(
        self, inputs: dict[str, Any], aux_layers: tuple[int, ...], finish: bool = False
    ) -> tuple[HiddenStates, Any]:
        """The rows' features, and with `finish` the model's output, for the last row's logits."""
        rows, layers = inputs["input_ids"].shape[1], self.parts.layers
        seen: dict[int | None, Tensor] = {}

        def entering(tap: int, _: object, args: Any, kwargs: dict[str, Any]) -> None:
            seen[tap] = self._stream(args[0] if args else kwargs["hidden_states"], rows)

        def leaving(_: object, __: object, out: Any) -> None:
            seen[len(layers)] = self._stream(out if isinstance(out, Tensor) else out[0], rows)

        def at_head(_: object, args: tuple[Tensor]) -> Tensor:
            seen[None] = self.kernels.place(args[0].reshape(rows, -1))
            if not finish:
                raise _AtTheHead
            return args[0][..., -1:, :]

        output = None
        with ExitStack() as hooks, suppress(_AtTheHead):
            hooks.enter_context(self.parts.head.register_forward_pre_hook(at_head))
            for tap in aux_layers:
                hooks.enter_context(
                    layers[tap].register_forward_pre_hook(partial(entering, tap), with_kwargs=True)
                    if tap < len(layers)
                    else layers[-1].register_forward_hook(leaving)
                )
            output = self.model(**inputs, return_dict=True)
        for tap in set(aux_layers) - seen.keys():
            raise ForedraftError(f"{self.spec.name} does not run layer {tap}; choose other --taps")
        final = seen[None]
        tapped = torch.cat([seen[tap] for tap in aux_layers], dim=1) if aux_layers else final[:, :0]
        return HiddenStates(tapped, final), output

    def _stream(self, state: Tensor, rows: int) -> Tensor:
        """[rows, H], copied. Where a model carries several residual streams, their mean."""
        if state.ndim == 4 and len(state) > 1:
            state = state.movedim(0, 2)
        state = state.reshape(rows, -1, self.spec.shape.width)
        return self.kernels.place(state.mean(1))


class HFTarget(Cached):
    """What the hooked and opaque tiers share."""

    exact = False  # PyTorch rounds by the number of rows

    def __init__(self, hf_model: HFModel) -> None:
        self._hf_model, ends = hf_model, hf_model.ends
        self.spec, self.kernels, self.dtype = ends.spec, ends.kernels, ends.dtype

    def embed(self, ids: Tensor) -> Tensor:
        return self._hf_model.ends.embed(ids)

    def final_norm(self, states: Tensor) -> Tensor:
        return self._hf_model.ends.final_norm(states)

    def logits(self, final: Tensor) -> Tensor:
        return self._hf_model.ends.logits(final)

    def head(self, ids: Tensor) -> Head:
        return self._hf_model.ends.head(ids)
