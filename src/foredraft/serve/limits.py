"""Limits on the parts of a request whose cost would be out of proportion to their size."""

import base64
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from foredraft.data.schema import TooManyValues, limited_unpacking
from foredraft.serve.errors import ApiError

MAX_CHOICES = 64  # in one reply, over all of its prompts
MAX_MESSAGES = 2048  # some templates take quadratic time
MAX_TOOLS = 128
MAX_LISTED_TOKENS = 1024  # in logit_bias, and in stop_token_ids
MAX_PROMPT_LOGPROBS = 1 << 18  # prompt tokens times the entries for each
MAX_IMAGES = 32
MAX_PIXELS = 50_000_000  # in all of a request's images
# Parsed JSON takes up to 40 times the memory of its text, and no other thread runs meanwhile.
MAX_JSON_STRUCTURES = 1 << 16  # objects, arrays and strings
MAX_JSON_VALUES = 1 << 16  # numbers too
MAX_JSON_VALUES_WITH_IDS = 1 << 20  # on a route that takes token ids


def check_json(data: bytes, max_values: int) -> None:
    """Refuse a body with too many values, without building any."""
    if len(data) <= MAX_JSON_STRUCTURES:
        return
    without_escapes = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    num_structures = without_escapes.count(b'"') // 2
    if num_structures <= MAX_JSON_STRUCTURES:
        outside_strings = b"".join(without_escapes.split(b'"')[::2])
        num_structures += outside_strings.count(b"[") + outside_strings.count(b"{")
        if outside_strings.count(b",") > max_values:
            raise ApiError(413, f"the body has over {max_values:,} values; send less")
    if num_structures > MAX_JSON_STRUCTURES:
        raise ApiError(
            413, f"the body has over {MAX_JSON_STRUCTURES:,} objects, arrays and strings; send less"
        )


@contextmanager
def nested_json() -> Iterator[None]:
    """The same for JSON that messages hold as text, as they are read within this."""
    try:
        with limited_unpacking(MAX_JSON_STRUCTURES):
            yield
    except TooManyValues:
        problem = f"the tool calls have over {MAX_JSON_STRUCTURES:,} commas and brackets"
        raise ApiError(400, f"{problem}; send fewer, as valid JSON", "messages") from None


def check_images(sources: Sequence[Any]) -> None:
    """Only each image's header is read, since a small file may unpack to gigabytes."""
    if len(sources) > MAX_IMAGES:
        raise ApiError(400, f"a request may have {MAX_IMAGES} images at most", "messages")
    for source in sources:
        if not isinstance(source, str) or not source.startswith("data:"):
            message = "an image must be a data: URL, since the server opens no file or address"
            raise ApiError(400, message, "messages")
    if sum(map(_num_pixels, sources)) > MAX_PIXELS:
        raise ApiError(400, f"the images have over {MAX_PIXELS:,} pixels; shrink them", "messages")


def _num_pixels(data_url: str) -> int:
    """0 for an image that cannot be read. Encoding the prompt then says why."""
    with suppress(ImportError, OSError, ValueError):
        from PIL import Image

        try:
            with Image.open(io.BytesIO(base64.b64decode(data_url.partition(",")[2]))) as image:
                return image.width * image.height
        except Image.DecompressionBombError:
            return MAX_PIXELS + 1
    return 0
