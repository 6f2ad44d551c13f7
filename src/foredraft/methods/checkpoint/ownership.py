"""Telling the files that foredraft wrote in a folder from the user's, which it never deletes.

Each file is recognized by its content, not by its name.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from foredraft.core.digest import digest_value
from foredraft.core.errors import ForedraftError
from foredraft.core.files import read_json
from foredraft.methods.checkpoint.files import CONFIG
from foredraft.methods.checkpoint.llama_cpp import GGUF_FILE, GGUF_VERSION_KEY
from foredraft.methods.checkpoint.serving import TRTLLM_FILE
from foredraft.targets.gguf.header import read_header

CARD = "README.md"
RUN_RECORD = "run.json"

# A model card ends with a seal: a comment with the digest of the text before it.
_SEAL = "\n<!-- foredraft wrote this card: {} -->\n"
_SEALED = re.compile("(.*)" + _SEAL.format("([0-9a-f]+)"), re.DOTALL)
_CARD_TITLE = re.compile(r"^- foredraft$.*^# \S+ drafter for ", re.DOTALL | re.MULTILINE)
# Release 0.1.0 sealed no card, so its cards are known by their whole layout.
_RELEASED_CARD = re.compile(
    r"---\n(base_model: .*\n)?tags:\n- speculative-decoding\n- \S+\n- foredraft\n---\n\n"
    r"# \S+ drafter for .*\n\nIt speeds that model up with the same output\. For [\w. -]+:\n\n"
    r"```sh\n(.*\n){1,2}```\n\n"
    r"(- (Taps \(.*\)|Draft vocabulary|Longest training text|RoPE): .*\n)+\n## Measured\n\n"
    r"(Nothing has been measured\.\n|(- (In training for|Decoding these files) .*\.\n)+)"
)


def json_in(path: Path) -> dict[str, Any]:
    """The JSON object in a file, or an empty one if the file is missing or holds none."""
    try:
        return read_json(path)
    except ForedraftError:
        return {}


def has_our_config(folder: Path) -> bool:
    """Whether the folder's config.json has the section that foredraft adds."""
    section = json_in(folder / CONFIG).get("foredraft")
    return isinstance(section, dict) and {"format_version", "method"} <= section.keys()


def is_run_record(path: Path) -> bool:
    """Whether a file is the run.json that a finished training run leaves."""
    record = json_in(path)
    settings = record.get("settings")
    return isinstance(settings, dict) and "the target" in settings and "result" in record


def seal_card(folder: Path) -> None:
    """End the model card with its own digest, so that a later edit shows."""
    text = (folder / CARD).read_text(encoding="utf-8")
    (folder / CARD).write_text(text + _SEAL.format(digest_value(text)), encoding="utf-8")


def check_descriptions(folder: Path) -> None:
    """Refuse to replace a drafter whose card or engine settings the user has edited.

    They could be neither deleted, nor left to describe a drafter that is gone.
    """
    card = _text_in(folder / CARD)
    settings = _text_in(folder / TRTLLM_FILE)
    edited = None
    if _CARD_TITLE.search(card) and not _is_our_card(card):
        edited = CARD
    elif settings and not _is_our_trtllm_file(settings):
        edited = TRTLLM_FILE
    if edited:
        raise ForedraftError(
            f"{folder / edited} was edited, and describes the drafter that would be replaced; "
            "move it away, or give another folder"
        )


def remove_descriptions(folder: Path) -> None:
    """Delete the model card, the engines' files and the run record, where they are ours."""
    if _is_our_card(_text_in(folder / CARD)):
        (folder / CARD).unlink()
    if _is_our_trtllm_file(_text_in(folder / TRTLLM_FILE)):
        (folder / TRTLLM_FILE).unlink()
    if _is_our_gguf_file(folder / GGUF_FILE):
        (folder / GGUF_FILE).unlink()
    if is_run_record(folder / RUN_RECORD):
        (folder / RUN_RECORD).unlink()


def holds_something_else(folder: Path, path: Path) -> ForedraftError:
    """The error for an output folder that holds a file of the user's."""
    return ForedraftError(
        f"--out {folder} holds something else ({path.relative_to(folder)}); "
        "move that away, or give a new or empty folder"
    )


def holds_a_drafter(folder: Path, remark: str = "") -> ForedraftError:
    """The error for an output folder that holds a drafter, without --overwrite."""
    return ForedraftError(
        f"--out {folder} already holds a drafter{remark}; give another folder, or pass --overwrite"
    )


def _is_our_card(text: str) -> bool:
    """Whether foredraft wrote this model card, and nobody has edited it."""
    sealed = _SEALED.fullmatch(text)
    if sealed:
        body, digest = sealed.groups()
        return digest_value(body) == digest
    return _RELEASED_CARD.fullmatch(text) is not None


def _is_our_trtllm_file(text: str) -> bool:
    """Whether the text is laid out as export writes it: one section, and no comment."""
    try:
        settings = yaml.safe_load(text)
    except yaml.YAMLError:
        return False
    is_one_section = isinstance(settings, dict) and list(settings) == ["speculative_config"]
    return is_one_section and text == yaml.safe_dump(settings, sort_keys=False)


def _is_our_gguf_file(path: Path) -> bool:
    try:
        return GGUF_VERSION_KEY in read_header(path).metadata
    except ForedraftError:  # there is no such file, or it is no GGUF
        return False


def _text_in(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:  # there is no such file
        return ""
