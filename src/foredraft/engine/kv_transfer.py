"""KV transfer, for disaggregated prefill: one engine prefills a request, and another decodes it.

The request travels as the bytes of a safetensors file. That holds the tensors of
`kv_snapshot.py`, and one more, "header", whose bytes are JSON.
"""

import json
from contextlib import closing

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from foredraft.core.errors import ForedraftError, first_line
from foredraft.data.chat.reply_syntax import ReplyStart
from foredraft.engine.config import DecodingConfig
from foredraft.engine.core import run_to_completion
from foredraft.engine.request import Request
from foredraft.engine.request_builder import EncodedPrompt
from foredraft.engine.runner import Runner

FORMAT_VERSION = 2  # 1 had no recurrent states and no latent caches


class _Header(BaseModel):
    """All that the decoding engine needs besides the snapshot."""

    format_version: int = FORMAT_VERSION
    engine: dict[str, str | None]  # `Setup.identity`, which must be the same in both engines
    options: dict[str, object]  # the decoding options that the user gave
    prompt: list[int]
    pending: int  # the first new token
    reply_start: ReplyStart | None = None  # for a chat


def prefill(runner: Runner, request: Request, options: DecodingConfig) -> bytes:
    """Run the request up to its first new token, and serialize it."""
    _check_transferable(runner, request)
    if options.logprobs is not None or options.prompt_logprobs:
        raise ForedraftError("log-probabilities are not handed over; use generate")
    request.prefill_only = True
    with closing(runner.new_local_core(options)) as core:
        run_to_completion(core, [request])
    header = _Header(
        engine=runner.setup.identity,
        # The prompt's tokens have the system message already.
        options=options.model_dump(mode="json", exclude_unset=True, exclude={"system"}),
        prompt=request.tokens[:-1],
        pending=request.tokens[-1],
        reply_start=request.reply.start if request.reply else None,
    )
    # There is no snapshot if the first token ended the request.
    return _serialize(header, request.kv_snapshot or {})


def resume(runner: Runner, data: bytes) -> Request:
    """Decode what `prefill` returned, and return the finished request."""
    header, snapshot = _deserialize(data)
    for model, fingerprint in header.engine.items():
        if runner.setup.identity.get(model) != fingerprint:
            raise ForedraftError(f"this request was prefilled with another {model}; load the same")
    options = DecodingConfig.parse(header.options)
    builder = runner.setup.builder(options)
    prompt = EncodedPrompt(runner.setup.chat.encode(header.prompt, {}), header.reply_start)
    builder.check_room(prompt, "the request")
    (request,) = runner.setup.requests_for(builder, [prompt])
    _check_transferable(runner, request)
    request.emit(header.pending, from_draft=False)
    if not request.finish_reason:
        request.kv_snapshot = snapshot
        with closing(runner.new_local_core(options)) as core:
            run_to_completion(core, [request])
    return request


def _serialize(header: _Header, snapshot: dict[str, Tensor]) -> bytes:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in snapshot.items()}
    header_bytes = bytearray(header.model_dump_json().encode())
    tensors["header"] = torch.frombuffer(header_bytes, dtype=torch.uint8)
    return save(tensors)


def _deserialize(data: bytes) -> tuple[_Header, dict[str, Tensor]]:
    try:
        tensors = load(data)
        fields = json.loads(tensors.pop("header").numpy().tobytes())
        if fields["format_version"] > FORMAT_VERSION:
            raise ForedraftError("this request was prefilled by a later release; upgrade foredraft")
        return _Header.model_validate(fields), tensors
    except (SafetensorError, ValidationError, KeyError, ValueError, TypeError) as error:
        raise ForedraftError(
            f"this is no prefilled request ({first_line(error):.80}); give what prefill returned"
        ) from None


def _check_transferable(runner: Runner, request: Request) -> None:
    if request.media or not runner.target.caches or runner.setup.parallel_dims.world.size > 1:
        raise ForedraftError(
            "only a text prompt on one rank's dense or hooked tier can be handed over; use generate"
        )
