import random

import tiny
from tokenizers import Tokenizer, decoders, models

from foredraft.data.chat.text import TextStream


def test_pieces_join_to_the_whole_text_cut_at_the_first_stop():
    tokenizer, rng = tiny.byte_tokenizer(), random.Random(0)

    def decode(ids):
        return tokenizer.decode(ids, skip_special_tokens=True)

    for _ in range(200):
        whole = "".join(rng.choices("ab é日🙂", k=30))
        stop = "".join(rng.choices("ab é日🙂", k=rng.randint(1, 4)))
        stream, pieces = TextStream(decode, [stop]), []
        for token in tokenizer.encode(whole):
            stopped = stream.push(token)
            pieces.append(stream.take())
            if stopped:
                break
        stream.close()
        assert stopped == (stop in whole)
        assert "".join(pieces) + stream.take() == stream.text == whole.partition(stop)[0]


def test_a_decoder_that_strips_a_leading_space_keeps_the_inner_ones():
    words = [" the", " cat", "s", ""]  # the last is a special token

    def decode(ids):
        return "".join(words[token] for token in ids).removeprefix(" ")

    tokens, stream = random.Random(0).choices(range(4), [1, 1, 1, 5], k=300), TextStream(decode, [])
    for token in tokens:
        stream.push(token)
    assert stream.text == decode(tokens)


def test_an_invalid_byte_keeps_the_text_before_it():
    """The `DecodeStream` of tokenizers raises on these tokens."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    stream = TextStream(tokenizer.decode, [])
    for token in [256, ord("\n"), 0xE6, 256]:
        stream.push(token)
    assert stream.text == "a\n\ufffda"
