"""Other programs' tensors for one conversation, checked and turned into our features."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.core.span import HiddenStates
from foredraft.data.features.samples import Conversation, Sample
from foredraft.targets.interface import EmbeddingAndHead

FinalState = Literal["auto", "normed", "raw"]

# Each producer's names for the taps and for the final state. The first whose taps are there holds.
_NAMES = (
    ("aux_hidden_states", "hidden_states"),  # ModelOpt
    ("aux_hidden_state", "hidden_state"),  # SpecForge's EAGLE-3
    ("hidden_states", "target_last_hidden_states"),  # SpecForge's DFlash and DSpark
)


@dataclass(frozen=True)
class StateConverter:
    """In every producer's files row t belongs to token t, and none says which layers it tapped."""

    ends: EmbeddingAndHead
    aux_layers: tuple[int, ...]
    final_state: FinalState
    needs_final: bool

    def sample(self, conversation: Conversation, held: Mapping[str, Any], where: str) -> Sample:
        spec, rows = self.ends.spec, len(conversation.tokens) - 1
        aux_states, final, raw = _split(held, where)
        if final is not None and final.shape[1] != spec.end_widths[1]:
            raise ForedraftError(
                f"{where} holds another target's features: they are {final.shape[1]} wide, and "
                f"those of {spec.name} are {spec.end_widths[1]}; name the target that made them"
            )
        if self.aux_layers and aux_states.shape[1] != len(self.aux_layers) * spec.shape.width:
            count = aux_states.shape[1] / spec.shape.width
            raise ForedraftError(
                f"{where} has {count:g} taps of the target's width, and the drafter reads "
                f"{len(self.aux_layers)}, {list(self.aux_layers)}; list its own with --taps"
            )
        if final is None and self.needs_final:
            raise ForedraftError(
                f"{where} has no final state to teach from; pass --loss hard --feature-loss 0, "
                "and train no confidence head"
            )
        if any(len(x) < rows for x in (aux_states, final) if x is not None):
            raise ForedraftError(f"{where} has fewer states than tokens; write it again")
        aux_states = aux_states[:rows, : len(self.aux_layers) * spec.shape.width]
        final = aux_states.new_zeros(rows, spec.end_widths[1]) if final is None else final[:rows]
        if not (aux_states.isfinite().all() and final.isfinite().all()):
            raise ForedraftError(f"{where} has states that are not finite; write it in bf16")
        if raw if self.final_state == "auto" else self.final_state == "raw":
            with torch.no_grad():
                final = self.ends.final_norm(final.float().contiguous())
        logits = held.get("base_model_logits", held.get("logits"))
        if logits is not None:
            logits = logits.flatten(0, -2)[:rows]
            if logits.shape != (rows, spec.vocabulary):
                raise ForedraftError(f"{where} has logits of another shape than its tokens'")
        return Sample(conversation, HiddenStates(aux_states, final), logits)


def token_ids(held: Mapping[str, Any], where: str) -> list[int]:
    ids = held.get("token_ids", held.get("input_ids"))
    if not isinstance(ids, Tensor) or ids.is_floating_point():
        raise ForedraftError(f"{where} has no token_ids or input_ids; give a dump of features")
    return ids.flatten().tolist()


def _split(held: Mapping[str, Any], where: str) -> tuple[Tensor, Tensor | None, bool]:
    """The taps, the final state if there is one, and whether that still wants its norm."""
    states = held.get("hidden_states")
    if "token_ids" in held and isinstance(states, Tensor) and states.ndim == 3:
        return states[:, :-1].flatten(1), states[:, -1], True  # vLLM, and so speculators
    for tap_name, final_name in _NAMES:
        aux_states, final = held.get(tap_name), held.get(final_name)
        if isinstance(aux_states, Tensor) and aux_states.ndim > 1:
            aux_states, final = (x if x is None else x.flatten(0, -2) for x in (aux_states, final))
            assert aux_states is not None
            if final is None and "conversation_id" in held:  # ModelOpt's, made without taps
                aux_states, final = aux_states[:, :0], aux_states
            return aux_states, final, bool(held.get("hidden_states_prenorm", False))
    raise ForedraftError(f"{where} has no hidden states; give a dump of features")
