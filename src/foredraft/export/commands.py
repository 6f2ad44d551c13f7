"""The shell commands with which each engine serves an exported drafter."""

import shlex
from dataclasses import dataclass

from foredraft.export.names import Place
from foredraft.methods.checkpoint.llama_cpp import GGUF_FILE
from foredraft.methods.checkpoint.serving import TRTLLM_FILE, engine_flags

_TARGET_FILE = "target.gguf"


@dataclass(frozen=True)
class Serving:
    """How an engine is to run an export."""

    engine: str
    method: str  # its name in vLLM
    depth: int
    in_target: bool  # whether the export is a whole target, with its MTP modules
    needs_converting: bool = False  # for llama.cpp: a plug-in's method, which writes no GGUF file
    runs_remote_code: bool = False  # of the target's

    def commands(self, target: Place, export: Place) -> str:
        """One command a line. The last one serves, and any others fetch or convert its files."""
        script = _Script()
        if self.in_target:
            target = export
        if self.engine == "llamacpp":
            self._add_llama_cpp(script, target, export)
        elif self.engine == "trtllm":
            self._add_trtllm(script, target, export)
        elif self.engine == "speculators" and target.is_plain_hub_id and not self.runs_remote_code:
            script.add("vllm", "serve", export.name)  # its files name the target
        else:
            self._add_vllm_or_sglang(script, target, export)
        return "\n".join(script.lines)

    def _add_vllm_or_sglang(self, script: "_Script", target: Place, export: Place) -> None:
        drafter = None if self.in_target else export.name
        model = script.model_arguments(target)
        model += ["--trust-remote-code"] * self.runs_remote_code
        if self.engine == "sglang":
            flags = engine_flags("sglang", self.method, self.depth, drafter)
            script.add("sglang", "serve", "--model-path", *model, *flags)
        else:
            flags = engine_flags("vllm", self.method, self.depth, drafter)
            script.add("vllm", "serve", *model, *flags)

    def _add_trtllm(self, script: "_Script", target: Place, export: Place) -> None:
        """Its settings name the drafter as ".", so it runs in the export's folder."""
        folder = script.folder_of(export)
        model = ["."] if self.in_target else script.model_arguments(target, inside=folder)
        model += ["--trust_remote_code"] * self.runs_remote_code
        script.add("env", "-C", folder, "trtllm-serve", *model, "--config", TRTLLM_FILE)

    def _add_llama_cpp(self, script: "_Script", target: Place, export: Place) -> None:
        convert = ("python", "convert_hf_to_gguf.py")
        drafter = None
        if not self.in_target:
            folder = script.folder_of(export)
            drafter = f"{folder}/{GGUF_FILE}"
            if self.needs_converting:
                of_target = ("--target-model-dir", script.folder_of(target))
                script.add(*convert, folder, "--outtype", "bf16", *of_target, "--outfile", drafter)
        if target.gguf_file:
            model = f"{script.folder_of(target, only=target.gguf_file)}/{target.gguf_file}"
        elif target.is_local_gguf:
            model = target.path
        else:
            model = _TARGET_FILE
            script.add(*convert, script.folder_of(target), "--outfile", model)
        flags = engine_flags("llamacpp", self.method, self.depth, drafter)
        script.add("llama-server", "-m", model, *flags)


class _Script:
    """Shell commands, with the downloads that they need before them."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def add(self, *words: str) -> None:
        line = shlex.join(words)
        if line not in self.lines:
            self.lines.append(line)

    def folder_of(self, place: Place, only: str | None = None, inside: str | None = None) -> str:
        """A local folder with its files, or `only` that one. It is relative to `inside`, if any."""
        hub = place.hub
        if hub is None:
            return place.path
        folder = hub.repo.replace("/", "--")
        words = ["hf", "download", hub.repo]
        if hub.revision:
            words += ["--revision", hub.revision]
        prefix = f"{hub.subfolder}/" if hub.subfolder else ""
        if prefix or only:
            words += ["--include", prefix + _all_shards(only or "*")]
        self.add(*words, "--local-dir", f"{inside}/{folder}" if inside else folder)
        return f"{folder}/{hub.subfolder}" if hub.subfolder else folder

    def model_arguments(self, place: Place, inside: str | None = None) -> list[str]:
        """How a server's command names its model. None of them takes a subfolder."""
        hub = place.hub
        if hub is None or hub.subfolder:
            return [self.folder_of(place, inside=inside)]
        return [hub.repo, "--revision", hub.revision] if hub.revision else [hub.repo]


def _all_shards(file: str) -> str:
    """A pattern for a split GGUF file's shards, from the name of its first."""
    return file.replace("-00001-of-", "-*-of-")
