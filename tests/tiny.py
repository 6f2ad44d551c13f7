"""Tiny random models, saved as a user's would be, and drafters whose guesses a test dictates."""

import json
from types import SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from foredraft import Engine, train_drafter
from foredraft.core.draft_node import DraftNode
from foredraft.core.layout import causal_layout
from foredraft.core.span import Span
from foredraft.data.features.samples import Conversation, Sample, pack
from foredraft.data.readers.prompts import as_examples
from foredraft.datagen import fill
from foredraft.engine.config import DecodingConfig
from foredraft.methods.base import Drafter
from foredraft.methods.checkpoint.provenance import Provenance
from foredraft.methods.checkpoint.store import save_drafter
from foredraft.methods.registry import method_config_of
from foredraft.nn.batch import Batch
from foredraft.targets.source import DeviceConfig, TargetSource

SPECIAL = ["<end>", "<user>", "<bot>", "<think>"]
VOCABULARY = 256 + len(SPECIAL)
TEMPLATE = (
    "{% for m in messages %}{{ '<user>' if m.role == 'user' else '<bot>' }}{{ m.content }}<end>"
    "{% endfor %}{% if add_generation_prompt %}<bot>{% if enable_thinking %}<think>{% endif %}"
    "{% endif %}"
)
PROMPTS = ["hi", "abc abc abc abc abc ab", "Why is the sky blue? " * 3, "naïve café", "1 + 1 ="]
# No multiples of the kernels' tiles.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 56,
    "intermediate_size": 90,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": 0,
}
UNSET = object()  # for a size that a family lacks


def byte_tokenizer(template=TEMPLATE):
    names = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=template
    )


def make_target(
    folder, family="llama", dtype=torch.float32, shard="1GB", seed=0, template=TEMPLATE, **config
):
    torch.manual_seed(seed)
    fields = {name: value for name, value in (SIZES | config).items() if value is not UNSET}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields))
    randomize(model).to(dtype).save_pretrained(folder, max_shard_size=shard)
    byte_tokenizer(template).save_pretrained(folder)
    return folder


def randomize(model):
    """No norm or bias is left at its default, and the context matters."""
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name or "ln_" in name else 0.0, 0.2)
    return model


def reference(folder):
    sees = "vision_config" in json.loads((folder / "config.json").read_text())
    auto = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return auto.from_pretrained(folder, dtype=torch.float32, **eager)


def load_target(folder, **device_config):
    return TargetSource(folder, DeviceConfig.parse({"device": "cpu"} | device_config)).load()


def make_trainable(target, seed=0, method="eagle3", **options):
    """Untrained, with uneven norms, nothing at zero, and a draft vocabulary that has gaps."""
    torch.manual_seed(seed)
    source, counts = (
        TargetSource(target.spec.name, DeviceConfig()),
        torch.rand(target.spec.vocabulary),
    )
    method_config = method_config_of(method, {"draft_vocab_size": 200} | options)
    trainable = method_config.trainable(source, target, counts)
    trainable.method, trainable.aux_layers = method, method_config.prepare(source)
    for parameter in trainable.model.parameters():
        if parameter.ndim == 1:
            parameter.data.normal_(1.0, 0.2)
        elif parameter.requires_grad:
            parameter.data.mul_(3) if parameter.any() else parameter.data.normal_(0, 0.2)
    return trainable


def save_trainable(trainable, target, folder):
    folder.mkdir(exist_ok=True)
    provenance = Provenance(
        method=trainable.method,
        taps=trainable.aux_layers,
        target=target.spec.name,
        target_fingerprint=TargetSource(target.spec.name, DeviceConfig()).fingerprint,
        max_trained_length=0,
    )
    save_drafter(folder, *trainable.export(), provenance)
    return folder


def overfit(target_folder, out, **options):
    """Train, and keep the last weights rather than those that are best on the held-out row."""
    with mock.patch("foredraft.train.trainer.replay_conversations", return_value=[(1, 1)]):
        settings = {"device": "cpu", "learning_rate": 0.01, **options}
        return train_drafter(target_folder, out, **settings).folder


def conversations():
    generator = torch.Generator().manual_seed(0)
    sizes = [(30, 11), (5, 1), (41, 30)]  # tokens, and how many are the prompt
    return [(torch.randint(VOCABULARY, (n,), generator=generator).tolist(), p) for n, p in sizes]


def features_of(target, tokens, aux_layers):
    return target.forward(tokens[:-1], causal_layout(0, 0, len(tokens) - 1), aux_layers)


@torch.no_grad()
def sample_of(target, aux_layers, tokens, mask, key=0):
    return Sample(Conversation(key, tokens, mask), features_of(target, tokens, aux_layers))


def packed(target, aux_layers):
    samples = [
        sample_of(target, aux_layers, tokens, [at >= prompt for at in range(len(tokens))], key)
        for key, (tokens, prompt) in enumerate(conversations())
    ]
    return pack(samples, torch.device("cpu"))


def unfeatured(lengths, seed=0):
    """A batch that has only its layout."""
    total, seeds = sum(lengths), tuple(range(seed, seed + len(lengths)))
    return Batch(torch.zeros(total), None, lengths, torch.ones(total, dtype=torch.bool), seeds)


def watch_writing(monkeypatch):
    """Each (tokens, prompt length, features) that gets stored: the held-out ones, and the rest."""
    stored, add = ([], []), fill._Shards.add

    def watched(shards, row):
        found = [(c.tokens, c.mask.index(True), features) for c, features in row.results]
        stored[not row.task.held_out].extend(found)
        add(shards, row)

    monkeypatch.setattr(fill._Shards, "add", watched)
    return stored


@torch.no_grad()
def assert_decodes_as_trained(trainable, drafter, target, also=lambda *_: None):
    """Along forced paths. `also` gets (logits, tokens, row, depth)."""
    batch, first = packed(target, drafter.aux_layers), 0
    trained = torch.cat(
        [*trainable.logits(trainable.model, batch, min(3, drafter.max_depth or 3))], 1
    )
    for tokens, prompt in conversations():
        features, heard = features_of(target, tokens, drafter.aux_layers), 0
        drafter.reset(1)
        for row in range(prompt - 1, len(tokens) - 1, 3):
            drafter.observe({1: Span.cut(tokens, heard, features[heard : row + 1])})
            heard, guesses = row + 1, [DraftNode(1, tokens[row + 1])]
            for depth in range(min(len(trained), len(tokens) - 1 - row)):
                decoded, at = drafter.expand(guesses)[-1], first + row - (prompt - 1)
                torch.testing.assert_close(decoded, trained[depth, at], atol=5e-4, rtol=1e-4)
                also(decoded, tokens, row, depth)
                # The true token comes after a sibling that it must not see.
                given, true = guesses[-1].state, [*tokens, 0][row + depth + 2]
                guesses = [DraftNode(1, token, depth + 1, given=given) for token in (3, true)]
        first += len(tokens) - prompt


def depths(engine, prompt, **options):
    """The depth of each pass's tree, and the new tokens."""
    runner, decoding = engine._runner, DecodingConfig(**options)
    (request,) = runner.run(runner.setup.requests(as_examples([prompt]), decoding), decoding)
    return [each.depth for each in request.passes], request.new_tokens


def edit_json(path, drop=(), **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if key not in drop}))


def remove_end_tokens(folder):
    """So that every answer runs to its limit: the only end token lies outside the vocabulary."""
    text = (folder / "config.json").read_text()
    config = json.loads(text, object_hook=lambda d: d | {k: None for k in d if k == "eos_token_id"})
    (folder / "config.json").write_text(json.dumps(config))
    edit_json(folder / "generation_config.json", eos_token_id=999)
    edit_json(folder / "tokenizer_config.json", eos_token=None)


def edit_tensors(folder, change):
    tensors = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


class Scripted(Drafter):
    """Knows the true text. `rank(step, depth)` is the place that it gives the true token."""

    aux_layers = (1,)

    def __init__(self, text, rank=lambda step, depth: 0, vocabulary=VOCABULARY):
        self.text, self.rank, self.vocabulary = text, rank, torch.arange(vocabulary).int()
        self.heard, self.step = [], -1

    def reset(self, slot):
        pass

    def observe(self, spans):
        for span in spans.values():
            if span.start == 0 and self.step >= 0:  # the next request
                self.heard, self.step = [], -1
            assert span.start == len(self.heard), "positions must arrive once each, in order"
            self.heard += span.next_tokens

    def expand(self, guesses):
        self.step += guesses[0].depth == 0
        size = len(self.vocabulary)
        logits = torch.full((len(guesses), size), -100.0)
        for row, guess in zip(logits, guesses, strict=True):
            at = len(self.heard) + 1 + guess.depth
            truth = self.text[at] if at < len(self.text) else 0
            order = [(truth + offset) % size for offset in range(1, 6)]
            order.insert(self.rank(self.step, guess.depth), truth)
            row[order] = -2.0 * torch.arange(6)
        return logits


def engine_with(folder, drafter, **engine_config):
    saved = SimpleNamespace(load=lambda target: drafter)
    with mock.patch("foredraft.engine.setup.open_drafter", return_value=saved):
        return Engine.load(folder, "scripted", device="cpu", **engine_config)


def greedy(folder, prompt, count):
    """transformers' own answer."""
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    out = reference(folder).generate(ids, attention_mask=torch.ones_like(ids), **options)
    return out[0, len(prompt) :].tolist()
