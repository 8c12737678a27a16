"""The back-off and the warnings of `xg.compile`, without tensors."""

import pytest

from xpgrad.compiler.frontend.policy import MAX_FAILED_RECORDINGS, MAX_VARIANTS, Policy, Stage


def recorded_calls(policy, count, guard_size):
    recorded = []
    for call in range(1, count + 1):
        if policy.allows_recording(None, "count"):
            policy.note_guards(guard_size(call))
            recorded.append(call)
    return recorded


@pytest.mark.filterwarnings("ignore:xg.compile runs")
def test_guards_that_grow_cost_linear_time_in_all():
    assert sum(recorded_calls(Policy("step"), 20_000, guard_size=lambda call: call)) < 40_000


def test_recordings_become_rare_and_warn_once_at_the_callers_line():
    policy = Policy("step")
    with pytest.warns(RuntimeWarning, match="step eagerly.*count keeps changing") as caught:
        allowed = recorded_calls(policy, 250, guard_size=lambda call: 5000)
    assert allowed == [*range(1, MAX_FAILED_RECORDINGS + 1), 20, 40, 80, 144, 208]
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
