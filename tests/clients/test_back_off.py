"""The pauses between attempts."""

from boxwright_client.back_off import BackOff


def test_pauses_double_up_to_the_longest_and_start_again_after_a_reset():
    back_off = BackOff(1, 30, immediate_retries=2)
    for _ in range(2):
        assert [back_off.next_pause_s() for _ in range(9)] == [0, 0, 1, 2, 4, 8, 16, 30, 30]
        assert back_off.retries == 9
        back_off.reset()


def test_growth_applies_to_the_pause_after():
    back_off = BackOff(1, 100)
    assert [back_off.next_pause_s(growth) for growth in (3, 1.5, 2)] == [1, 3, 4.5]


def test_jitter_spreads_pauses_and_does_not_add_up():
    back_off = BackOff(4, 4, jitter=0.25)
    pauses = [back_off.next_pause_s() for _ in range(500)]
    assert 3 <= min(pauses) < 3.5 < 4.5 < max(pauses) <= 5
