"""Served conversations, kept as records that `train --data` reads."""

import json
import logging
import os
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

    def add(self, example: Example, request: Request, answer: dict[str, Any] | None) -> None:
        """Log a chat as messages. A completion has no `answer`, and is logged as token ids."""
        if answer is None:
            mask = [0] * request.prompt_length + [1] * len(request.new_tokens)
            record: dict[str, Any] = {"input_ids": request.tokens, "loss_mask": mask}
        else:
            record = {"messages": [*example.messages, answer]}
            if example.tools:
                record["tools"] = example.tools
            if example.template_options:
                record["chat_template_kwargs"] = example.template_options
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
