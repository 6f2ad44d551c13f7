"""The server's options."""

from pathlib import Path

from pydantic import Field

from foredraft.core.options import Options


class ServerConfig(Options):
    """The server."""

    host: str = "127.0.0.1"
    """The address to listen on. Set a key before you open it to a network."""
    port: int = Field(8000, ge=0, le=65535)
    """0 takes a free one."""
    api_key: str | None = Field(None, min_length=1)
    """Require this bearer token. Default: FOREDRAFT_API_KEY, which `ps` does not show."""
    served_model_name: str | None = None
    """The name that clients give. Default: TARGET."""
    max_queue: int = Field(1024, ge=0)  # load generators send up to 1,000 at once by default
    """Requests that may wait beyond the batch. More get 429."""
    max_body_mb: float = Field(8.0, gt=0)
    """Larger requests get 413."""
    allow_origin: tuple[str, ...] = Field((), json_schema_extra={"metavar": "URL"})
    """Let web pages from this origin call the server (CORS). * allows any."""
    log_requests: bool = True
    """Log a line for each request, and not only for each error."""
    log_conversations: Path | None = None
    """Append each finished conversation to this file, as data for train."""
    speculative_config: str | None = None
    """vLLM's JSON, or a file with that or with TensorRT-LLM's YAML."""
