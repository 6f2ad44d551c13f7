"""Hidden states from an SGLang server that was started with `--enable-return-aux-hidden-states`.

They come in the reply to its own `/generate` route, as JSON. It gives no final state.
"""

import uuid
from typing import Any

import torch
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.data.features.samples import Conversation
from foredraft.data.features.stream import StreamedFeatures
from foredraft.data.remote import Failure, Server
from foredraft.methods.eagle3.config import engine_aux_layers
from foredraft.methods.eagle3.engines import sglang_aux_layers
from foredraft.targets.interface import TargetSpec


class SglangFeatures(StreamedFeatures):
    """The same stream as from vLLM, through SGLang's route."""

    def _request(self, conversation: Conversation) -> dict[str, Tensor]:
        tokens = conversation.tokens[:-1]
        body = {
            "input_ids": tokens,
            "sampling_params": {"max_new_tokens": 1, "temperature": 0},
            "return_hidden_states": True,
            # Tokens that are found in its prefix cache are not run, and so would have no states.
            "cache_salt": uuid.uuid4().hex,
        }
        reply = self._server.call("generate", body)
        try:
            states = torch.tensor(reply["meta_info"]["hidden_states"][0], dtype=torch.float32)
        except (KeyError, IndexError, TypeError, ValueError):
            raise Failure("gave no hidden states") from None
        if states.ndim != 2 or len(states) != len(tokens):
            raise Failure("gave the states of only some tokens (pass it --chunked-prefill-size -1)")
        if not states.isfinite().all():
            raise Failure("gave states that are not finite")
        return {"hidden_states": states}


def check_sglang(
    server: Server, spec: TargetSpec, aux_layers: tuple[int, ...], needs_final_state: bool
) -> None:
    """Refuse a server or a drafter for which the stream would be useless, or silently wrong."""
    if needs_final_state:
        raise ForedraftError(
            "SGLang sends no final hidden state to teach from; train EAGLE-3 or DFlash with "
            "--loss hard --feature-loss 0 and no confidence head, or stream from vLLM"
        )
    try:
        settings = server.call("server_info", None)
    except Failure as failure:
        raise ForedraftError(f"the server at {server.url} {failure}; check it") from None
    captured = _captured_layers(settings, spec)
    if captured != aux_layers:
        has = f"captures the taps {list(captured)}" if captured else "captures no aux layers"
        fix = f"pass --taps {' '.join(map(str, captured))}, or " if captured else ""
        raise ForedraftError(
            f"the server at {server.url} {has}, and the drafter reads {list(aux_layers)}; "
            f"{fix}{_how_to_capture(aux_layers, spec)}"
        )


def _how_to_capture(aux_layers: tuple[int, ...], spec: TargetSpec) -> str:
    if not all(0 < layer < spec.layers for layer in aux_layers):
        return f"give --taps from 1 to {spec.layers - 1}, the only ones that SGLang captures"
    listed = [layer - 1 for layer in aux_layers]
    # More families have EAGLE-3's hook, but a few number its layers in their own way.
    convention = "EAGLE3" if tuple(sglang_aux_layers(listed, spec)) == aux_layers else "DFLASH"
    return (
        f"start it with --enable-return-aux-hidden-states --speculative-algorithm {convention} "
        f"--return-aux-hidden-state-layer-ids {' '.join(map(str, listed))}"
    )


def _captured_layers(settings: dict[str, Any], spec: TargetSpec) -> tuple[int, ...]:
    """In our numbering. SGLang's names the layer that a hidden state leaves."""
    convention = settings.get("aux_hidden_state_capture")
    listed = settings.get("return_aux_hidden_state_layer_ids")
    if convention is None:
        return ()
    if not listed:
        return tuple(sorted(engine_aux_layers(spec.layers)))
    if convention == "eagle3":
        return tuple(sorted(sglang_aux_layers(listed, spec)))
    return tuple(sorted(layer + 1 for layer in listed))
