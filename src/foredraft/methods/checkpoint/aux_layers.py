"""Choosing and checking aux layers: the target layers whose inputs a drafter reads.

Aux layer k is the residual stream that enters layer k. In a target of L layers, aux layer L is the
last layer's output, before the final norm. Flags and files call the aux layers `taps`.
"""

from collections.abc import Sequence

from foredraft.core.errors import ForedraftError
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.targets.interface import TargetSpec


def aux_layers_fit(aux_layers: tuple[int, ...], target_layers: int) -> bool:
    """Whether there are any, and they are distinct, ascending and from 0 to `target_layers`."""
    if not aux_layers:
        return False
    existing = set(aux_layers) & set(range(target_layers + 1))
    return list(aux_layers) == sorted(existing)


def late_aux_layers(target_layers: int) -> tuple[int, ...]:
    """Three aux layers in the target's second half.

    Late states are nearest to the next token. A short run has no time to learn that token from
    earlier ones.
    """
    return target_layers // 2, 3 * target_layers // 4, target_layers - 1


def check_given_aux_layers(aux_layers: tuple[int, ...], spec: TargetSpec) -> tuple[int, ...]:
    """Return the value of `--taps`, or refuse it if it does not fit the target."""
    if not aux_layers_fit(aux_layers, spec.layers):
        raise ForedraftError(
            f"--taps {list(aux_layers)} do not fit the {spec.layers} layers of {spec.name}; "
            f"give distinct, ascending numbers from 0 to {spec.layers}"
        )
    return aux_layers


def aux_layers_from_outputs(
    files: DrafterFiles, key: str, listed: Sequence[int], spec: TargetSpec, notable: bool
) -> list[int]:
    """Convert a config's list of the layers whose outputs are read into aux layers.

    No layer has the layer count as its index, so a list that holds that number names inputs
    already. `key` names the list in the log, and `notable` makes the conversion a warning.
    """
    if max(listed) == spec.layers:
        reason = f"{key} {list(listed)} hold the layer count, so they are taken as the taps"
        files.assume(reason, notable=False)
        return list(listed)
    aux_layers = [layer + 1 for layer in listed]
    reason = f"{key} {list(listed)} are taken as outputs, so the taps are {aux_layers}"
    files.assume(reason, notable)
    return aux_layers


def check_saved_aux_layers(
    files: DrafterFiles, aux_layers: Sequence[int], spec: TargetSpec
) -> tuple[int, ...]:
    """Check a saved drafter's aux layers against the target, and return them in ascending order.

    If they do not fit and the files are not strict, `doctor` gets the nearest ones that do.
    """
    ascending = tuple(sorted(aux_layers))
    if not aux_layers_fit(ascending, spec.layers):
        cause = (
            f"taps layers {list(aux_layers)}, which are not distinct ones of the {spec.layers} of "
            f"{spec.name}"
        )
        if files.strict or len(aux_layers) > spec.layers + 1:
            raise ForedraftError(
                f"drafter {files.name} {cause}; name the target that it was made for, "
                "--set taps, or run `foredraft doctor` on it"
            )
        nearest = _nearest_fitting(aux_layers, spec.layers)
        files.complain("taps", f"{cause}, and was read with {list(nearest)}")
        return nearest
    if tuple(aux_layers) != ascending:
        cause = f"taps layers {list(aux_layers)}, which engines join in ascending order"
        files.complain("tap_order", cause)
    return ascending


def _nearest_fitting(aux_layers: Sequence[int], target_layers: int) -> tuple[int, ...]:
    """Distinct aux layers from 0 to `target_layers`, each the nearest free one to a listed one."""
    free = set(range(target_layers + 1))
    chosen = []
    for index, wanted in enumerate(aux_layers):
        # A negative number counts from the end. The exception is -1 at the list's start, which is
        # the embedding in a list that is numbered one too low.
        is_embedding = index == 0 and wanted == -1
        if wanted < 0 and not is_embedding:
            wanted += target_layers + 1
        _, nearest = min((abs(layer - wanted), layer) for layer in free)
        free.remove(nearest)
        chosen.append(nearest)
    return tuple(sorted(chosen))
