"""EAGLE-3 training beside nvidia-modelopt's offline mode, on the same stored features.

Run it in an environment that has both. FEATURES is a folder from `foredraft collect`. Both sides
have one layer of the target's shape, fp32 weights and fused AdamW, with bf16 autocast where the
processor has bf16 arithmetic, and neither is compiled. Each run is a process of its own.

  step  Three training-time-test steps over the whole vocabulary, on the same conversations.
        nvidia-modelopt takes them padded and one by one, and its better figure is the peer.
  race  nvidia-modelopt trains for --minutes with our draft vocabulary, which is several times
        faster for it, at each of --rates. Before each, we train with a new seed for a quarter
        of that time, loading included. All are scored by the same replay of held-out answers.
"""

import argparse
import itertools
import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from foredraft import train_drafter
from foredraft.data.features.feature_set import FeatureSet, Manifest
from foredraft.data.features.samples import Sample, pack
from foredraft.methods.checkpoint.store import open_drafter
from foredraft.methods.registry import method_config_of
from foredraft.methods.training.replay import replay_acceptance
from foredraft.targets.source import DeviceConfig, TargetSource

CPU = torch.device("cpu")
CONVERSATIONS, TIMED_STEPS = 4, 8


class Bench:
    def __init__(self, target: str, features: Path) -> None:
        self.name, self.folder = target, features
        self.source = TargetSource(target, DeviceConfig(device="cpu"))
        manifest, self.aux_layers = (
            Manifest.read(features),
            method_config_of("eagle3", {}).default_aux_layers(self.source),
        )
        assert manifest
        self.stored = FeatureSet(features, manifest, self.aux_layers)
        self.counts = self.stored.token_counts(self.source.spec.vocabulary)

    def groups(self) -> Iterator[list[Sample]]:
        for epoch in itertools.count():
            order = np.random.default_rng(epoch).permutation(self.stored.training)
            for group in np.array_split(order, len(order) // CONVERSATIONS):
                yield list(self.stored.fetch(map(self.stored.conversation, group)))

    def peer(self, vocabulary: Tensor | None) -> Any:
        import modelopt.torch.speculative as speculative
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(
            self.name, dtype=torch.float32, use_kernels=False
        )
        shape, theta = self.source.spec.shape, self.source.spec.rope.rope_theta
        sizes = {
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.kv_heads,
            "head_dim": shape.head_dim,
            "intermediate_size": shape.mlp_width,
            "rope_theta": theta,
            "rope_scaling": {"rope_type": "default", "rope_theta": theta},
            "use_aux_hidden_state": True,
            "use_last_layernorm": True,
            "eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in self.aux_layers],
        } | ({} if vocabulary is None else {"draft_vocab_size": len(vocabulary)})
        settings = {"eagle_offline": True, "eagle_use_torch_compile": False}
        settings |= {"eagle_export_rope_scaling": {}, "eagle_architecture_config": sizes}
        speculative.convert(model, [("eagle", settings)])
        if vocabulary is not None:
            model.eagle_module.d2t.copy_(vocabulary - torch.arange(len(vocabulary)))
        return model.train()

    def acceptance(self, folder: str) -> float:
        saved = open_drafter(folder, self.source, None)
        trainable = saved.trainable(self.source.load_embedding_and_head(), saved.objective())
        stored = FeatureSet(self.folder, self.stored.manifest, saved.aux_layers)
        samples = stored.fetch(map(stored.conversation, stored.held_out))
        tokens, passes = replay_acceptance(trainable, (pack([s], CPU) for s in samples), 3)
        return tokens / passes


def peer_loss(model: Any, samples: list[Sample]) -> Tensor:
    def padded(part: Callable[[Sample], Tensor]) -> Tensor:
        return pad_sequence([part(sample) for sample in samples], batch_first=True)

    given = {
        "base_model_hidden_states": padded(lambda s: s.features.final.float()),
        "aux_hidden_states": padded(lambda s: s.features.aux_states.float()),
    }
    ids = padded(lambda s: torch.tensor(s.conversation.tokens[:-1]))
    mask = padded(lambda s: torch.tensor(s.conversation.mask[:-1]))
    return model(input_ids=ids, loss_mask=mask, base_model_outputs=given).loss


def stepper(model: Any, loss: Callable[[list[Sample]], Tensor], singly: bool) -> Any:
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, betas=(0.9, 0.95), weight_decay=0, fused=True)

    def step(samples: list[Sample], rate: float) -> int:
        for part in [[each] for each in samples] if singly else [samples]:
            with torch.autocast("cpu", torch.bfloat16, torch.cpu._is_avx512_bf16_supported()):
                value = loss(part) * len(part) / len(samples)
            value.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        return sum(len(each.features) for each in samples)

    return step


def megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def time_steps(target: str, features: Path, side: str) -> dict[str, float]:
    bench = Bench(target, features)
    if side == "foredraft":
        options = {"draft_vocab_size": len(bench.counts), "ttt_start": 0, "taps": bench.aux_layers}
        ends = bench.source.load_embedding_and_head()
        trainable = method_config_of("eagle3", options).trainable(bench.source, ends, bench.counts)
        step = stepper(trainable.model, lambda part: trainable.loss(pack(part, CPU), 1.0), False)
    else:
        model = bench.peer(None)
        step = stepper(model, lambda part: peer_loss(model, part), side == "one by one")
    groups, loaded = bench.groups(), megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # restarts this process's peak
    step(next(groups), 1e-4)
    start = time.perf_counter()
    tokens = sum(step(next(groups), 1e-4) for _ in range(TIMED_STEPS))
    rate, peak = tokens / (time.perf_counter() - start), megabytes("VmHWM")
    return {"tokens_per_second": rate, "step_mb": peak - loaded, "process_mb": peak}


def train_peer(target: str, features: Path, minutes: float, rate: float) -> float:
    bench = Bench(target, features)
    model = bench.peer(method_config_of("eagle3", {}).vocabulary(bench.source.spec, bench.counts))
    step, start = stepper(model, lambda part: peer_loss(model, part), True), time.perf_counter()
    for index, samples in enumerate(bench.groups(), start=1):
        if (done := (time.perf_counter() - start) / 60 / minutes) >= 1:
            break
        step(samples, rate * min(1, index / 10, 2 * (1 - done)))
    with tempfile.TemporaryDirectory() as out:
        model.get_exporter().export(out)
        return bench.acceptance(out)


def train_ours(target: str, features: Path, minutes: float, seed: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        train_drafter(target, out, data=features, minutes=minutes, seed=seed, device="cpu")
        return Bench(target, features).acceptance(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["step", "race"])
    parser.add_argument("target")
    parser.add_argument("features", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 2e-3, 5e-4])
    args = parser.parse_args()

    def apart(work: Callable[..., Any], *more: Any) -> Any:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(work, args.target, args.features, *more).result()

    if args.job == "step":
        report = {side: apart(time_steps, side) for side in ("padded", "foredraft", "one by one")}
        ours, peers = report["foredraft"], (report["padded"], report["one by one"])
        report["ratios"] = {
            key: ours[key] / (min if key.endswith("mb") else max)(peer[key] for peer in peers)
            for key in ours
        }
    else:
        report = {}
        for seed, rate in enumerate(args.rates):
            report[f"foredraft, seed {seed}"] = apart(train_ours, args.minutes / 4, seed)
            report[f"nvidia-modelopt, rate {rate}"] = apart(train_peer, args.minutes, rate)
            print(json.dumps(report), file=sys.stderr, flush=True)
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
