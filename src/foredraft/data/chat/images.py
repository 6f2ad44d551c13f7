"""Images in a conversation: finding them, opening them, and the target's processor."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.files import user_path
from foredraft.targets.quiet import fix_for, quiet, summary

Message = Mapping[str, Any]


def with_images(prompt: str | Sequence[Message], images: Sequence[Any]) -> list[Message]:
    """The images fill the conversation's empty image parts, or else open its first user turn."""
    messages = as_parts(
        [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    )
    empty = [part for part in _image_parts(messages) if _source(part) is None]
    if empty and len(empty) != len(images):
        raise ForedraftError(
            f"the messages have {len(empty)} places for {len(images)} images; make them agree"
        )
    for part, image in zip(empty, images, strict=False):
        part["image"] = image
    if not empty:
        turn = next((each for each in messages if each["role"] == "user"), messages[0])
        turn["content"][:0] = [{"type": "image", "image": image} for image in images]
    return list(messages)


def anchored(messages: Sequence[Message], folder: Path) -> list[Message]:
    """A copy whose relative image paths start from `folder`."""
    copies = as_parts(messages)
    for part in _image_parts(copies):
        if isinstance(source := _source(part), str) and not _is_url(source):
            part.clear()
            part.update(type="image", image=folder / user_path(source))
    return list(copies)


def as_parts(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """A copy in which all content is a list of parts. Some templates drop a bare string."""

    def parts(content: Any) -> list[Any]:
        listed = content if isinstance(content, list | tuple) else [content] if content else []
        return [dict(p) if isinstance(p, Mapping) else {"type": "text", "text": p} for p in listed]

    return [{**message, "content": parts(message.get("content"))} for message in messages]


def as_text(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """A copy in which each list of text parts is one string, as text templates want it."""

    def text(content: Any) -> Any:
        if not isinstance(content, list | tuple):
            return content
        return "".join(p.get("text", "") if isinstance(p, Mapping) else str(p) for p in content)

    return [{**message, "content": text(message.get("content"))} for message in messages]


def check_parts(messages: Sequence[Message]) -> None:
    """A template would drop any other kind without a word."""
    for part in (part for message in as_parts(messages) for part in message["content"]):
        if part.get("type") not in ("text", "image", "image_url"):
            raise ForedraftError(
                f"a message has a part of type {part.get('type')!r}; give only text and images"
            )


def image_sources(prompt: Any) -> list[Any]:
    if not isinstance(prompt, list | tuple) or not all(isinstance(m, Mapping) for m in prompt):
        return []
    return [_source(part) for part in _image_parts(as_parts(prompt))]


def _image_parts(messages: Sequence[Message]) -> list[dict[str, Any]]:
    parts = (part for message in messages for part in message["content"])
    return [part for part in parts if part.get("type") in ("image", "image_url")]


def _source(part: Mapping[str, Any]) -> Any:
    keys = ("image", "path", "url", "image_url")
    source = next((part[key] for key in keys if part.get(key) is not None), None)
    if isinstance(source, Mapping):
        return source.get("bytes") or source.get("url") or source.get("path")
    return source


def _is_url(source: str) -> bool:
    return source.startswith(("data:", "http://", "https://"))


def _open(source: Any) -> Any:
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise ForedraftError("images need Pillow; run `pip install pillow`") from None
    if isinstance(source, Image.Image):
        return source.convert("RGB")
    if not isinstance(source, str | Path | bytes):
        raise ForedraftError("an image part names no image; give its path")
    name = f"{source!s:.200}"
    try:
        file: Any
        if isinstance(source, bytes):
            name, file = "in the row", io.BytesIO(source)
        elif not _is_url(str(source)):
            file = user_path(source)
        elif str(source).startswith("data:"):
            name, file = "data URL", io.BytesIO(base64.b64decode(str(source).partition(",")[2]))
        else:
            raise ForedraftError(f"image {name} is not fetched; download it, and give its path")
        with Image.open(file) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise ForedraftError(f"cannot read image {name} ({cause:.100}); check that file") from None


class Processor:
    """Loaded at the first image, so that text alone needs none of its libraries."""

    def __init__(self, name: str, folder: Path, trusted: bool) -> None:
        from transformers import AutoProcessor

        try:
            with quiet():
                self._processor = AutoProcessor.from_pretrained(folder, trust_remote_code=trusted)
            self._processor.image_processor  # noqa: B018 (given no files, it is only a tokenizer)
        except Exception as error:  # processors raise many types
            raise ForedraftError(
                f"cannot load the image processor of {name} ({summary(error)}); "
                + fix_for(error, "restore its preprocessor_config.json")
            ) from None

    def __call__(self, messages: Sequence[Message], options: Mapping[str, Any]) -> dict[str, Any]:
        """The model's inputs for a batch of one. `options` are the chat template's."""
        copies, images = as_parts(messages), []
        for part in _image_parts(copies):
            images.append(_open(_source(part)))
            part.clear()
            part.update(type="image", image=images[-1])
        try:
            if options.get("chat_template"):
                settings: dict[str, Any] = {"tokenize": True, "return_dict": True}
                settings["return_tensors"] = "pt"
                settings |= {"add_generation_prompt": True, **options}
                inputs = self._processor.apply_chat_template(copies, **settings)
            else:
                mark = getattr(self._processor, "image_token", "")
                text = "".join(p.get("text", str(mark)) for m in copies for p in m["content"])
                inputs = self._processor(text=text, images=images, return_tensors="pt")
        except Exception as error:  # a template is a program, and may raise anything
            raise ForedraftError(
                f"the image processor failed ({summary(error)}); check the images and messages"
            ) from None
        return dict(inputs)
