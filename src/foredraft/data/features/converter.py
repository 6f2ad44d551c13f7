"""Hidden states that other programs wrote, checked against the target and turned into samples."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.core.span import HiddenStates
from foredraft.data.features.samples import Conversation, Sample
from foredraft.targets.interface import EmbeddingAndHead

# Whether a producer's final states have been through the target's final norm.
FinalState = Literal["auto", "normed", "raw"]

# Each producer's names for the aux hidden states and for the final state. The first pair whose aux
# hidden states are present is used.
_TENSOR_NAMES = (
    ("aux_hidden_states", "hidden_states"),  # ModelOpt
    ("aux_hidden_state", "hidden_state"),  # SpecForge's EAGLE-3
    ("hidden_states", "target_last_hidden_states"),  # SpecForge's DFlash and DSpark
)


class _ProducerStates(NamedTuple):
    """One conversation's states, in the same form whichever program wrote them."""

    aux_states: Tensor  # [tokens, aux layers * width]
    final: Tensor | None  # [tokens, final width]
    final_is_raw: bool  # whether the final norm is yet to be applied


@dataclass(frozen=True)
class StateConverter:
    """Turns the tensors that another program wrote for a conversation into a `Sample`.

    In every producer's files, row t belongs to token t. None of them says which layers its states
    come from, so only the number of `aux_layers` can be checked.
    """

    embedding_and_head: EmbeddingAndHead
    aux_layers: tuple[int, ...]
    final_state: FinalState
    needs_final: bool  # if not, zeros stand in for a missing final state

    def sample(self, conversation: Conversation, tensors: Mapping[str, Any], where: str) -> Sample:
        """`where` names the tensors' source in errors."""
        spec = self.embedding_and_head.spec
        length = len(conversation.tokens) - 1  # the last token has no states
        states = _find_states(tensors, where)
        self._check_shapes(states, length, where)
        aux_states = states.aux_states[:length, : len(self.aux_layers) * spec.shape.width]
        if states.final is None:
            final = aux_states.new_zeros(length, spec.end_widths[1])
        else:
            final = states.final[:length]
        if not (aux_states.isfinite().all() and final.isfinite().all()):
            raise ForedraftError(f"{where} has states that are not finite; write it in bf16")
        if self.final_state == "raw" or (self.final_state == "auto" and states.final_is_raw):
            with torch.no_grad():
                final = self.embedding_and_head.final_norm(final.float().contiguous())
        logits = tensors.get("base_model_logits", tensors.get("logits"))
        if logits is not None:
            logits = logits.flatten(0, -2)[:length]
            if logits.shape != (length, spec.vocabulary):
                raise ForedraftError(f"{where} has logits of another shape than its tokens'")
        return Sample(conversation, HiddenStates(aux_states, final), logits)

    def _check_shapes(self, states: _ProducerStates, length: int, where: str) -> None:
        spec = self.embedding_and_head.spec
        aux_states, final, _ = states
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
        if len(aux_states) < length or (final is not None and len(final) < length):
            raise ForedraftError(f"{where} has fewer states than tokens; write it again")


def token_ids(tensors: Mapping[str, Any], where: str) -> list[int]:
    """The conversation's tokens, under either name that producers give them."""
    ids = tensors.get("token_ids", tensors.get("input_ids"))
    if not isinstance(ids, Tensor) or ids.is_floating_point():
        raise ForedraftError(f"{where} has no token_ids or input_ids; give a dump of features")
    return ids.flatten().tolist()


def _find_states(tensors: Mapping[str, Any], where: str) -> _ProducerStates:
    """Tell the producer by its tensors' names, and drop any batch dimension."""
    stacked = tensors.get("hidden_states")
    if "token_ids" in tensors and isinstance(stacked, Tensor) and stacked.ndim == 3:
        # vLLM, and so speculators: [tokens, aux layers + 1, width]
        return _ProducerStates(stacked[:, :-1].flatten(1), stacked[:, -1], final_is_raw=True)
    if "id" in tensors and isinstance(tensors.get("hidden_state"), Tensor):
        return _from_trtllm(tensors)
    final_is_raw = bool(tensors.get("hidden_states_prenorm", False))
    for aux_name, final_name in _TENSOR_NAMES:
        states = tensors.get(aux_name)
        if not isinstance(states, Tensor) or states.ndim < 2:
            continue
        states = states.flatten(0, -2)
        final = tensors.get(final_name)
        if final is not None:
            return _ProducerStates(states, final.flatten(0, -2), final_is_raw)
        if "conversation_id" in tensors:  # ModelOpt with no aux layers: these are the final states
            return _ProducerStates(states[:, :0], states, final_is_raw)
        return _ProducerStates(states, None, final_is_raw)
    raise ForedraftError(f"{where} has no hidden states; give a dump of features")


def _from_trtllm(tensors: Mapping[str, Any]) -> _ProducerStates:
    """Its final state is normed. If layer -1 was asked for, the aux hidden states repeat it."""
    final = tensors["hidden_state"].flatten(0, -2)
    aux_states = tensors.get("aux_hidden_states", final).flatten(0, -2)
    width = final.shape[1]
    if aux_states[:, -width:].equal(final):
        aux_states = aux_states[:, :-width]
    return _ProducerStates(aux_states, final, final_is_raw=False)
