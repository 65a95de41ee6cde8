import pytest

from rnnlm.config.schema import TrainSettings
from rnnlm.training.schedule import EpochResult, average_share, epoch_rates, is_finished, warm_up


def histories(*perplexities):
    """The history before the first epoch, and after each."""
    results = [EpochResult(n + 1, 0, 0, ppl, 0, 0, 0, 0) for n, ppl in enumerate(perplexities)]
    return [results[:done] for done in range(len(results) + 1)]


def starting_rates(train, *perplexities):
    return [epoch_rates(train, history, 100)(0) for history in histories(*perplexities)]


def test_halve_compares_with_the_best_and_not_the_last():
    assert starting_rates(TrainSettings(lrate=8), 9, 9, 12, 10, 8) == [8, 8, 4, 2, 1, 1]


def test_decay_is_zarembas():
    train = TrainSettings(lrate=20, schedule="decay", decay=0.5, decay_after=4)
    assert starting_rates(train, 1, 2, 3, 4, 5) == [20, 20, 20, 20, 10, 5]


def test_constant_ignores_validation():
    assert starting_rates(TrainSettings(lrate=3, schedule="constant"), 1, 2) == [3, 3, 3]


def test_linear_falls_to_zero_within_epochs():
    train = TrainSettings(lrate=2, schedule="linear", epochs=4, decay_share=0.5)
    assert starting_rates(train, 1, 1, 1) == [2, 2, 2, 1]
    last_epoch = epoch_rates(train, histories(1, 1, 1)[-1], 100)
    assert [last_epoch(50), last_epoch(100)] == [0.5, 0]


def test_warm_up():
    assert [warm_up(TrainSettings(warmup_steps=4), done) for done in range(6)] == [0.25, 0.5, 0.75, 1, 1, 1]
    assert warm_up(TrainSettings(), 0) == 1


@pytest.mark.parametrize(
    ("keys", "first_averaged_epoch"),
    [
        ({"average_after": 0}, 1),
        ({"average_after": 2}, 3),
        # Epoch 5 is the first to be worse than an epoch more than two before it.
        ({"average_patience": 2}, 6),
        ({"average_patience": 2, "average_after": 3}, 4),
        ({"average_patience": 2, "average_after": 7}, 6),
        ({"average_patience": 3}, 9),
    ],
)
def test_averaging_starts_and_never_stops(keys, first_averaged_epoch):
    averaging = [
        average_share(TrainSettings(**keys), history) == 1 for history in histories(9, 5, 6, 7, 6, 4, 3)
    ]
    assert averaging == [epoch >= first_averaged_epoch for epoch in range(1, 9)]


def test_patience_counts_epochs_in_a_row():
    runs = histories(9, 10, 8, 8, 9)
    assert [is_finished(TrainSettings(patience=2), history) for history in runs] == [False] * 5 + [True]
    assert not any(is_finished(TrainSettings(), history) for history in runs)
