"""The names that release 0.1.0 gave to plug-ins. Nothing in foredraft itself uses them.

An import hook builds each of that release's modules from today's, when a plug-in imports it. Only
then are the old names of members added, so a process with no such plug-in is unaffected.
"""

import importlib
import inspect
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# In each table the released name comes first, and then today's.
_MODULES = {
    "foredraft.methods.interface": "foredraft.methods.base",
    "foredraft.methods.network": "foredraft.methods.checkpoint.drafter_checkpoint",
    "foredraft.methods.student": "foredraft.methods.training.trainable",
    "foredraft.methods.vocabulary": "foredraft.methods.training.vocabulary",
}
_CLASSES = {
    "Cache": "PagedKVCache",
    "Doubt": "Hypothesis",
    "Drafter": "Drafter",
    "Ends": "EmbeddingAndHead",
    "Features": "HiddenStates",
    "Growth": "RootExpansion",
    "Guess": "DraftNode",
    "Heard": "PendingStates",
    "Network": "DrafterCheckpoint",
    "Recipe": "MethodConfig",
    "StepStudent": "TrainableDrafterBase",
    "Student": "TrainableDrafter",
}
# For the classes that a plug-in inherits from: the members that it defines under an old name.
_MEMBERS = {
    "Drafter": {"taps": "aux_layers"},
    "Network": {"taps": "aux_layers", "student": "trainable", "doubts": "hypotheses"},
    "Recipe": {
        "student": "trainable",
        "default_taps": "default_aux_layers",
        "for_unnamed_taps": "for_unnamed_aux_layers",
    },
}
# For the objects that a plug-in is handed: (module, class, old attribute, new attribute).
_ATTRIBUTES = (
    ("foredraft.core.draft_node", "DraftNode", "chance", "prob"),
    ("foredraft.core.span", "HiddenStates", "taps", "aux_states"),
    ("foredraft.nn.batch", "Batch", "team", "group"),
    ("foredraft.distributed.group", "Group", "group", "process_group"),
    ("foredraft.distributed.group", "Group", "leads", "is_first_rank"),
    ("foredraft.distributed.group", "Group", "share", "shard_slice"),
    ("foredraft.distributed.group", "Group", "agree", "broadcast"),
    ("foredraft.distributed.group", "Group", "everyones", "all_gather_object"),
    ("foredraft.distributed.group", "Group", "sum", "all_reduce"),
    ("foredraft.distributed.group", "Group", "gather_rows", "all_gather"),
    ("foredraft.distributed.group", "Group", "scatter_sum", "reduce_scatter"),
    ("foredraft.targets.source", "TargetSource", "load_ends", "load_embedding_and_head"),
    ("foredraft.methods.base", "Method", "recipe", "method_config"),
)


def install() -> None:
    """Make the released modules importable."""
    sys.meta_path.append(_ReleasedModules())


class _ReleasedModules(MetaPathFinder, Loader):
    """The import hook for the modules in `_MODULES`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        current = vars(importlib.import_module(_MODULES[module.__name__]))
        released = vars(module)
        for name, value in current.items():
            if not name.startswith("_"):
                released[name] = value
        for old, new in _CLASSES.items():
            if new in current:
                released[old] = _with_old_members(old, current[new])
        if "Method" in current:
            released["Method"] = _with_recipe_keyword(current["Method"])
        _add_old_attributes()


def _add_old_attributes() -> None:
    for module_name, class_name, old, new in _ATTRIBUTES:
        owner = getattr(importlib.import_module(module_name), class_name)
        setattr(owner, old, _forwarded_to(new))


def _with_old_members(old_class_name: str, base: Any) -> Any:
    """A subclass of `base` whose own subclasses may define and call members by their old names."""
    renamed = _MEMBERS.get(old_class_name)
    if renamed is None:
        return base

    # An old name gives the base's own member, so that a plug-in can reach it through super(). An
    # instance attribute has no such member, and is stored under its new name.
    inherited = {old: getattr(base, new, _forwarded_to(new)) for old, new in renamed.items()}

    def __init_subclass__(cls: type, **keywords: Any) -> None:
        """Where the plug-in or one of its mixins overrides an old name, the new name follows it."""
        super(released, cls).__init_subclass__(**keywords)
        for old, new in renamed.items():
            if inspect.getattr_static(cls, old) is not inherited[old]:
                setattr(cls, new, _forwarded_to(old))

    namespace = {"__module__": __name__, "__init_subclass__": __init_subclass__, **inherited}
    metaclass = type(base)
    released: Any = metaclass(old_class_name, (base,), namespace)
    return released


def _with_recipe_keyword(base: Any) -> Any:
    """A `Method` that also takes its `method_config` as `recipe=`."""

    class Method(base):
        def __init__(self, *args: Any, **keywords: Any) -> None:
            if "recipe" in keywords:
                keywords["method_config"] = keywords.pop("recipe")
            super().__init__(*args, **keywords)

    return Method


def _forwarded_to(name: str) -> property:
    """A property that reads and writes the attribute `name` of the same object."""

    def read(instance: object) -> Any:
        return getattr(instance, name)

    def write(instance: object, value: Any) -> None:
        setattr(instance, name, value)

    return property(read, write)
