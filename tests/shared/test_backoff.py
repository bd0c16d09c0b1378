from fl5g_shared.service.backoff import Backoff


def test_the_pause_doubles_to_its_limit_and_a_repeated_error_is_logged_once():
    logged, pauses = [], []
    backoff = Backoff(1, 5, logged.append)
    for text in "aaab":
        backoff.fail(OSError(text))
        pauses.append(backoff.pause)
    assert (pauses, logged, backoff.error) == ([1, 2, 4, 5], ["a", "b"], "b")
    backoff.reset()
    assert backoff.error is None
    backoff.fail(OSError("b"))
    assert (backoff.pause, logged) == (1, ["a", "b", "b"])
