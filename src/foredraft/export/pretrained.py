"""EAGLE-3 and DFlash drafters as ordinary transformers models."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn
from transformers.utils import ModelOutput

from foredraft.core.errors import ForedraftError
from foredraft.core.files import user_path
from foredraft.methods.checkpoint.drafter_checkpoint import DrafterCheckpoint
from foredraft.methods.checkpoint.files import DrafterFiles, Overrides
from foredraft.methods.checkpoint.provenance import provenance_for, target_of
from foredraft.methods.checkpoint.store import check_output, open_checkpoint, save_drafter
from foredraft.methods.registry import ARCHITECTURES
from foredraft.nn.attention.batched import Inputs
from foredraft.nn.weights import Stored, checkpoint_tensors
from foredraft.targets.interface import EmbeddingAndHead
from foredraft.targets.source import DeviceConfig, TargetSource

# transformers' Auto classes pass these to `from_pretrained`, and others that start with "_".
_AUTO_CLASS_KEYWORDS = ("config", "name_or_path", "adapter_kwargs")


@dataclass
class DrafterOutput(ModelOutput):
    """What `DrafterModel` returns. N is the text's length for EAGLE-3, and the depth for DFlash."""

    logits: Tensor | None = None  # [B, N, Vd]
    last_hidden_state: Tensor | None = None  # [B, N, H]


class DrafterModel(transformers.PreTrainedModel):
    """An EAGLE-3 or DFlash drafter as a transformers model, to run or to train in your own code.

    Column i of its logits is the target's token `vocabulary[i]`. `aux_layers` are the indices, in
    the target's `hidden_states`, of the states that it reads. What it borrows from the target is
    frozen, and is not saved.
    """

    config_class = transformers.PreTrainedConfig

    def __init__(
        self, config: Any, checkpoint: DrafterCheckpoint, target: EmbeddingAndHead
    ) -> None:
        super().__init__(config)
        self._checkpoint = checkpoint
        self._target = target
        self.aux_layers = checkpoint.aux_layers
        self.model = checkpoint.standalone(target)
        self.vocabulary = nn.Buffer(checkpoint.vocabulary.clone())
        for name in ("embed_tokens", "lm_head"):
            is_its_own = f"{name}.weight" in checkpoint.stored
            getattr(self.model, name).requires_grad_(is_its_own)

    @property
    def taps(self) -> tuple[int, ...]:
        """`aux_layers`, by the name that the `--taps` flag and the saved files have for them."""
        return self.aux_layers

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        *,
        target: str | Path | None = None,
        dtype: torch.dtype | str | None = None,
        device_map: str | torch.device | None = None,
        trust_remote_code: bool | None = None,
        set: Any = (),
        revision: str | None = None,
        subfolder: str | None = None,
        **others: Any,
    ) -> Self:
        """Load a folder or hub id, in any layout that `--drafter` takes.

        `target` is needed if the files name none. `dtype` defaults to fp32, and "auto" is the
        target's. `set` overrides the config, as `--set` does.
        """
        for key, value in others.items():
            if key not in _AUTO_CLASS_KEYWORDS and not key.startswith("_") and value:
                raise ForedraftError(f"a drafter's from_pretrained has no {key}; drop it")
        if subfolder:
            name = f"{name}/{subfolder}"
        if revision and not user_path(name).exists():
            name = f"{name}@{revision}"
        overrides = Overrides.parse({"set": set})
        files = DrafterFiles(name, overrides.set)
        device_config = DeviceConfig(device="cpu", trust_remote_code=bool(trust_remote_code))
        source = TargetSource(target_of(files, target), device_config)
        checkpoint = open_checkpoint(name, source, overrides)
        embedding_and_head = source.load_embedding_and_head()
        sizes = {key: value for key, value in files.config.items() if isinstance(value, int)}
        model = cls(transformers.PreTrainedConfig(**sizes), checkpoint, embedding_and_head)
        if isinstance(dtype, str):
            dtype = embedding_and_head.dtype if dtype == "auto" else getattr(torch, dtype)
        return model.to(device=device_map, dtype=dtype).eval()

    def forward(
        self,
        input_ids: Tensor | None = None,
        hidden_states: Tensor | tuple[Tensor, ...] | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        draft_states: Tensor | None = None,
    ) -> DrafterOutput:
        """Position t holds the target's hidden states at t and token t + 1, and drafts token t + 2.

        `input_ids` and `attention_mask` are [B, T], and `inputs_embeds` is [B, T, H].
        `hidden_states` are all of the target's, or only the aux hidden states, concatenated to
        [B, S, aux layers * H].

        EAGLE-3 gives logits at every position. To draft past the target's S positions, pass its
        own `last_hidden_state` back as `draft_states` [B, T - S, H]. DFlash gives the logits of
        one block, which follows the last position.
        """
        tokens = input_ids if inputs_embeds is None else inputs_embeds
        both_given = input_ids is not None and inputs_embeds is not None
        if tokens is None or both_given or hidden_states is None:
            raise ValueError("give hidden_states, and either input_ids or inputs_embeds")
        if attention_mask is None:
            attention_mask = tokens.new_ones(tokens.shape[:2])
        inputs = Inputs(
            ids=tokens,
            aux_states=self._aux_states(hidden_states).to(self.dtype),
            real=attention_mask.bool(),
            vocabulary=self.vocabulary,
            embeds=inputs_embeds,
            drafted=draft_states,
        )
        logits, last_hidden_state = self.model.batched(inputs)
        return DrafterOutput(logits, last_hidden_state)

    def _aux_states(self, hidden_states: Tensor | tuple[Tensor, ...]) -> Tensor:
        """[B, S, aux layers * H], picked from transformers' `hidden_states` if given those."""
        if isinstance(hidden_states, Tensor):
            return hidden_states
        if self._target.spec.layers in self.aux_layers:
            raise ValueError("transformers norms the last state; join the raw taps yourself")
        return torch.cat([hidden_states[layer] for layer in self.aux_layers], dim=-1)

    def get_input_embeddings(self) -> nn.Embedding:
        return nn.Embedding.from_pretrained(self.model.embed_tokens.weight)

    def save_pretrained(self, save_directory: str | Path) -> None:
        """Save in the layout that `foredraft train` writes, in the target's precision."""
        stored = {
            name: Stored.of(Path(), name, tensor.to("cpu", self._target.dtype))
            for name, tensor in checkpoint_tensors(self.model).items()
        }
        checkpoint = replace(self._checkpoint, stored=stored)
        folder = user_path(save_directory)
        check_output(folder, overwrite=True)
        folder.mkdir(parents=True, exist_ok=True)
        config, tensors = checkpoint.write(self._target)
        save_drafter(folder, config, tensors, provenance_for(checkpoint))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy the weights. The checkpoint's files and the target are shared with the copy."""
        memo[id(self._checkpoint)] = self._checkpoint
        memo[id(self._target)] = self._target
        other = object.__new__(type(self))
        other.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return other


def register_auto_classes() -> None:
    """Let `AutoModel` and `AutoModelForCausalLM` load drafters. Other models load as before."""
    for auto_class in (transformers.AutoModel, transformers.AutoModelForCausalLM):
        for model_type, architectures in ARCHITECTURES.items():
            config_class = transformers.CONFIG_MAPPING[model_type]
            model_class = auto_class._model_mapping[config_class]
            if hasattr(model_class, "_drafter_architectures"):  # registered by an earlier call
                continue
            dispatcher = _dispatching_class(model_class, architectures)
            auto_class.register(config_class, dispatcher, exist_ok=True)


def _dispatching_class(model_class: Any, architectures: list[str]) -> type:
    """A stand-in for `model_class` that loads a `DrafterModel` if the config names a drafter.

    Auto classes choose by `model_type`, and engines require a drafter's to be that of a language
    model. So only the config's `architectures` tell the two apart.
    """

    def from_pretrained(*arguments: Any, config: Any = None, **options: Any) -> Any:
        named = getattr(config, "architectures", None) or ()
        is_drafter = any(name in architectures for name in named)
        loader = DrafterModel if is_drafter else model_class
        return loader.from_pretrained(*arguments, config=config, **options)

    members = {
        "from_pretrained": staticmethod(from_pretrained),
        "_from_config": model_class._from_config,
        "_drafter_architectures": architectures,
        "__module__": model_class.__module__,
    }
    return type(model_class.__name__, (model_class,), members)
