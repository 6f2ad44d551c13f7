"""Starting the server, and stopping it once its requests are done."""

import gc
import ipaddress
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from foredraft.core.errors import ForedraftError
from foredraft.core.stop import on_signals
from foredraft.engine.config import DecodingConfig
from foredraft.engine.runner import Runner
from foredraft.engine.setup import EngineConfig, Setup
from foredraft.serve.conversation_log import ConversationLog
from foredraft.serve.options import ServerConfig
from foredraft.serve.speculative_config import ForeignSpeculativeConfig
from foredraft.serve.translate import check_method, default_depth, translate

log = logging.getLogger(__name__)

BATCH_SIZE = 32
_LAST_WRITES = 10  # seconds for slow clients to read their last bytes


def serve(target: str | Path, drafter: str | Path | None = None, **options: Any) -> None:
    """Until SIGTERM or Ctrl-C. `options` are the flags of `foredraft serve`."""
    try:
        import fastapi  # noqa: F401
        import prometheus_client  # noqa: F401
        import uvicorn  # noqa: F401
    except ImportError:
        raise ForedraftError(
            "serve needs the serve extra; run `pip install fastapi uvicorn prometheus-client`"
        ) from None
    serving = ServerConfig.take(options)
    setup, defaults = _set_up(target, drafter, serving.speculative_config, options)
    engine_config = setup.engine_config
    setup.check_tree(defaults)
    with ExitStack() as stack:
        listener = conversation_log = None
        if (
            setup.parallel_dims.world.is_first_rank
        ):  # before the weights, so that a mistake costs no time
            listener = stack.enter_context(_bind(serving))
            conversation_log = (
                ConversationLog(serving.log_conversations) if serving.log_conversations else None
            )
        runner = Runner(setup)
        if not engine_config.cache_gb and runner.target.caches:
            runner.limit_kv_cache(_usual_budget(runner, defaults))
        if setup.context(defaults) < 2:
            raise ForedraftError("the cache has no room for one request; raise --cache-gb")
        # A full collection would otherwise walk all of transformers, and stall every request.
        gc.freeze()
        stack.callback(gc.unfreeze)
        stops: list[int] = []
        stack.enter_context(on_signals(stops.append))  # other ranks wait for rank 0 to drain
        runner.run_on_driver(
            lambda: _run(runner, serving, defaults, listener, conversation_log, stops)
        )


def _set_up(
    target: str | Path,
    drafter: str | Path | None,
    speculative_config: str | None,
    options: dict[str, Any],
) -> tuple[Setup, DecodingConfig]:
    """The checked models, and the default options of a request."""
    config = (
        None if speculative_config is None else ForeignSpeculativeConfig.read(speculative_config)
    )
    if config:
        drafter_from_flag = drafter is not None
        options = translate(config, target, drafter=drafter, **options)
        drafter = str(options.pop("drafter"))
        if not drafter_from_flag:
            check_method(config, drafter)
    engine_config = EngineConfig.take(options)
    options = {"batch_size": BATCH_SIZE} | options
    defaults = DecodingConfig.parse(options)
    setup = Setup(target, drafter, engine_config)
    if config:
        defaults = DecodingConfig.parse(options | default_depth(options, setup.saved))
    return setup, defaults


def _run(
    runner: Runner,
    serving: ServerConfig,
    defaults: DecodingConfig,
    listener: Any,
    conversation_log: ConversationLog | None,
    stops: list[int],
) -> None:
    import uvicorn

    from foredraft.serve.app import Service
    from foredraft.serve.metrics import Metrics
    from foredraft.serve.worker import Worker

    setup, metrics = runner.setup, Metrics()
    worker = Worker(runner, defaults, serving.max_queue, metrics)
    name = serving.served_model_name or setup.source.spec.name
    key, body = (
        serving.api_key or os.environ.get("FOREDRAFT_API_KEY"),
        int(1e6 * serving.max_body_mb),
    )
    app = Service(setup, defaults, worker, metrics, name, key, body, conversation_log).app()
    settings: dict[str, Any] = {"log_level": "error", "timeout_graceful_shutdown": _LAST_WRITES}
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", **settings))
    # The loop keeps this thread, which has the device, the kernels' threads and the signals.
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    with _naming_the_port(serving):  # another server may have bound it while this one loaded
        listener.listen(2048)
    thread.start()
    host, port = listener.getsockname()[:2]
    if not key and not ipaddress.ip_address(host).is_loopback:
        log.warning("Anyone who can reach %s can use this server; consider --api-key.", host)
    if setup.capacity:
        size = setup.capacity * runner.kv_manager.token_bytes / 1e9
        log.info("The cache holds up to %d tokens (%.3g GB).", setup.capacity, size)
    log.info("Serving %s at http://%s:%d/v1", name, f"[{host}]" if ":" in host else host, port)

    def alive() -> bool:
        if stops and not worker.draining:
            worker.draining = True
            log.info("Finishing the requests under way. Ctrl-C again drops them.")
        # torchrun repeats the terminal's signal.
        return thread.is_alive() and stops.count(signal.SIGINT) < 2 + (
            setup.parallel_dims.world.size > 1
        )

    try:
        worker.run(alive)
    finally:
        server.should_exit = True
        thread.join(_LAST_WRITES + 1)


def _bind(serving: ServerConfig) -> socket.socket:
    with _naming_the_port(serving):
        family, *_, address = socket.getaddrinfo(
            serving.host, serving.port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind(address)
    return listener


@contextmanager
def _naming_the_port(serving: ServerConfig) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ForedraftError(
            f"cannot listen on {serving.host}:{serving.port} ({error.strerror}); "
            "give another --host or --port"
        ) from None


def _usual_budget(runner: Runner, defaults: DecodingConfig) -> float:
    """In bytes: never more than a full batch of whole contexts can use."""
    device = runner.target.kernels.device
    if device.type == "cuda":
        room = 0.8 * torch.cuda.mem_get_info(device)[0]
    elif hasattr(os, "sysconf"):
        room = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 4
    else:
        room = 2e9
    tokens = defaults.batch_size * (runner.target.spec.context + defaults.scratch + 32)
    return min(room, tokens * runner.kv_manager.token_bytes)
