"""An engine that learns, in the test's own process."""

import time
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import tiny

from foredraft.data.readers.prompts import as_examples
from foredraft.engine.config import DecodingConfig
from foredraft.engine.core import run_to_completion
from foredraft.engine.runner import Runner
from foredraft.engine.setup import EngineConfig, Setup
from foredraft.learn.folder import LearnFolder
from foredraft.learn.live import LiveDrafter
from foredraft.learn.options import LearnConfig
from foredraft.learn.supervisor import supervising

CHAIN = {"depth": 3, "width": 1, "suffix": False, "batch_size": 16, "max_new_tokens": 24}


def easy(folder):
    """Weaken a random target's layers, so that a drafter learns much of it in a few steps."""

    def weaken(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
                tensor *= 0.01

    tiny.edit_tensors(folder, weaken)
    tiny.remove_end_tokens(folder)
    return folder


def prompts(start, stop):
    return [f"Count to {number}." for number in range(start, stop)]


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def engine(target, path, drafter=None, decoding=None, **options):
    """Set up as `serve` does it. `ask` serves some prompts, and `settle` waits for learning."""
    config = LearnConfig(learn=path, **options)
    decoding = DecodingConfig(**CHAIN | (decoding or {}))
    folder = LearnFolder(path)
    setup = Setup(target, folder.starting_drafter(drafter), EngineConfig(device="cpu"), learns=True)
    with ExitStack() as stack:
        supervisor = stack.enter_context(supervising(config, folder, setup, decoding))
        runner = Runner(setup)
        supervisor.start(runner)
        live = LiveDrafter(runner, decoding, supervisor)
        core = stack.enter_context(closing(runner.new_core(decoding)))

        def ask(texts, may_store=True):
            requests = setup.requests(as_examples(texts), decoding)
            for request in requests:
                live.begin(request)
            run_to_completion(core, requests)
            for request in requests:
                live.end(request, may_store)
            live.between_steps(core)
            return requests

        def settle(is_done=lambda: not supervisor.has_work):
            until(lambda: live.between_steps(core) or is_done())
            live.between_steps(core)

        yield SimpleNamespace(
            ask=ask, settle=settle, live=live, supervisor=supervisor, runner=runner, core=core
        )


def acceptance_length(requests):
    tokens = sum(request.num_new_tokens - 1 for request in requests)
    return tokens / sum(len(request.passes) for request in requests)
