"""Following an answer through a prediction that was edited."""

import pytest

from foredraft.methods.suffix.prediction import Prediction

ANSWER = list(range(60))


@pytest.mark.parametrize(
    ("predicted", "num_wrong_guesses", "num_accepted"),
    [
        (ANSWER, 0, 60),
        ([*ANSWER[:20], 99, 98, *ANSWER[22:]], 2, 58),  # replaced
        ([*ANSWER[:20], 99, 98, 97, *ANSWER[20:]], 2, 60),  # the answer leaves some out
        ([*ANSWER[:20], *ANSWER[23:]], 4, 57),  # it inserts some
        ([*ANSWER[30:], *ANSWER[:30]], 6, 60),  # it swaps two halves
        ([99] * 60, 60, 0),
        ([], 60, 0),
    ],
)
def test_the_place_is_found_again_after_an_edit(predicted, num_wrong_guesses, num_accepted):
    prediction = Prediction(predicted)
    place = prediction.start()
    guesses = []
    for token in ANSWER:
        guesses.append(place.suggestion and place.suggestion[0])
        place = place.after(token)
    assert (
        sum(guess != token for guess, token in zip(guesses, ANSWER, strict=True))
        == num_wrong_guesses
    )
    assert prediction.count_accepted(ANSWER) == num_accepted


def test_a_token_counts_once_however_often_the_answer_repeats_it():
    assert Prediction([1, 2, 3, 4]).count_accepted([1, 2, 3] * 5) == 3
