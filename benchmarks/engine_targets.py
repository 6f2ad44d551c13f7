"""Writes the table of the model families from which an engine takes no hidden states.

It reads the engines' source and runs none of it. A family is listed only if the engine has its own
code for it, and that code lacks the hook.
"""

import argparse
import ast
import json
import re
from collections.abc import Iterable
from pathlib import Path

from transformers.models.auto import modeling_auto

from foredraft.methods.checkpoint.engine_targets import TABLE

Support = dict[str, bool]  # by the name that a config's `architectures` has


class Classes:
    """The classes that some files define. A name is looked up in its own file first."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.modules = {file: ast.parse(file.read_bytes()) for file in sorted(files)}
        self._by_name: dict[str, dict[Path, ast.ClassDef]] = {}
        for file, module in self.modules.items():
            for node in module.body:
                if isinstance(node, ast.ClassDef):
                    self._by_name.setdefault(node.name, {})[file] = node

    def has(self, name: str, member: str, file: Path | None = None, seen: tuple = ()) -> bool:
        """Whether a class of this name, or one of its bases, defines the member."""
        places = self._by_name.get(name, {})
        if file in places and places[file] not in seen:
            places = {file: places[file]}
        for place, node in places.items():
            if node in seen:
                continue
            for each in node.body:
                if member in (getattr(each, "name", None), _assigned_name(each)):
                    return True
            bases = [ast.unparse(base).split("[")[0].split(".")[-1] for base in node.bases]
            if any(self.has(base, member, place, (*seen, node)) for base in bases):
                return True
        return False

    def delegates(self, name: str) -> bool:
        """Whether it may pass any attribute on to a model that it wraps."""
        return self.has(name, "__getattr__")


def _assigned_name(node: ast.AST) -> str | None:
    target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
    return getattr(target, "id", None)


def vllm_support(package: Path) -> Support:
    classes = Classes(
        [*package.glob("model_executor/models/**/*.py"), *package.glob("models/**/*.py")]
    )
    registry = (package / "model_executor/models/registry.py").read_text()
    support: Support = {}
    for architecture, name in re.findall(r'"(\w+)": \(\s*"[\w.]+",\s*"(\w+)"', registry):
        has_hook = classes.has(name, "supports_eagle3") or classes.delegates(name)
        support[architecture] = support.get(architecture, False) or has_hook
    return support


def sglang_support(classes: Classes, *hooks: str) -> Support:
    support = {}
    for file, module in classes.modules.items():
        entries = [node for node in module.body if _assigned_name(node) == "EntryClass"]
        for name in re.findall(r"\w+", " ".join(ast.unparse(each.value) for each in entries)):
            has_hook = any(classes.has(name, hook, file) for hook in hooks)
            support[name] = has_hook or classes.delegates(name)
    return support


def llama_cpp_support(root: Path) -> Support:
    """From a config's architecture to the converter's, and from that to the class of its graph."""
    classes = Classes(root.glob("conversion/*.py"))
    nodes = [node for each in classes.modules.values() for node in each.body]
    converters = {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}

    def arch_of(node: ast.ClassDef) -> str | None:
        for each in node.body:
            if _assigned_name(each) == "model_arch" and each.value:
                return ast.unparse(each.value).split(".")[-1]
        bases = [converters[name] for name in map(ast.unparse, node.bases) if name in converters]
        return next(filter(None, map(arch_of, bases)), None)

    factory = (root / "src/llama-model.cpp").read_text()
    models = dict(re.findall(r"case LLM_ARCH_(\w+):\s*return new (\w+)\(", factory))
    with_hook = set()
    for file in root.glob("src/models/*.cpp"):
        if "t_layer_inp" in file.read_text():
            with_hook |= set(re.findall(r"(llama_model_\w+)::graph", file.read_text()))
    for declaration in (root / "src/models/models.h").read_text().split("\nstruct ")[1:]:
        name, *others = re.findall(r"llama_model_\w+", declaration) or [""]
        if with_hook & set(others):  # it derives from one, or borrows its graph
            with_hook.add(name)

    support = {}
    for node in converters.values():
        arch = arch_of(node)
        for call in node.decorator_list:
            if arch in models and ast.unparse(call).startswith("ModelBase.register"):
                support |= {each.value: models[arch] in with_hook for each in call.args}
    return support


def families_without(support: Support) -> list[str]:
    verdicts: dict[str, list[bool]] = {}
    for mapping in (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ):
        for family, architecture in mapping.items():
            if architecture in support:
                verdicts.setdefault(family, []).append(support[architecture])
    return sorted(family for family, found in verdicts.items() if not any(found))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm", type=Path, help="the package's folder, from its wheel")
    parser.add_argument("sglang", type=Path, help="the same")
    parser.add_argument("llama_cpp", type=Path, help="the source tree")
    args = parser.parse_args()
    sglang = Classes(args.sglang.glob("srt/models/**/*.py"))
    dflash_hook = "set_dflash_layers_to_capture"
    support = {
        "vllm": vllm_support(args.vllm),
        "sglang/eagle3": sglang_support(sglang, "set_eagle3_layers_to_capture"),
        "sglang/dflash": sglang_support(sglang, dflash_hook),
        "sglang/dspark": sglang_support(sglang, dflash_hook, "set_dspark_layers_to_capture"),
        "llamacpp": llama_cpp_support(args.llama_cpp),
    }
    lines = [
        f"  {json.dumps(key)}: {json.dumps(families_without(each))}"
        for key, each in support.items()
    ]
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
