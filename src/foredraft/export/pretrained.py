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


@dataclass
class DrafterOutput(ModelOutput):
    logits: Tensor | None = None
    last_hidden_state: Tensor | None = None


class DrafterModel(transformers.PreTrainedModel):
    """Column i of its logits is the target's token `vocabulary[i]`.

    `taps` are the indices, in the target's `hidden_states`, of the states that it reads. What it
    borrows from the target is frozen, and is not saved.
    """

    config_class = transformers.PreTrainedConfig

    def __init__(self, config: Any, checkpoint: DrafterCheckpoint, ends: EmbeddingAndHead) -> None:
        super().__init__(config)
        self._checkpoint, self._ends, self.aux_layers = checkpoint, ends, checkpoint.aux_layers
        self.model, self.vocabulary = (
            checkpoint.standalone(ends),
            nn.Buffer(checkpoint.vocabulary.clone()),
        )
        for name in ("embed_tokens", "lm_head"):
            getattr(self.model, name).requires_grad_(f"{name}.weight" in checkpoint.stored)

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
        **others: Any,
    ) -> Self:
        """From a folder or hub id, in any layout that `--drafter` takes. The default is fp32."""
        for key in others.keys() - {"config", "name_or_path", "adapter_kwargs"}:
            if others[key] and not key.startswith("_"):
                raise ForedraftError(f"a drafter's from_pretrained has no {key}; drop it")
        overrides = Overrides.parse({"set": set})
        files = DrafterFiles(name, overrides.set)
        device_config = DeviceConfig(device="cpu", trust_remote_code=bool(trust_remote_code))
        source = TargetSource(target_of(files, target), device_config)
        checkpoint, ends = (
            open_checkpoint(name, source, overrides),
            source.load_embedding_and_head(),
        )
        sizes = {key: value for key, value in files.config.items() if isinstance(value, int)}
        model = cls(transformers.PreTrainedConfig(**sizes), checkpoint, ends)
        if isinstance(dtype, str):
            dtype = ends.dtype if dtype == "auto" else getattr(torch, dtype)
        return model.to(device=device_map, dtype=dtype).eval()

    def forward(
        self,
        input_ids: Tensor | None = None,
        hidden_states: Tensor | tuple[Tensor, ...] | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        draft_states: Tensor | None = None,
    ) -> DrafterOutput:
        """Row t has the target's states at t and token t + 1, and guesses token t + 2.

        `hidden_states` are all of the target's, or the taps side by side. EAGLE-3 gives logits for
        every row, and takes its own `last_hidden_state` as `draft_states` for rows that follow the
        target's. DFlash gives those of one block after the last row.
        """
        given = input_ids if inputs_embeds is None else inputs_embeds
        if given is None or hidden_states is None or not (input_ids is None or given is input_ids):
            raise ValueError("give hidden_states, and either input_ids or inputs_embeds")
        if not isinstance(hidden_states, Tensor):
            if self._ends.spec.layers in self.aux_layers:
                raise ValueError("transformers norms the last state; join the raw taps yourself")
            hidden_states = torch.cat([hidden_states[tap] for tap in self.aux_layers], dim=-1)
        real = given.new_ones(given.shape[:2]) if attention_mask is None else attention_mask
        aux_states = hidden_states.to(self.dtype)
        inputs = Inputs(
            given, aux_states, real.bool(), self.vocabulary, inputs_embeds, draft_states
        )
        return DrafterOutput(*self.model.batched(inputs))

    def get_input_embeddings(self) -> nn.Embedding:
        return nn.Embedding.from_pretrained(self.model.embed_tokens.weight)

    def save_pretrained(self, save_directory: str | Path) -> None:
        """In the layout that `foredraft train` writes."""
        tensors = checkpoint_tensors(self.model).items()
        stored = {key: Stored.of(Path(), key, t.to("cpu", self._ends.dtype)) for key, t in tensors}
        checkpoint, folder = replace(self._checkpoint, stored=stored), user_path(save_directory)
        check_output(folder, overwrite=True)
        folder.mkdir(parents=True, exist_ok=True)
        save_drafter(folder, *checkpoint.write(self._ends), provenance_for(checkpoint))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The files and the target are shared."""
        memo |= {id(each): each for each in (self._checkpoint, self._ends)}
        other = object.__new__(type(self))
        other.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return other


def register_auto_classes() -> None:
    """Let `AutoModel` and `AutoModelForCausalLM` load drafters. Other models load as before."""
    for auto in (transformers.AutoModel, transformers.AutoModelForCausalLM):
        for model_type, names in ARCHITECTURES.items():
            config = transformers.CONFIG_MAPPING[model_type]
            if not hasattr(usual := auto._model_mapping[config], "_drafters"):
                auto.register(config, _dispatching(usual, names), exist_ok=True)


def _dispatching(usual: Any, names: list[str]) -> type:
    """A drafter's `model_type` is a language model's, as engines require, so its name must tell."""

    def from_pretrained(*arguments: Any, config: Any = None, **options: Any) -> Any:
        drafts = set(getattr(config, "architectures", None) or ()) & set(names)
        return (DrafterModel if drafts else usual).from_pretrained(
            *arguments, config=config, **options
        )

    members = {"from_pretrained": staticmethod(from_pretrained), "_from_config": usual._from_config}
    return type(
        usual.__name__, (usual,), members | {"_drafters": names, "__module__": usual.__module__}
    )
