"""Hidden states from a vLLM server in `extract_hidden_states` mode.

The reply to a completion request names a file on storage that we share with the server. The server
holds an exclusive flock on that name plus ".lock" until the file is whole. The reader deletes both.
"""

import time
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from foredraft.core.errors import ForedraftError, first_line
from foredraft.data.features.converter import StateConverter
from foredraft.data.features.samples import Conversation, Sample
from foredraft.data.remote import Failure, Server

_LOCK_POLL_SECONDS = 0.005


class StreamedFeatures:
    """A `FeatureSource` that asks the server, for `prefetch` conversations ahead of their use."""

    def __init__(self, server: Server, converter: StateConverter, prefetch: int) -> None:
        self._server = server
        self._converter = converter
        self._prefetch = prefetch

    def fetch(self, wanted: Iterable[Conversation]) -> Generator[Sample | None, None, None]:
        where = f"the server at {self._server.url}"
        with closing(self._server.each(self._request, wanted, self._prefetch)) as replies:
            for conversation, tensors in replies:
                if tensors is None:
                    yield None
                else:
                    yield self._converter.sample(conversation, tensors, where)

    def _request(self, conversation: Conversation) -> dict[str, Tensor]:
        tokens = conversation.tokens[:-1]
        reply = self._server.post("completions", {"prompt": tokens, "max_tokens": 1})
        tensors = take_states(reply, self._server.timeout)
        if tensors is None:
            raise ForedraftError(
                f"the server at {self._server.url} gave no hidden_states_path; "
                "start vLLM with the extract_hidden_states method and its connector"
            )
        if tensors["token_ids"].tolist() != tokens:
            raise Failure("wrote the states of other tokens")
        if not tensors["hidden_states"].isfinite().all():
            raise Failure("wrote states that are not finite")
        return tensors


def take_states(reply: Mapping[str, Any], timeout: float) -> dict[str, Tensor] | None:
    """Read and delete the file that a reply names, if it names one."""
    params = reply.get("kv_transfer_params")
    name = params.get("hidden_states_path") if isinstance(params, dict) else None
    if not isinstance(name, str):
        return None
    path = Path(name)
    lock = Path(f"{name}.lock")
    try:
        _wait_until_unlocked(lock, timeout)
        tensors = load(path.read_bytes())
    except FileNotFoundError:
        raise Failure(f"named {name}, which is not here; share its storage path") from None
    except (OSError, SafetensorError) as error:
        raise Failure(f"named {name}, which is unreadable ({first_line(error):.80})") from None
    # The name came over the network, so nothing is deleted until it proves to hold states.
    if not {"token_ids", "hidden_states"} <= tensors.keys():
        raise Failure(f"named {name}, which holds no hidden states")
    try:
        path.unlink()
        lock.unlink(missing_ok=True)
    except OSError as error:
        raise ForedraftError(
            f"cannot delete {name} ({error.strerror}), so the disk would fill; allow it"
        ) from None
    return tensors


def _wait_until_unlocked(lock: Path, timeout: float) -> None:
    import fcntl  # not on Windows, where vLLM does not run either

    deadline = time.monotonic() + timeout
    with suppress(FileNotFoundError), lock.open("rb") as file:  # the server may use no lock
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise Failure(f"held {lock} for over {timeout:g} seconds") from None
                time.sleep(_LOCK_POLL_SECONDS)
