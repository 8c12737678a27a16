"""The back-off and the warnings of `xg.compile`, without tensors."""

import pytest

from xpgrad.compiler.frontend.policy import MAX_FAILED_RECORDINGS, MAX_VARIANTS, Policy, Stage


def test_recordings_become_rare_and_warn_once_at_the_callers_line():
    policy = Policy("step")
    with pytest.warns(RuntimeWarning, match="step eagerly.*count keeps changing") as caught:
        allowed = [n for n in range(1, 200) if policy.allows_recording(None, "count")]
    assert allowed == [*range(1, MAX_FAILED_RECORDINGS + 1), 16, 32, 64, 128, 192]
    assert [warning.filename for warning in caught] == [__file__]
    assert policy.allows_recording(Stage.RECORDED_ONCE)
    assert not policy.allows_recording(Stage.UNSTABLE)
    policy.note_program()
    assert policy.allows_recording(None)
    assert not policy.eager_reason


def test_calls_that_raise_are_no_misses():
    policy = Policy("step")
    for _ in range(3 * MAX_FAILED_RECORDINGS):
        assert policy.allows_recording(None)
        policy.note_error()


def test_variants_that_evict_each_other_pause_the_recording():
    policy = Policy("step")
    for _ in range(2 * MAX_VARIANTS + 2):
        policy.note_program()
    with pytest.warns(RuntimeWarning, match="more than 16 kinds"):
        assert [policy.is_paused() for _ in range(5)] == [True] * 4 + [False]
