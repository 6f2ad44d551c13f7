import random

from foredraft.methods.suffix import Pool, SuffixLookup


def longest_match(text, path):
    """By brute force: the longest ending of `path` that `text` continues, and with what."""
    for size in range(len(path), 0, -1):
        places = range(size, len(text))
        if following := {text[at] for at in places if text[at - size : at] == path[-size:]}:
            return size, following
    return 0, set()


def test_matches_equal_brute_force():
    rng = random.Random(0)
    for _ in range(60):
        lookup, text, alphabet = SuffixLookup(), [], rng.randint(1, 5)
        while len(text) < 40:
            new = [rng.randrange(alphabet) for _ in range(rng.randint(1, 4))]
            text += new
            match, path = lookup.extend(0, new), list(text)
            for _ in range(5):
                size, following = longest_match(text, path)
                token, length = lookup.suggest(match) or (None, 0)
                assert length == size and (token in following or not size)
                path.append(rng.randrange(alphabet + 1))
                match = lookup.advance(match, path[-1])


def test_the_latest_continuation_wins_and_slots_are_apart():
    lookup = SuffixLookup()
    assert lookup.suggest(lookup.extend(0, [7, 1, 8, 7, 2, 9, 7])) == (2, 1)
    assert lookup.suggest(lookup.extend(1, [7])) is None
    lookup.reset(0)
    assert lookup.suggest(lookup.extend(0, [7])) is None


def test_the_pool_is_bounded_and_no_match_crosses_its_texts():
    lookup = SuffixLookup(pool=Pool(tokens=12))

    def after(*text):
        found = lookup.suggest(lookup.extend(0, text))
        lookup._slots.pop(0)  # without joining the pool
        return found

    for text in ([1, 2, 3], [4, 5, 6], [7, 8, 9]):
        lookup.extend(0, text)
        lookup.reset(0)
    assert [after(0, 1, 2), after(7, 8), after(2, 3)] == [(3, 2), (9, 2), None]
    lookup.extend(0, range(20, 40))
    lookup.reset(0)
    assert [after(1, 2), after(7, 8), after(20), after(37)] == [None, (9, 2), None, (38, 1)]
