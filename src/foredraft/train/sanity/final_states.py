"""Whether final hidden states are the target's, judged with its final norm and head alone.

A final state should predict the next token, and no other reading of the data (shifted by a token,
say, or normed once more) should predict it better. Readings are compared by log-likelihood at each
one's best temperature, since on the target's own greedy text any sharper logits would win.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from foredraft.nn.batch import Batch
from foredraft.targets.interface import EmbeddingAndHead
from foredraft.train.sanity.fault import Fault
from foredraft.train.sanity.similarity import clearly_above, follow_tokens, of_same_tokens

_CHANCE_TOP1 = 0.1  # top-1 agreement with the text that counts as no better than chance
_HEALTHY_TOP1 = 0.25  # the least seen in healthy states, on text that the target did not write
_BETTER_NATS = 0.02  # per token: by how much another reading must win
_RMS_TOLERANCE = 0.01  # a normed state has an RMS of 1, before the norm's gain
_UNNORMED_RMS_ERROR = 0.5  # beyond this, the state has had no norm at all
_MIN_GAIN = 1e-4  # a smaller gain cannot be undone
_MIN_LOGITS_AGREEMENT = 0.75  # top-1, between supplied logits and those of the final states
_PROBE_SIZE = 100  # so large that the norm's epsilon does not count
_TOP_LOGITS = 128  # kept for each token; the rest count at the token's median logit
_CHUNK_TOKENS = 64  # whose full logits are held at once
_MAX_LOGIT = 1e4  # stands for an infinite one


class _Score(NamedTuple):
    """How well some final states predict the next tokens."""

    predicted: Tensor  # [tokens]: the likeliest token ids
    hits: Tensor  # [tokens]: 1.0 where that is the next token
    log_likelihood: float  # the mean, at temperature 1
    fitted_log_likelihoods: Tensor  # [tokens]: at the best temperature


class FinalNorm:
    """The target's final norm, with the gain and bias that its outputs show."""

    def __init__(self, embedding_and_head: EmbeddingAndHead, width: int, device: torch.device):
        self.apply = embedding_and_head.final_norm
        # Alternating signs have a mean of 0, so RMSNorm and LayerNorm both turn them into +-1.
        probe = _PROBE_SIZE * (-1.0) ** torch.arange(width, device=device)
        up, down = self.apply(torch.stack([probe, -probe])).float()
        self._gain = (up - down) / 2 * probe.sign()  # [width]
        self._bias = (up + down) / 2  # [width]
        self.exists = bool(
            self._gain.abs().max() != _PROBE_SIZE
        )  # or the probe came back as it was
        self.is_invertible = self.exists and bool(self._gain.abs().min() > _MIN_GAIN)

    def undo_gain(self, states: Tensor) -> Tensor:
        """The states without the gain and the bias. A dimension that has no gain becomes 0."""
        return ((states - self._bias) / self._gain).where(self._gain.abs() > _MIN_GAIN, 0)


class FinalStateCheck:
    """Judges a batch's final states at `indices`. `planes` are its aux hidden states, by layer."""

    def __init__(
        self,
        embedding_and_head: EmbeddingAndHead,
        batch: Batch,
        planes: list[Tensor],
        indices: Tensor,
        quantized: bool,
    ) -> None:
        self._model = embedding_and_head
        self._batch = batch
        self._planes = planes
        self._indices = indices
        self._quantized = quantized
        self._labels = batch.next_tokens[indices]
        self._final = batch.features.final.float()  # [batch tokens, width]
        self.norm = FinalNorm(embedding_and_head, self._final.shape[1], self._final.device)
        # Two standard errors of a top-1 agreement over this many tokens.
        self._top1_margin = 2 * (_HEALTHY_TOP1 * (1 - _HEALTHY_TOP1) / len(indices)) ** 0.5

    def run(self, report: dict[str, Any]) -> Fault | None:
        """The first fault found. The measurements are added to `report`."""
        states = self._final[self._indices]
        as_stored = self._score(states)
        others = {name: self._score(reading) for name, reading in self._other_readings().items()}
        top1 = float(as_stored.hits.mean())
        rms = self.norm.undo_gain(states).square().mean(1).sqrt()  # [tokens]
        report["top1_agreement"] = top1
        report["log_likelihood"] = as_stored.log_likelihood
        report["final_rms"] = float(rms.median())
        report["readings"] = {
            name: {
                "top1": float(score.hits.mean()),
                "log_likelihood": float(score.fitted_log_likelihoods.mean()),
            }
            for name, score in ({"as_stored": as_stored} | others).items()
        }

        best_name = max(others, key=lambda name: float(others[name].fitted_log_likelihoods.mean()))
        best = others[best_name]
        if best.hits.mean() > _CHANCE_TOP1 and clearly_above(
            best.fitted_log_likelihoods, as_stored.fitted_log_likelihoods, _BETTER_NATS
        ):
            return _fault_of_reading(best_name)
        if top1 < min(_CHANCE_TOP1, _HEALTHY_TOP1 - self._top1_margin):
            return self._fault_of_chance_agreement(top1)
        return self._check_rms(rms) or self._check_supplied_logits(as_stored, report)

    def _other_readings(self) -> dict[str, Tensor]:
        """What the true final states would be, [tokens, width], under each possible mistake."""
        indices = self._indices
        final = self._final
        norm = self.norm
        readings = {"early": final.roll(1, 0)[indices], "late": final.roll(-1, 0)[indices]}
        if norm.exists:
            readings["norm_skipped"] = norm.apply(final[indices])
            readings["norm_doubled"] = norm.apply(norm.undo_gain(norm.undo_gain(final[indices])))
        # A deep aux layer predicts better than noise does. So it is taken for a misplaced final
        # state only if what stands in the final state's place is a layer's states too.
        same_width = bool(self._planes) and self._planes[0].shape == final.shape
        if same_width and any(of_same_tokens(plane, final, indices) for plane in self._planes):
            for number, plane in enumerate(self._planes):
                readings[f"plane_{number}"] = norm.apply(plane[indices])
                readings[f"plane_{number}_normed"] = plane[indices]
        return readings

    def _check_rms(self, rms: Tensor) -> Fault | None:
        if self._quantized or not self.norm.is_invertible:
            return None
        error = (rms - 1).abs().median()
        if error > _UNNORMED_RMS_ERROR:
            return _fault_of_reading("norm_skipped")
        if error > _RMS_TOLERANCE:
            return Fault(
                "other_target",
                "the final states are not of the size that this target's final norm gives, so they "
                "are another target's features, or lack that norm; name the target that made them",
            )
        return None

    def _check_supplied_logits(self, score: _Score, report: dict[str, Any]) -> Fault | None:
        if self._batch.logits is None:
            return None
        supplied = self._batch.logits[self._indices].argmax(-1).to(score.predicted.device)
        agreement = float((supplied == score.predicted).float().mean())
        report["logits_agreement"] = agreement
        if agreement < _MIN_LOGITS_AGREEMENT - self._top1_margin:
            return Fault(
                "logits_mismatch",
                "the logits that came with the features are not those of the final states; "
                "mend their producer",
            )
        return None

    def _fault_of_chance_agreement(self, top1: float) -> Fault:
        symptom = f"the final states predict {top1:.0%} of the tokens, which is near chance"
        token_ids = self._batch.next_tokens.roll(1)[self._indices]
        if follow_tokens(self._final[self._indices], token_ids):
            return Fault(
                "other_target",
                f"{symptom}, though they follow the text, so they seem to be another target's "
                "features; name the target that made them",
            )
        aside = "" if self._batch.logits is None else ", whatever the logits beside them say"
        return Fault(
            "unrelated_states",
            f"{symptom}, so they are random or of other tokens{aside}; mend their producer",
        )

    def _score(self, states: Tensor) -> _Score:
        chunks = zip(states.split(_CHUNK_TOKENS), self._labels.split(_CHUNK_TOKENS), strict=True)
        summaries = [self._summarize_logits(chunk, labels) for chunk, labels in chunks]
        logits = _LogitSummary(*(torch.cat(parts) for parts in zip(*summaries, strict=True)))
        return _Score(
            predicted=logits.predicted,
            hits=(logits.predicted == self._labels).float(),
            log_likelihood=float(logits.log_likelihoods.mean()),
            fitted_log_likelihoods=_fit_temperature(logits, self._model.spec.vocabulary),
        )

    def _summarize_logits(self, states: Tensor, labels: Tensor) -> "_LogitSummary":
        logits = self._model.logits(self._model.kernels.place(states).contiguous()).float()
        logits = logits.nan_to_num(0, _MAX_LOGIT, -_MAX_LOGIT).clamp(min=-_MAX_LOGIT)
        last_id = logits.shape[1] - 1
        top, top_ids = logits.topk(min(_TOP_LOGITS, last_id))
        of_label = logits.gather(1, labels.clamp(max=last_id)[:, None])
        return _LogitSummary(
            top=top,
            of_label=of_label,
            median=logits.median(1, keepdim=True).values,
            predicted=top_ids[:, 0],
            log_likelihoods=of_label[:, 0] - logits.logsumexp(1),
        )


class _LogitSummary(NamedTuple):
    """Enough of each token's logits to estimate its log-likelihood at any temperature."""

    top: Tensor  # [tokens, _TOP_LOGITS], largest first
    of_label: Tensor  # [tokens, 1]
    median: Tensor  # [tokens, 1]
    predicted: Tensor  # [tokens]: the likeliest token ids
    log_likelihoods: Tensor  # [tokens]: exact, at temperature 1


def _fit_temperature(logits: _LogitSummary, vocab_size: int) -> Tensor:
    """The labels' log-likelihoods, [tokens], at the temperature where their mean is highest."""
    top = logits.top
    # Scales are in units of the usual spread, so that one grid suits states of any size.
    spread = (top[:, :1] - logits.median).median().clamp(min=1e-9)
    scales = 2 ** torch.arange(-2, 8, 0.0625, device=top.device)[:, None, None] / spread
    rest = scales * logits.median + torch.tensor(vocab_size - top.shape[1]).log()
    normalizers = torch.cat([scales * top, rest], dim=2).logsumexp(2)  # [scales, tokens]
    log_likelihoods = ((scales * logits.of_label)[..., 0] - normalizers).clamp(max=0)
    return log_likelihoods[log_likelihoods.mean(1).argmax()]


def _fault_of_reading(reading: str) -> Fault:
    """The mistake that would make this reading of the data the true one."""
    if reading in ("early", "late"):
        return Fault(
            "shifted",
            f"the states are shifted by a token: they come one row {reading}; "
            "write row t for token t",
        )
    if reading == "norm_skipped":
        return Fault(reading, "the final norm was skipped; pass --final-state raw")
    if reading == "norm_doubled":
        return Fault(reading, "the final norm was applied twice; pass --final-state normed")
    plane_number = reading.split("_")[1]
    return Fault(
        "planes_swapped",
        f"the planes are swapped: plane {plane_number} holds the final state; "
        "write the taps from shallow to deep, and the final state last",
    )
