"""Images in a conversation: finding them, opening them, and the target's processor.

A message's content is a string or a list of parts, as in OpenAI's API. An image's source is a
path, a data: URL, bytes or a PIL image.
"""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from foredraft.core.errors import ForedraftError, cause_of
from foredraft.core.files import user_path
from foredraft.targets.quiet import fix_for, quiet, summary

Message = Mapping[str, Any]

_IMAGE_TYPES = ("image", "image_url")


def with_images(prompt: str | Sequence[Message], images: Sequence[Any]) -> list[Message]:
    """A copy in which the images fill the empty image parts, or else open the first user turn."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    messages = as_parts(prompt)
    placeholders = [part for part in _image_parts(messages) if _source(part) is None]
    if not placeholders:
        turn = next((message for message in messages if message["role"] == "user"), messages[0])
        image_parts = [{"type": "image", "image": image} for image in images]
        turn["content"] = image_parts + turn["content"]
        return list(messages)
    if len(placeholders) != len(images):
        raise ForedraftError(
            f"the messages have {len(placeholders)} places for {len(images)} images; "
            "make them agree"
        )
    for part, image in zip(placeholders, images, strict=True):
        part["image"] = image
    return list(messages)


def anchored(messages: Sequence[Message], folder: Path) -> list[Message]:
    """A copy whose relative image paths start from `folder`."""
    copies = as_parts(messages)
    for part in _image_parts(copies):
        source = _source(part)
        if isinstance(source, str) and not _is_url(source):
            part.clear()
            part.update(type="image", image=folder / user_path(source))
    return list(copies)


def as_parts(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """A copy in which all content is a list of parts. Some templates drop a bare string."""
    return [{**message, "content": _parts(message.get("content"))} for message in messages]


def as_text(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """A copy in which each list of text parts is one string, as text templates want it."""
    return [{**message, "content": _joined(message.get("content"))} for message in messages]


def check_parts(messages: Sequence[Message]) -> None:
    """Refuse parts other than text and images, which a template would drop silently."""
    for message in as_parts(messages):
        for part in message["content"]:
            if part.get("type") not in ("text", *_IMAGE_TYPES):
                raise ForedraftError(
                    f"a message has a part of type {part.get('type')!r}; give only text and images"
                )


def image_sources(prompt: Any) -> list[Any]:
    """The source of each image in a prompt, in order. A text or token ids have none."""
    if not isinstance(prompt, list | tuple):
        return []
    if not all(isinstance(message, Mapping) for message in prompt):
        return []
    return [_source(part) for part in _image_parts(as_parts(prompt))]


def _parts(content: Any) -> list[dict[str, Any]]:
    if not isinstance(content, list | tuple):
        content = [content] if content else []
    return [
        dict(part) if isinstance(part, Mapping) else {"type": "text", "text": part}
        for part in content
    ]


def _joined(content: Any) -> Any:
    if not isinstance(content, list | tuple):
        return content
    texts = (part.get("text", "") if isinstance(part, Mapping) else str(part) for part in content)
    return "".join(texts)


def _image_parts(messages: Sequence[Message]) -> list[dict[str, Any]]:
    parts = (part for message in messages for part in message["content"])
    return [part for part in parts if part.get("type") in _IMAGE_TYPES]


def _source(part: Mapping[str, Any]) -> Any:
    """The source, as transformers, OpenAI or `datasets` give it. None for an empty part."""
    keys = ("image", "path", "url", "image_url")
    source = next((part[key] for key in keys if part.get(key) is not None), None)
    if isinstance(source, Mapping):
        return source.get("bytes") or source.get("url") or source.get("path")
    return source


def _is_url(source: str) -> bool:
    return source.startswith(("data:", "http://", "https://"))


def _open_image(source: Any) -> Any:
    """An upright RGB image. Nothing is fetched from the network."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise ForedraftError("images need Pillow; run `pip install pillow`") from None
    if isinstance(source, Image.Image):
        return source.convert("RGB")
    if not isinstance(source, str | Path | bytes):
        raise ForedraftError("an image part names no image; give its path")
    name = f"{source!s:.200}"
    file: Path | io.BytesIO
    try:
        if isinstance(source, bytes):
            name = "in the row"
            file = io.BytesIO(source)
        elif not _is_url(str(source)):
            file = user_path(source)
        elif str(source).startswith("data:"):
            name = "data URL"
            payload = str(source).partition(",")[2]
            file = io.BytesIO(base64.b64decode(payload))
        else:
            raise ForedraftError(f"image {name} is not fetched; download it, and give its path")
        with Image.open(file) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        cause = cause_of(error)
        raise ForedraftError(f"cannot read image {name} ({cause:.100}); check that file") from None


class Processor:
    """A vision-language model's `AutoProcessor`, with errors that name the fix.

    It is loaded at the first image, so that text alone needs none of its libraries.
    """

    def __init__(
        self, name: str, folder: Path, trusted: bool, settings: Mapping[str, Any] | None = None
    ) -> None:
        """`settings` replace those of the processor's own files."""
        from transformers import AutoProcessor

        settings = settings or {}
        try:
            with quiet():
                self._processor = AutoProcessor.from_pretrained(
                    folder, **{**settings, "trust_remote_code": trusted}
                )
            # Without a processor's files, AutoProcessor gives a tokenizer, and this raises.
            self._processor.image_processor  # noqa: B018
        except Exception as error:  # processors raise many types
            raise ForedraftError(
                f"cannot load the image processor of {name} ({summary(error)}); "
                + fix_for(error, "restore its preprocessor_config.json")
            ) from None
        self._check_known(settings)

    def _check_known(self, settings: Mapping[str, Any]) -> None:
        """transformers ignores a setting that a processor lacks."""
        images = self._processor.image_processor
        declared = getattr(getattr(images, "valid_kwargs", None), "__annotations__", {})
        known = {*declared, *images.to_dict(), *self._processor.to_dict()}
        if unknown := settings.keys() - known:
            raise ForedraftError(
                f"the image processor has no setting {min(unknown)}; mend --processor-kwargs, "
                "with the keys of the model's preprocessor_config.json"
            )

    def __call__(self, messages: Sequence[Message], options: Mapping[str, Any]) -> dict[str, Any]:
        """The model's inputs for a batch of one. `options` are the chat template's."""
        messages = as_parts(messages)
        images = []
        for part in _image_parts(messages):
            image = _open_image(_source(part))
            images.append(image)
            part.clear()
            part.update(type="image", image=image)
        try:
            if options.get("chat_template"):
                return self._with_template(messages, options)
            return self._without_template(messages, images)
        except Exception as error:  # a template is a program, and may raise anything
            raise ForedraftError(
                f"the image processor failed ({summary(error)}); check the images and messages"
            ) from None

    def _with_template(
        self, messages: Sequence[Message], options: Mapping[str, Any]
    ) -> dict[str, Any]:
        keywords = {
            "tokenize": True,
            "return_dict": True,
            "return_tensors": "pt",
            "add_generation_prompt": True,
            **options,
        }
        return dict(self._processor.apply_chat_template(messages, **keywords))

    def _without_template(self, messages: Sequence[Message], images: list[Any]) -> dict[str, Any]:
        """The parts are joined, with the processor's image token in place of each image."""
        image_token = str(getattr(self._processor, "image_token", ""))
        parts = (part for message in messages for part in message["content"])
        text = "".join(part.get("text", image_token) for part in parts)
        return dict(self._processor(text=text, images=images, return_tensors="pt"))
