"""The hidden-state check on a real Llama-style model: healthy features, and each planted fault.

Features come from transformers. Each fault is tried on several disjoint batches of the data.
"""

import argparse
import contextlib
import io
import itertools
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from foredraft.core.span import HiddenStates
from foredraft.data.chat.masks import Masker
from foredraft.data.chat.template import Chat
from foredraft.data.features.samples import Conversation, Sample, pack
from foredraft.data.readers.examples import Columns, read_examples
from foredraft.methods.registry import method_config_of
from foredraft.targets.source import DeviceConfig, TargetSource
from foredraft.train.sanity.check import check_features

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from vllm_like import planes_of


def faults(planes, raw, other, norm) -> dict:
    """Planes [T, 4, H] whose last is normed."""

    def swap(index, plane):
        return torch.cat([planes[:, :index], plane[:, None], planes[:, index + 1 :]], dim=1)

    return {
        "healthy": planes,
        "healthy, in bf16": planes.bfloat16(),
        "a token early": planes.roll(-1, 0),
        "a token late": planes.roll(1, 0),
        "last two planes swapped": planes[:, [0, 1, 3, 2]],
        "first two taps swapped": planes[:, [1, 0, 2, 3]],
        "last two taps swapped": planes[:, [0, 2, 1, 3]],
        "taps reversed": planes[:, [2, 1, 0, 3]],
        "norm skipped": swap(3, raw),
        "norm doubled": swap(3, norm(planes[:, 3])),
        "middle tap a token late": swap(1, planes[:, 1].roll(1, 0)),
        **{f"tap {n} of other tokens": swap(n, planes[:, n].flip(0)) for n in range(3)},
        "right logits, random states": torch.randn_like(planes),
        "another target": other,
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("other", help="another model of the same shape")
    parser.add_argument("data", help="rows with answers")
    parser.add_argument("--batches", type=int, default=3)
    args = parser.parse_args()

    source = TargetSource(args.target, DeviceConfig(device="cpu"))
    ends, aux_layers = (
        source.load_embedding_and_head(),
        method_config_of("eagle3", {}).default_aux_layers(source),
    )
    model, other = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)
        for name in (args.target, args.other)
    )
    masker, rows = Masker(Chat(source), {}), read_examples(args.data, Columns())
    verdicts, agreement = {}, []
    for _ in range(args.batches):
        samples = {}
        for row in itertools.islice(rows, 6):
            tokens, mask = (x[:320] for x in masker.conversation([*row.messages, *row.answer]))
            ours, theirs = (planes_of(each, tokens[:-1], aux_layers) for each in (model, other))
            raw = ours[:, 3].clone()
            ours[:, 3], theirs[:, 3] = model.model.norm(raw), other.model.norm(theirs[:, 3])
            for name, planes in faults(ours, raw, theirs, model.model.norm).items():
                features = HiddenStates(planes[:, :3].flatten(1), planes[:, 3])
                logits = model.lm_head(ours[:, 3]) if "logits" in name else None
                sample = Sample(Conversation(0, tokens, mask), features, logits)
                samples.setdefault(name, []).append(sample)
        for name, each in samples.items():
            with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
                check_features(pack(each, torch.device("cpu")), ends, aux_layers, Path(out), False)
                record = json.loads((Path(out) / "hidden_state_sanity.json").read_text())
            verdicts.setdefault(name, Counter())[record["fault"]] += 1
            agreement += [record["top1_agreement"]] * (name == "healthy")
    print("Healthy top-1 agreement:", *(f"{each:.2f}" for each in agreement))
    for name, counts in verdicts.items():
        print(f"{name:30}{dict(counts)}")


if __name__ == "__main__":
    main()
