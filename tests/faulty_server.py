"""The command line, with a fault planted in the engine for one prompt."""

import sys

from foredraft.cli.main import main
from foredraft.engine.request import Request

POISONED = [*range(10, 50), 99]


def plant_fault():
    """Raise at a poisoned prompt's third new token: mid-step, with the KV cache half updated."""
    emit = Request.emit

    def failing_emit(request, token, from_draft):
        if request.tokens[: request.prompt_length] == POISONED and request.num_new_tokens == 2:
            raise RuntimeError("planted fault")
        emit(request, token, from_draft)

    Request.emit = failing_emit


if __name__ == "__main__":
    plant_fault()
    sys.exit(main(sys.argv[1:]))
