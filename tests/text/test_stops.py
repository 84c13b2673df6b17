from hypothesis import example, given, settings
from hypothesis import strategies as st

from headrace.text.stops import StopMatcher

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
pieces = st.lists(st.text("abc", max_size=4), max_size=8)
stop_lists = st.lists(st.text("abc", max_size=5), max_size=4)


@seeded
@given(pieces, stop_lists)
@example(["ab", "c", "a"], ["abca", "bc"])
@example(["ab", "c"], ["abca", "bc"])
@example(["a", "a", "a", "b"], ["aab", "", "aab"])
def test_the_earliest_match_wins_however_the_text_is_cut(pieces, stops):
    text = "".join(pieces)
    starts = [text.find(stop) for stop in stops if stop and stop in text]
    matcher = StopMatcher(stops)
    sent = "".join(map(matcher.push, pieces)) + matcher.push("", final=True)
    assert sent == text[: min(starts, default=None)]
    assert matcher.stopped == bool(starts)


@seeded
@given(pieces, stop_lists)
def test_only_what_could_be_a_stop_is_held(pieces, stops):
    matcher = StopMatcher(stops)
    text = sent = ""
    for piece in pieces:
        text += piece
        sent += matcher.push(piece)
        held = text[len(sent) :]
        assert not held or any(stop.startswith(held) or held.startswith(stop) for stop in stops if stop)


def test_a_match_stops_at_once():
    matcher = StopMatcher(["END", "ENDING"])
    assert [matcher.push("the EN"), matcher.push("D"), matcher.stopped] == ["the ", "", True]
    assert matcher.push("more") == ""


def test_the_most_and_longest_stops():
    matcher = StopMatcher(["a" * 254 + f"{index:02}" for index in range(32)])
    assert "".join(map(matcher.push, "a" * 1000 + "31 and more")) == "a" * 746
