import json
import re
from html.parser import HTMLParser

import tiny

from foredraft import benchmark
from foredraft.cli.main import main
from foredraft.data.chat.template import Chat

MARKUP = "<script>alert(1)</script>$\\bad{$ <img src=x>"


def test_a_sweep_with_its_page(target_folder, prompts_file, tmp_path, monkeypatch):
    options = {"data": prompts_file, "steps": 50, "answer_tokens": 24, "ttt_start": 0}
    drafter_folder = tiny.overfit(target_folder, tmp_path / "drafter", **options)
    decode = Chat.decode
    monkeypatch.setattr(Chat, "decode", lambda *given: MARKUP + decode(*given))
    rows = [{"prompt": prompt, "category": MARKUP} for prompt in tiny.PROMPTS[:4]]
    (prompts := tmp_path / "rows.json").write_text(json.dumps(rows))
    sweep = {"batch_sizes": (1, 4), "depths": (1, 3), "report": tmp_path / "report.html"}
    report = benchmark(target_folder, drafter_folder, prompts, max_new_tokens=24, **sweep)

    lengths = {(r["batch_size"], r["depth"]): r["acceptance_length"] for r in report["sweep"]}
    assert len(lengths) == 8 and lengths[1, 0] == 1 < lengths[1, 1] < lengths[1, 3] == lengths[4, 3]
    bands = report["by_position"]
    tokens = sum(band["passes"] * band["acceptance_length"] for band in bands)
    assert round(tokens) == 4 * 23 and [band["below"] for band in bands] == [64, 128]

    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(page := (tmp_path / "report.html").read_text())
    assert tags.count("svg") == 4 and not {"script", "img", "link"} & {*tags}
    assert "".join(texts).count(MARKUP) >= 8 and not re.search('(src|href)="[^#]', page)


def test_the_best_chain_in_each_engines_flags(target_folder, drafter_folder, monkeypatch):
    speedups = {0: 1.0, None: 1.5, 2: 1.4, 4: 1.2}
    rows = [{"batch_size": 1, "depth": depth, "speedup": x} for depth, x in speedups.items()]
    rows += [{"batch_size": 8, "depth": depth, "speedup": 1 / x} for depth, x in speedups.items()]
    monkeypatch.setattr("foredraft.bench.measure.run_sweep", lambda *_: rows)
    light, heavy = benchmark(target_folder, drafter_folder, ["hi"], depths=(2, 4))["best"]
    assert heavy["flags"] == {"foredraft": "--nodes 0"}
    assert '"num_speculative_tokens": 2' in light["flags"]["vllm"]
    assert "--speculative-num-draft-tokens 3" in light["flags"]["sglang"]


def test_colour_marks_the_accepted_guesses(target_folder, drafter_folder, plain, capsys):
    command = ["generate", str(target_folder), "--prompt", tiny.PROMPTS[1], "--colour"]
    expected = plain.generate(tiny.PROMPTS[1]).text + "\n"
    assert main(command) == 0 and capsys.readouterr().out == expected
    assert main([*command, "--drafter", str(drafter_folder), "--depth", "3"]) == 0
    out = capsys.readouterr().out
    assert re.sub(r"\x1b\[(32|0)m", "", out) == expected and 5 < out.count("\x1b[32m") < 100
