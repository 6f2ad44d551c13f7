"""Served conversations, kept as records that `train --data` reads."""

import json
import logging
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from foredraft.core.errors import ForedraftError
from foredraft.core.files import user_path
from foredraft.data.readers.examples import Example
from foredraft.engine.request import Request

log = logging.getLogger(__name__)


class ConversationLog:
    """Appends each finished conversation to a JSON Lines file."""

    def __init__(self, path: Path) -> None:
        self._path = user_path(path)
        self._failing = False  # so that a lasting failure is reported once
        try:
            self._append(b"")
        except OSError as error:
            raise ForedraftError(
                f"cannot write --log-conversations {path} ({error.strerror}); give another file"
            ) from None

    def add_chat(self, example: Example, request: Request, finish_reason: str) -> None:
        """Its messages end with the answer."""
        record: dict[str, Any] = {"messages": example.messages}
        if example.tools:
            record["tools"] = example.tools
        if example.template_options:
            record["chat_template_kwargs"] = example.template_options
        self._add(record | _outcome(request, finish_reason))

    def add_completion(self, request: Request, finish_reason: str) -> None:
        mask = [0] * request.prompt_length + [1] * len(request.new_tokens)
        record = {"input_ids": request.tokens, "loss_mask": mask}
        self._add(record | _outcome(request, finish_reason))

    def _add(self, record: dict[str, Any]) -> None:
        try:
            self._append(json.dumps(record).encode() + b"\n")
            self._failing = False
        except OSError as error:  # serving matters more
            if not self._failing:
                log.warning("Conversations are not being logged (%s).", error.strerror)
            self._failing = True

    def _append(self, data: bytes) -> None:
        """Opened each time, so that the file can be rotated. Only its owner may read it."""
        with open(self._path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)


def _outcome(request: Request, finish_reason: str) -> dict[str, Any]:
    """When and how an answer ended. One that took no pass after prefill has no acceptance."""
    passes = len(request.passes)
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "finish_reason": finish_reason,
        "target_passes": passes,
        "acceptance_length": round((request.num_new_tokens - 1) / passes, 3) if passes else None,
    }
