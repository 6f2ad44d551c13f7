"""Checks one batch of hidden states, and reports the result.

It needs only the target's embedding, final norm and head. `final_states.py` and `aux_layers.py`
have the tests themselves.
"""

import json
import logging
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.core.files import write_json
from foredraft.nn.batch import Batch
from foredraft.targets.interface import EmbeddingAndHead
from foredraft.train.sanity.aux_layers import check_aux_states
from foredraft.train.sanity.final_states import FinalStateCheck

log = logging.getLogger(__name__)

MAX_JUDGED_TOKENS = 512
REPORT_FILE = "hidden_state_sanity.json"
_REPORT_PATH_VARIABLE = "SPECDEC_HIDDEN_STATE_SANITY_PATH"


@torch.no_grad()
def check_features(
    batch: Batch,
    embedding_and_head: EmbeddingAndHead,
    aux_layers: tuple[int, ...],
    folder: Path,
    raises: bool,
    quantized: bool = False,
) -> bool:
    """Check the batch, print the report and write it in `folder`. False if nothing was scored.

    A fault is an error if `raises`, and otherwise a warning. `quantized` hidden states are too
    coarse to show the size that the final norm gives.
    """
    if not len(batch.scored):
        return False
    report = _examine(batch, embedding_and_head, aux_layers, quantized)
    print("HIDDEN_STATE_SANITY", json.dumps(report), flush=True)
    write_json(Path(os.environ.get(_REPORT_PATH_VARIABLE) or folder / REPORT_FILE), report)
    if report["fault"]:
        if raises:
            raise ForedraftError(f"{report['message']}, or pass --ignore-sanity")
        log.warning("Going on, although %s.", report["message"])
    return True


def _judged_indices(batch: Batch) -> Tensor:
    """An even sample of the scored tokens' indices in the batch."""
    # A text's first token is an attention sink, whose states are unlike all others.
    indices = batch.scored[batch.positions[batch.scored] > 0]
    if not len(indices):
        return batch.scored
    stride = len(indices) // MAX_JUDGED_TOKENS + 1
    return indices[::stride]


def _examine(
    batch: Batch, embedding_and_head: EmbeddingAndHead, aux_layers: tuple[int, ...], quantized: bool
) -> dict[str, Any]:
    """The report: the first fault, if there is one, and what was measured on the way."""
    indices = _judged_indices(batch)
    report: dict[str, Any] = {"tokens": len(indices), "taps": list(aux_layers)}
    planes = []
    if aux_layers:
        planes = list(batch.features.aux_states.float().chunk(len(aux_layers), dim=1))

    fault = None
    final = None
    if batch.features.final.any():  # data without final states has zeros in their place
        final_check = FinalStateCheck(embedding_and_head, batch, planes, indices, quantized)
        fault = final_check.run(report)
        final = final_check.norm.undo_gain(batch.features.final.float())
    if fault is None:
        embeddings = embedding_and_head.embed(batch.next_tokens.roll(1)).float()
        fault = check_aux_states(aux_layers, planes, embeddings, final, indices, report)

    if fault is None:
        return {"ok": True, "fault": None, "message": None} | report
    return {"ok": False, "fault": fault.name, "message": fault.message} | report
