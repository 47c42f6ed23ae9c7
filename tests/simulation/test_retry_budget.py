from torchpass_launcher.coordinator.concerns import RetryBudget


def judgements(*failures):
    budget = RetryBudget()
    return [budget.judge(rank, finished, now) for rank, finished, now in failures]


def test_a_rank_that_keeps_failing_is_retried_then_moved_then_given_up():
    assert judgements(*[(0, 5, 0.0)] * 4) == ["retry", "retry", "move", "give up"]


def test_ranks_are_counted_apart():
    assert set(judgements(*[(rank, 5, 0.0) for rank in (0, 1, 0, 1)])) == {"retry"}


def test_ten_steps_forgive_even_a_move():
    assert judgements(*[(0, 5, 0.0)] * 3, (0, 15, 0.0))[-1] == "retry"
    assert judgements(*[(0, 5, 0.0)] * 3, (0, 14, 0.0))[-1] == "give up"


def test_time_forgives_nothing():
    for finished in (0, 5):
        assert judgements(*[(0, finished, hour * 3600.0) for hour in range(4)])[-2:] == ["move", "give up"]


def test_eleven_failures_at_one_step_are_going_nowhere():
    budget = RetryBudget()

    assert [budget.is_going_nowhere(5, 0.0) for _ in range(11)] == [False] * 10 + [True]


def test_one_step_between_failures_is_progress():
    budget = RetryBudget()

    assert not any(budget.is_going_nowhere(finished, 0.0) for finished in range(1, 30))
