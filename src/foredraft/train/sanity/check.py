"""The check that features made elsewhere are what they claim to be, using only the target's ends.

The final state should predict the next token, and no other reading of the data should do it better.
Readings are compared by log-likelihood at each one's best temperature, since on the target's own
greedy text any sharper logits would win.
"""

import json
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.core.files import write_json
from foredraft.nn.batch import Batch
from foredraft.targets.interface import EmbeddingAndHead
from foredraft.train.sanity.aux_layers import (
    check_aux_states,
    clearly_above,
    knows_tokens,
    resemble,
)

log = logging.getLogger(__name__)

ROWS = 512  # that it looks at
_CHANCE, _HEALTHY = 0.1, 0.25  # top-1 agreement; the second is the least seen on others' text
_BETTER = 0.02  # nats a token
_NORM_TOLERANCE = 0.01
_KEPT = 128  # logits a row; the rest count at the row's median


class _Score(NamedTuple):
    hits: Tensor  # [rows]
    best: Tensor  # [rows]: the likeliest tokens
    plain: float  # the mean log-likelihood at temperature 1
    fitted: Tensor  # [rows]: at the best temperature


@torch.no_grad()
def check_features(
    batch: Batch,
    ends: EmbeddingAndHead,
    aux_layers: tuple[int, ...],
    folder: Path,
    stops: bool,
    rounded: bool = False,
) -> bool:
    """Whether it had rows to judge. `rounded` features are too coarse to show the norm's size."""
    if not len(batch.scored):
        return False
    # A text's first row is an attention sink, whose states are unlike all others.
    rows = batch.scored[batch.positions[batch.scored] > 0]
    rows = rows[:: len(rows) // ROWS + 1] if len(rows) else batch.scored
    record = _Examination(ends, aux_layers, batch, rows, rounded).record()
    print("HIDDEN_STATE_SANITY", json.dumps(record), flush=True)
    named = os.environ.get("SPECDEC_HIDDEN_STATE_SANITY_PATH")
    write_json(Path(named) if named else folder / "hidden_state_sanity.json", record)
    if record["fault"] and stops:
        raise ForedraftError(f"{record['message']}, or pass --ignore-sanity")
    if record["fault"]:
        log.warning("Going on, although %s.", record["message"])
    return True


class _Examination:
    def __init__(
        self,
        ends: EmbeddingAndHead,
        aux_layers: tuple[int, ...],
        batch: Batch,
        rows: Tensor,
        rounded: bool,
    ) -> None:
        self._ends, self._aux_layers, self._batch, self._rows = ends, aux_layers, batch, rows
        self._rounded, self._labels = rounded, batch.next_tokens[rows]
        self._final = batch.features.final.float()
        self._planes = (
            list(batch.features.aux_states.float().chunk(len(aux_layers), dim=1))
            if aux_layers
            else []
        )
        signs = 100 * (-1.0) ** torch.arange(self._final.shape[1], device=self._final.device)
        up, down = ends.final_norm(torch.stack([signs, -signs])).float()
        self._gain, self._bias = (up - down) / 2 * signs.sign(), (up + down) / 2
        self._has_norm = bool(self._gain.abs().max() != 100)

    def record(self) -> dict[str, Any]:
        record: dict[str, Any] = {"tokens": len(self._rows), "taps": list(self._aux_layers)}
        has_final = bool(self._final.any())
        fault = self._check_final(record) if has_final else None
        embedded = self._ends.embed(self._batch.next_tokens.roll(1)).float()
        last = self._unnormed(self._final) if has_final else None
        fault = fault or check_aux_states(
            self._aux_layers, self._planes, embedded, last, self._rows, record
        )
        name, message = fault or (None, None)
        return {"ok": fault is None, "fault": name, "message": message} | record

    def _check_final(self, record: dict[str, Any]) -> tuple[str, str] | None:
        rows, final = self._rows, self._final
        own = self._score(final[rows])
        others = {name: self._score(states) for name, states in self._readings().items()}
        top1, size = float(own.hits.mean()), self._unnormed(final[rows]).square().mean(1).sqrt()
        record |= {"top1_agreement": top1, "log_likelihood": own.plain}
        record["final_rms"] = float(size.median())
        record["readings"] = {
            name: {"top1": float(each.hits.mean()), "log_likelihood": float(each.fitted.mean())}
            for name, each in ({"as_stored": own} | others).items()
        }

        best = max(others, key=lambda name: float(others[name].fitted.mean()))
        convincing = others[best].hits.mean() > _CHANCE
        if convincing and clearly_above(others[best].fitted, own.fitted, _BETTER):
            return self._name(best)
        margin = 2 * (_HEALTHY * (1 - _HEALTHY) / len(rows)) ** 0.5
        if top1 < min(_CHANCE, _HEALTHY - margin):
            return self._name_chance(top1)
        invertible = self._has_norm and not self._rounded and self._gain.abs().min() > 1e-4
        if invertible and (size - 1).abs().median() > _NORM_TOLERANCE:
            if (size - 1).abs().median() > 0.5:
                return self._name("norm_skipped")
            return "other_target", (
                "the final states are not of the size that this target's final norm gives, so they "
                "are another target's features, or lack that norm; name the target that made them"
            )
        if self._batch.logits is not None:
            given = self._batch.logits[rows].argmax(-1).to(own.best.device)
            record["logits_agreement"] = agreement = float((given == own.best).float().mean())
            if agreement < 0.75 - margin:
                return "logits_mismatch", (
                    "the logits that came with the features are not those of the final states; "
                    "mend their producer"
                )
        return None

    def _readings(self) -> dict[str, Tensor]:
        rows, final, norm = self._rows, self._final, self._ends.final_norm
        readings = {"early": final.roll(1, 0)[rows], "late": final.roll(-1, 0)[rows]}
        if self._has_norm:
            readings["norm_skipped"] = norm(final[rows])
            readings["norm_doubled"] = norm(self._unnormed(self._unnormed(final[rows])))
        for index, plane in enumerate(self._planes):
            # A deep tap beats any noise, so it counts only if what stands last is a plane too.
            if plane.shape == final.shape and any(resemble(p, final, rows) for p in self._planes):
                readings[f"plane_{index}"] = norm(plane[rows])
                readings[f"plane_{index}_normed"] = plane[rows]
        return readings

    def _name(self, reading: str) -> tuple[str, str]:
        if reading in ("early", "late"):
            return "shifted", (
                f"the states are shifted by a token: they come one row {reading}; "
                "write row t for token t"
            )
        if reading == "norm_skipped":
            return reading, "the final norm was skipped; pass --final-state raw"
        if reading == "norm_doubled":
            return reading, "the final norm was applied twice; pass --final-state normed"
        return "planes_swapped", (
            f"the planes are swapped: plane {reading.split('_')[1]} holds the final state; "
            "write the taps from shallow to deep, and the final state last"
        )

    def _name_chance(self, top1: float) -> tuple[str, str]:
        start = f"the final states predict {top1:.0%} of the tokens, which is near chance"
        tokens = self._batch.next_tokens.roll(1)[self._rows]
        if knows_tokens(self._final[self._rows], tokens):
            return "other_target", (
                f"{start}, though they follow the text, so they seem to be another target's "
                "features; name the target that made them"
            )
        given = "" if self._batch.logits is None else ", whatever the logits beside them say"
        return "unrelated_states", (
            f"{start}, so they are random or of other tokens{given}; mend their producer"
        )

    def _unnormed(self, states: Tensor) -> Tensor:
        return ((states - self._bias) / self._gain).where(self._gain.abs() > 1e-4, 0)

    def _score(self, states: Tensor) -> _Score:
        parts = []
        for chunk, labels in zip(states.split(64), self._labels.split(64), strict=True):
            logits = self._ends.logits(self._ends.kernels.place(chunk).contiguous()).float()
            logits = logits.nan_to_num(0, 1e4, -1e4).clamp(min=-1e4)
            top, best = logits.topk(min(_KEPT, logits.shape[1] - 1))
            right = logits.gather(1, labels.clamp(max=logits.shape[1] - 1)[:, None])
            rest = logits.median(1, keepdim=True).values
            parts.append((top, best[:, 0], right, rest, right[:, 0] - logits.logsumexp(1)))
        top, best, right, rest, plain = (torch.cat(column) for column in zip(*parts, strict=True))
        # In units of the usual spread, so that the same temperatures suit a state of any size.
        spread = (top[:, :1] - rest).median().clamp(min=1e-9)
        scales = 2 ** torch.arange(-2, 8, 0.0625, device=top.device)[:, None, None] / spread
        others = scales * rest + torch.tensor(self._ends.spec.vocabulary - top.shape[1]).log()
        totals = torch.cat([scales * top, others], dim=2).logsumexp(2)
        fits = ((scales * right)[..., 0] - totals).clamp(max=0)
        hits = (best == self._labels).float()
        return _Score(hits, best, float(plain.mean()), fits[fits.mean(1).argmax()])
