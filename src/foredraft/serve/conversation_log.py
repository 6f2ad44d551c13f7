"""Served conversations, kept as rows that `train --data` reads."""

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
    def __init__(self, path: Path) -> None:
        self._path, self._failing = user_path(path), False
        try:
            self._append(b"")
        except OSError as error:
            raise ForedraftError(
                f"cannot write --log-conversations {path} ({error.strerror}); give another file"
            ) from None

    def add(self, row: Example, request: Request, answer: dict[str, Any] | None) -> None:
        """Without a chat's `answer`, the tokens are kept."""
        if answer is None:
            mask = [int(at >= request.prompt_length) for at in range(len(request.tokens))]
            record: dict[str, Any] = {"input_ids": request.tokens, "loss_mask": mask}
        else:
            record = {"messages": [*row.messages, answer]}
            if row.tools:
                record["tools"] = row.tools
            if row.template_options:
                record["chat_template_kwargs"] = row.template_options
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
