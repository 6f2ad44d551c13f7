"""Choosing and checking the target layers whose inputs a drafter reads."""

from collections.abc import Sequence

from foredraft.core.errors import ForedraftError
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.targets.interface import TargetSpec


def aux_layers_fit(aux_layers: tuple[int, ...], target_layers: int) -> bool:
    return bool(aux_layers) and list(aux_layers) == sorted(
        set(aux_layers) & set(range(target_layers + 1))
    )


def late_aux_layers(target_layers: int) -> tuple[int, ...]:
    """Late states are nearest to the next token, which a short run has no time to work out."""
    return target_layers // 2, 3 * target_layers // 4, target_layers - 1


def check_given_aux_layers(aux_layers: tuple[int, ...], spec: TargetSpec) -> tuple[int, ...]:
    if not aux_layers_fit(aux_layers, spec.layers):
        raise ForedraftError(
            f"--taps {list(aux_layers)} do not fit the {spec.layers} layers of {spec.name}; "
            f"give distinct, ascending numbers from 0 to {spec.layers}"
        )
    return aux_layers


def aux_layers_from_outputs(
    files: DrafterFiles, key: str, listed: Sequence[int], spec: TargetSpec, notable: bool
) -> list[int]:
    """The taps for a list that usually names the layers whose outputs are read.

    No layer has the layer count as its index, so a list that holds it names inputs already.
    """
    if max(listed) == spec.layers:
        reason = f"{key} {list(listed)} hold the layer count, so they are taken as the taps"
        files.assume(reason, notable=False)
        return list(listed)
    aux_layers = [layer + 1 for layer in listed]
    files.assume(
        f"{key} {list(listed)} are taken as outputs, so the taps are {aux_layers}", notable
    )
    return aux_layers


def check_saved_aux_layers(
    files: DrafterFiles, aux_layers: Sequence[int], spec: TargetSpec
) -> tuple[int, ...]:
    """The taps in ascending order. If they do not fit, `doctor` gets the nearest that do."""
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
        files.complain(
            "tap_order", f"taps layers {list(aux_layers)}, which engines join in ascending order"
        )
    return ascending


def _nearest_fitting(aux_layers: Sequence[int], target_layers: int) -> tuple[int, ...]:
    """Distinct taps from 0 to `target_layers`, each as near to the listed one as is still free."""
    free = set(range(target_layers + 1))
    for index, tap in enumerate(aux_layers):
        # A negative number counts from the end, unless it starts the list and so is one too low.
        wanted = tap + target_layers + 1 if tap < -1 or (tap == -1 and index > 0) else tap
        _, nearest = min((abs(layer - wanted), layer) for layer in free)
        free.remove(nearest)
    return tuple(layer for layer in range(target_layers + 1) if layer not in free)
