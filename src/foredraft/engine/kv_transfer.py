"""A prefilled request as bytes, so that another engine can decode it. They are safetensors."""

import json
from contextlib import closing

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load, save

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.span import HiddenStates
from foredraft.data.readers.examples import Example
from foredraft.engine.config import DecodingConfig
from foredraft.engine.core import EngineCore
from foredraft.engine.request import Request
from foredraft.engine.runner import Runner

FORMAT_VERSION = 1


class _Header(BaseModel):
    format_version: int = FORMAT_VERSION
    engine: dict[str, str | None]  # what both ends must have alike
    options: dict[str, object]
    prompt: list[int]
    pending: int


@torch.inference_mode()
def prefill(runner: Runner, request: Request, options: DecodingConfig) -> bytes:
    _check(runner, request)
    with closing(runner.new_local_core(options)) as loop:
        loop.add_request(request)
        while not request.from_draft:
            loop.step()
        tensors = {} if request.finish_reason else _slot(runner, loop, request)
    header = _Header(
        engine=runner.setup.identity,
        options=options.model_dump(mode="json", exclude_unset=True),
        prompt=request.tokens[:-1],
        pending=request.tokens[-1],
    )
    text = torch.frombuffer(bytearray(header.model_dump_json().encode()), dtype=torch.uint8)
    return save(
        {name: each.cpu().contiguous() for name, each in tensors.items()} | {"header": text}
    )


@torch.inference_mode()
def resume(runner: Runner, data: bytes) -> Request:
    """The request, decoded to its end."""
    header, tensors = _read(data)
    for part, theirs in header.engine.items():
        if runner.setup.identity.get(part) != theirs:
            raise ForedraftError(f"this request was prefilled with another {part}; load the same")
    options = DecodingConfig.parse(header.options)
    (request,) = runner.setup.requests([Example(header.prompt, "the request")], options)
    _check(runner, request)
    request.emit(header.pending, from_draft=False)
    if request.finish_reason:
        return request
    with closing(runner.new_local_core(options)) as loop:
        request.slot, request.num_computed_tokens = (
            runner.kv_manager.allocate_slot(),
            request.prompt_length,
        )
        loop.scheduler.running.append(request)
        drafter, place = (
            loop.scheduler._proposer and loop.scheduler._proposer.drafter,
            runner.target.kernels.place,
        )
        caches = [*runner.target.caches, *(drafter.caches if drafter else ())]
        if len(caches) != sum(key.startswith("cache.") for key in tensors):
            raise ForedraftError("this request was prefilled with another mtp_mode; load the same")
        for index, cache in enumerate(caches):
            cache.write(request.slot, tensors[f"cache.{index}"])
        if drafter:
            carried = {key.split(".")[1]: t for key, t in tensors.items() if "carried." in key}
            drafter.carry(request.slot, {int(key): place(t) for key, t in carried.items()})
        if loop.scheduler._proposer:
            parts = (place(tensors.get(name, torch.empty(1, 0))) for name in ("taps", "final"))
            loop.scheduler._proposer.adopt(request, HiddenStates(*parts))
        while not request.finish_reason:
            loop.step()
    return request


def _slot(runner: Runner, loop: EngineCore, request: Request) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    drafter = loop.scheduler._proposer and loop.scheduler._proposer.drafter
    if loop.scheduler._proposer and drafter:
        (last,) = loop.scheduler._proposer.take_pending_states([request], max_length=1)
        tensors |= {"taps": last.aux_states, "final": last.final}
        tensors |= {f"carried.{key}": t for key, t in drafter.carried(request.slot).items()}
    for index, cache in enumerate([*runner.target.caches, *(drafter.caches if drafter else ())]):
        tensors[f"cache.{index}"] = cache.read(request.slot, request.num_computed_tokens)
    return tensors


def _read(data: bytes) -> tuple[_Header, dict[str, torch.Tensor]]:
    try:
        tensors = load(data)
        raw = json.loads(tensors.pop("header").numpy().tobytes())
        if raw["format_version"] > FORMAT_VERSION:
            raise ForedraftError("this request was prefilled by a later release; upgrade foredraft")
        return _Header.model_validate(raw), tensors
    except (SafetensorError, ValidationError, KeyError, ValueError, TypeError) as error:
        raise ForedraftError(
            f"this is no prefilled request ({first_line(error):.80}); give what prefill returned"
        ) from None


def _check(runner: Runner, request: Request) -> None:
    if request.media or not runner.target.caches or runner.setup.parallel_dims.world.size > 1:
        raise ForedraftError(
            "only a text prompt on one rank's dense or hooked tier can be handed over; use generate"
        )
