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
from foredraft.learn.folder import LearnFolder
from foredraft.learn.live import LiveDrafter
from foredraft.learn.options import LearnConfig
from foredraft.learn.supervisor import supervising
from foredraft.serve.conversation_log import ConversationLog
from foredraft.serve.options import ServerConfig
from foredraft.serve.speculative_config import ForeignSpeculativeConfig
from foredraft.serve.translate import check_method, default_depth, translate

log = logging.getLogger(__name__)

BATCH_SIZE = 32
_SHUTDOWN_SECONDS = 10  # for slow clients to read their last bytes
_LISTEN_BACKLOG = 2048  # uvicorn's own default
_RELOAD_SIGNALS = [signal.SIGHUP] if os.name == "posix" else []

# Without --cache-gb, the KV cache may take this much.
_FREE_GPU_MEMORY_SHARE = 0.8
_HOST_MEMORY_SHARE = 0.25
_FALLBACK_BYTES = 2e9  # where the size of the host's memory is unknown
_SPARE_TOKENS = 32  # for each request, since the cache is allocated in blocks


def serve(target: str | Path, drafter: str | Path | None = None, **options: Any) -> None:
    """Serve until SIGTERM or Ctrl-C. `options` are the flags of `foredraft serve`."""
    try:
        import fastapi  # noqa: F401
        import prometheus_client  # noqa: F401
        import uvicorn  # noqa: F401
    except ImportError:
        raise ForedraftError(
            "serve needs the serve extra; run `pip install fastapi uvicorn prometheus-client`"
        ) from None
    server_config = ServerConfig.take(options)
    learn_config = LearnConfig.take(options)
    folder = LearnFolder(learn_config.learn) if learn_config.learn else None
    setup, defaults = _set_up(target, drafter, server_config.speculative_config, options, folder)
    setup.check_tree(defaults)
    with ExitStack() as stack:
        reloads: list[int] = []
        stack.enter_context(on_signals(reloads.append, _RELOAD_SIGNALS))
        listener = None
        conversation_log = None
        # These come before the weights are loaded, so that a mistake costs no time.
        if setup.parallel_dims.world.is_first_rank:
            listener = stack.enter_context(_bind(server_config))
            if server_config.log_conversations:
                conversation_log = ConversationLog(server_config.log_conversations)
        supervisor = None
        if folder:
            supervisor = stack.enter_context(supervising(learn_config, folder, setup, defaults))
        runner = Runner(setup)
        if supervisor:
            supervisor.start(runner)
        live = LiveDrafter(runner, defaults, supervisor)
        if not setup.engine_config.cache_gb and runner.target.caches:
            runner.limit_kv_cache(_default_kv_cache_bytes(runner, defaults, learns=bool(folder)))
        if setup.context(defaults) < 2:
            raise ForedraftError("the cache has no room for one request; raise --cache-gb")
        runner.capture_graphs(defaults)
        setup.expects_any_request = True  # only now, so that rarely used graphs are not captured
        # A full collection would otherwise walk all of transformers, and stall every request.
        gc.freeze()
        stack.callback(gc.unfreeze)
        signals: list[int] = []
        stack.enter_context(on_signals(signals.append))  # other ranks wait for rank 0 to drain
        runner.run_on_driver(
            lambda: _run(
                runner, live, server_config, defaults, listener, conversation_log, signals, reloads
            )
        )


def _set_up(
    target: str | Path,
    drafter: str | Path | None,
    speculative_config: str | None,
    options: dict[str, Any],
    folder: LearnFolder | None = None,
) -> tuple[Setup, DecodingConfig]:
    """The checked models, and the default options of a request."""
    config = None
    if speculative_config is not None:
        config = ForeignSpeculativeConfig.read(speculative_config)
    if config:
        drafter_from_flag = drafter is not None
        options = translate(config, target, drafter=drafter, **options)
        drafter = str(options.pop("drafter"))
        if not drafter_from_flag:
            check_method(config, drafter)
    engine_config = EngineConfig.take(options)
    options = {"batch_size": BATCH_SIZE} | options
    defaults = DecodingConfig.parse(options)
    if folder:
        drafter = folder.starting_drafter(drafter)
    setup = Setup(target, drafter, engine_config, learns=folder is not None)
    if config:
        defaults = DecodingConfig.parse(options | default_depth(options, setup.saved))
    return setup, defaults


def _run(
    runner: Runner,
    live: LiveDrafter,
    server_config: ServerConfig,
    defaults: DecodingConfig,
    listener: socket.socket | None,
    conversation_log: ConversationLog | None,
    signals: list[int],
    reloads: list[int],
) -> None:
    """Rank 0's part: the HTTP server in a new thread, and the engine in this one.

    The engine stays in this thread because it has the device, the kernels' threads and the
    signals. Those that have arrived so far are in `signals`, or for SIGHUP in `reloads`.
    """
    from foredraft.serve.app import Service
    from foredraft.serve.drafter_metrics import DrafterCollector
    from foredraft.serve.metrics import Metrics
    from foredraft.serve.worker import Worker

    assert listener is not None
    setup = runner.setup
    metrics = Metrics(setup.drafter_name)
    metrics.registry.register(DrafterCollector(live))
    worker = Worker(runner, defaults, server_config.max_queue, metrics, live)
    service = Service(
        setup=setup,
        defaults=defaults,
        worker=worker,
        metrics=metrics,
        model_name=server_config.served_model_name or setup.source.spec.name,
        api_key=server_config.api_key or os.environ.get("FOREDRAFT_API_KEY"),
        max_body_bytes=int(1e6 * server_config.max_body_mb),
        conversation_log=conversation_log,
        allowed_origins=server_config.allow_origin,
        logs_requests=server_config.log_requests,
        learns=live.supervisor is not None,
    )
    # The second Ctrl-C stops at once. Under torchrun that is the third SIGINT, since it repeats
    # the terminal's signal.
    sigints_to_abort = 3 if setup.parallel_dims.world.size > 1 else 2
    with _http_thread(service.app(), listener, server_config) as http_thread:

        def keep_running() -> bool:
            if signals and not worker.draining:
                worker.draining = True
                log.info("Finishing the requests under way. Ctrl-C again drops them.")
            return http_thread.is_alive() and signals.count(signal.SIGINT) < sigints_to_abort

        _announce(runner, listener, service.model_name, has_key=bool(service.api_key))
        worker.run(keep_running, reloads)


@contextmanager
def _http_thread(
    app: Any, listener: socket.socket, server_config: ServerConfig
) -> Iterator[threading.Thread]:
    """Serve an ASGI app in a new thread while the block runs."""
    import uvicorn

    config = uvicorn.Config(
        app, lifespan="off", log_level="error", timeout_graceful_shutdown=_SHUTDOWN_SECONDS
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    # Another server may have started to listen on the port while this one loaded.
    with _reporting_port_errors(server_config):
        listener.listen(_LISTEN_BACKLOG)
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join(_SHUTDOWN_SECONDS + 1)


def _announce(runner: Runner, listener: socket.socket, model_name: str, has_key: bool) -> None:
    host, port = listener.getsockname()[:2]
    if not has_key and not ipaddress.ip_address(host).is_loopback:
        log.warning("Anyone who can reach %s can use this server; consider --api-key.", host)
    capacity = runner.setup.capacity
    if capacity:
        size_gb = runner.kv_manager.reserved_bytes / 1e9
        log.info("The cache holds up to %d tokens (%.3g GB).", capacity, size_gb)
    if runner.setup.chat.has_template:
        log.info("%s", runner.setup.replies.syntax.description)
    url_host = f"[{host}]" if ":" in host else host  # an IPv6 address goes in brackets
    log.info("Serving %s at http://%s:%d/v1", model_name, url_host, port)


def _bind(server_config: ServerConfig) -> socket.socket:
    """A socket that has the port but does not listen yet, so that early clients are refused."""
    with _reporting_port_errors(server_config):
        addresses = socket.getaddrinfo(
            server_config.host, server_config.port, type=socket.SOCK_STREAM
        )
        family, _, _, _, address = addresses[0]
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        if os.name == "posix":  # on Windows, this option would let it take a port that is in use
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    return listener


@contextmanager
def _reporting_port_errors(server_config: ServerConfig) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ForedraftError(
            f"cannot listen on {server_config.host}:{server_config.port} ({error.strerror}); "
            "give another --host or --port"
        ) from None


def _default_kv_cache_bytes(runner: Runner, defaults: DecodingConfig, learns: bool) -> float:
    """A share of the device's memory, but no more than a full batch of whole contexts can use."""
    device = runner.target.kernels.device
    if device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device)
        room = _FREE_GPU_MEMORY_SHARE * free_bytes
    elif hasattr(os, "sysconf"):
        room = _HOST_MEMORY_SHARE * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    else:
        room = _FALLBACK_BYTES
    if learns:  # each cached token then has its hidden states too
        state_width = (len(runner.collected_aux_layers) + 1) * runner.target.spec.shape.width
        token_bytes = runner.kv_manager.token_bytes
        room *= token_bytes / (token_bytes + state_width * runner.target.kernels.dtype.itemsize)
    tokens_per_request = runner.target.spec.context + defaults.scratch + _SPARE_TOKENS
    return min(room, runner.kv_manager.budget_for(defaults.batch_size, tokens_per_request))
