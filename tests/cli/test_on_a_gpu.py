"""The commands on a GPU, started as `python -m foredraft`, which needs no install."""

import json
import subprocess
import sys

import tiny

NEW_TOKENS = 24


def foredraft(*words):
    command = [sys.executable, "-m", "foredraft", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_train_then_generate(gpu, target_folder, prompts_file, tmp_path):
    drafter = tmp_path / "drafter"
    training = ["--steps", 60, "--answer-tokens", NEW_TOKENS, "--learning-rate", 0.01]
    foredraft(
        "train", target_folder, "--device", gpu, "--data", prompts_file, "--out", drafter, *training
    )
    decoding = ["--prompts", prompts_file, "--max-new-tokens", NEW_TOKENS, "--nodes", 4, "--json"]
    printed = foredraft("generate", target_folder, "--device", gpu, "--drafter", drafter, *decoding)

    results = [json.loads(line) for line in printed.splitlines()][: len(tiny.PROMPTS)]
    tokenizer = tiny.byte_tokenizer()
    for prompt, result in zip(tiny.PROMPTS, results, strict=True):
        chat = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        assert result["token_ids"] == tiny.greedy(target_folder, ids, NEW_TOKENS)
    accepted = sum(len(each["token_ids"]) - 1 - each["target_passes"] for each in results)
    assert accepted > 0
