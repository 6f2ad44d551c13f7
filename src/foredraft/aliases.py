"""The names that release 0.1.0 gave to plug-ins. Nothing in foredraft itself uses them.

Its modules are made here when they are imported. Their classes are today's, with the old names of
their members added.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MODULES = {
    "foredraft.methods.interface": "foredraft.methods.base",
    "foredraft.methods.network": "foredraft.methods.checkpoint.drafter_checkpoint",
    "foredraft.methods.student": "foredraft.methods.training.trainable",
    "foredraft.methods.vocabulary": "foredraft.methods.training.vocabulary",
}
_CLASSES = {
    "Doubt": "Hypothesis",
    "Drafter": "Drafter",
    "Growth": "RootExpansion",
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
    ("foredraft.core.span", "HiddenStates", "taps", "aux_states"),
    ("foredraft.nn.batch", "Batch", "team", "group"),
    ("foredraft.distributed.group", "Group", "leads", "is_first_rank"),
    ("foredraft.distributed.group", "Group", "share", "shard_slice"),
    ("foredraft.distributed.group", "Group", "agree", "broadcast"),
    ("foredraft.distributed.group", "Group", "everyones", "all_gather_object"),
    ("foredraft.distributed.group", "Group", "sum", "all_reduce"),
    ("foredraft.distributed.group", "Group", "gather_rows", "all_gather"),
    ("foredraft.distributed.group", "Group", "scatter_sum", "reduce_scatter"),
    ("foredraft.methods.base", "Method", "recipe", "method_config"),
)


def install() -> None:
    sys.meta_path.append(_ReleasedModules())


class _ReleasedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        names = vars(importlib.import_module(_MODULES[module.__name__]))
        vars(module).update({name: names[name] for name in names if not name.startswith("_")})
        for old, new in _CLASSES.items():
            if new in names:
                setattr(module, old, _with_old_members(old, names[new]))
        if "Method" in names:
            vars(module)["Method"] = _with_recipe_keyword(names["Method"])
        for home, owner, old, new in _ATTRIBUTES:
            setattr(getattr(importlib.import_module(home), owner), old, _forwarded(new))


def _with_old_members(name: str, base: Any) -> Any:
    if name not in _MEMBERS:
        return base

    def adopt(cls: type, **keywords: Any) -> None:
        super(released, cls).__init_subclass__(**keywords)
        for old, new in _MEMBERS[name].items():
            if old in vars(cls):
                setattr(cls, new, _forwarded(old))

    # An old name gives the base's own member, so that a plug-in can reach it through super().
    members = {old: getattr(base, new, _forwarded(new)) for old, new in _MEMBERS[name].items()}
    namespace = {"__module__": __name__, "__init_subclass__": adopt, **members}
    released: Any = type(base)(name, (base,), namespace)
    return released


def _with_recipe_keyword(base: Any) -> Any:
    class Method(base):
        def __init__(self, *values: Any, **named: Any) -> None:
            if "recipe" in named:
                named["method_config"] = named.pop("recipe")
            super().__init__(*values, **named)

    return Method


def _forwarded(name: str) -> property:
    return property(lambda self: getattr(self, name), lambda self, new: setattr(self, name, new))
