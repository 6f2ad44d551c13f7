"""How each byte-level vocabulary splits text before it merges, by its `tokenizer.ggml.pre`.

A GGUF file names its rule and does not hold it. The patterns are those of the models' tokenizers.
"""

from dataclasses import dataclass

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # one character that may come before a word
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_PUNCTUATION_OR_SLASH = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}{1,3}"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = "|".join([_CONTRACTION, _LEAD + r"\p{L}+", _DIGITS, _PUNCTUATION, _SPACES])
_QWEN2 = "|".join([_CONTRACTION, _LEAD + r"\p{L}+", _DIGIT, _PUNCTUATION, _SPACES])
_QWEN35 = "|".join(
    [_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES]
)
_TEKKEN = "|".join([_CASED_WORD, _DIGIT, _PUNCTUATION_OR_SLASH, _SPACES])
_GPT4O = "|".join([f"(?:{_CASED_WORD}){_CONTRACTION}?", _DIGITS, _PUNCTUATION_OR_SLASH, _SPACES])
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"  # noqa: RUF001 (other scripts' punctuation)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", _DIGIT)
_FALCON = (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")
_GENERIC = (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")


@dataclass(frozen=True)
class PreTokenizer:
    """One rule."""

    patterns: tuple[str, ...]  # each splits the pieces that those before it left
    normalizes: bool = False  # whether the text is put in Unicode's NFC first
    keeps_words: bool = False  # whether a piece that is a token is taken without merging
    adds_bos: bool = False  # for a file that does not say


GENERIC_NAME = "default"  # for files from before the key, and llama.cpp's guess for them

_NAMES = {
    PreTokenizer(_GENERIC): [GENERIC_NAME],
    PreTokenizer((_GPT2,)): ["gpt-2", "phi-2", "gigachat", "mellum", "trillion", "a.x-4.0"],
    PreTokenizer((_GPT2,), normalizes=True): ["mpt", "olmo"],
    PreTokenizer((_DIGIT, _GPT2)): ["smollm", "starcoder", "refact", "codeshell", "minerva-7b"],
    PreTokenizer((_DIGIT, _GPT2), normalizes=True): ["command-r"],
    PreTokenizer((_LLAMA3,)): ["dbrx", "smaug-bpe"],
    PreTokenizer((_LLAMA3,), keeps_words=True, adds_bos=True): [
        "llama-bpe",
        "llama3",
        "llama-v3",
        "falcon3",
        "midm-2.0",
        "lfm2",
    ],
    PreTokenizer((_QWEN2,)): ["stablelm2", "megrez", "kormo"],
    PreTokenizer((_QWEN2,), normalizes=True): ["qwen2", "deepseek-r1-qwen"],
    PreTokenizer((_QWEN35,), normalizes=True): ["qwen35"],
    PreTokenizer((_TEKKEN,), keeps_words=True, adds_bos=True): ["tekken", "pixtral"],
    PreTokenizer((_GPT4O,)): ["gpt-4o", "kanana2", "minimax-m2"],
    PreTokenizer((_BLOOM,)): ["bloom", "poro-chat", "gpt3-finnish"],
    PreTokenizer((_BLOOM, _DIGIT)): ["viking"],
    PreTokenizer(_DEEPSEEK_CODER): ["deepseek-coder"],
    PreTokenizer(_FALCON): ["falcon"],
}
PRE_TOKENIZERS = {name: rule for rule, names in _NAMES.items() for name in names}
