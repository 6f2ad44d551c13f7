"""The file of a run's held-out prompts, on which `bench` can measure its drafter fairly."""

import json
from pathlib import Path
from typing import Any

from foredraft.core.files import atomic
from foredraft.data.features.feature_set import FeatureSet

HELD_OUT_FILE = "held_out_prompts.jsonl"
_OPENING = b'{"category": "held-out", '


def write_held_out_prompts(path: Path, conversations: FeatureSet, image_token: int | None) -> None:
    """As token ids, which is how they are stored. Those with images are left out, for want of the
    pixels. It writes no file if that leaves none."""
    rows: list[dict[str, Any]] = []
    for index in map(int, conversations.held_out):
        conversation = conversations.conversation(index)
        prompt = conversation.tokens[: conversation.mask.index(True)]
        if prompt and image_token not in prompt:
            rows.append({"category": "held-out", "input_ids": prompt})
    if rows:
        with atomic(path) as partial:
            partial.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")


def is_held_out_prompts(first_bytes: bytes) -> bool:
    return first_bytes.startswith(_OPENING)
