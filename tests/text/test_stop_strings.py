from hypothesis import given
from hypothesis import strategies as st

from dragoman.text.stop_strings import StopStringScanner

SHORT_TEXT = st.text("ab", max_size=4)


@given(st.lists(SHORT_TEXT, max_size=6), st.lists(SHORT_TEXT.filter(bool), max_size=3))
def test_earliest_ending_stop_string_is_matched_for_any_chunking(chunks, stop_strings):
    text = "".join(chunks)
    prefixes = (text[:end] for end in range(len(text) + 1))
    stopped_text = next(
        (prefix for prefix in prefixes if prefix.endswith(tuple(stop_strings))), None
    )
    expected_match = stopped_text and max(filter(stopped_text.endswith, stop_strings), key=len)

    scanner, output = StopStringScanner(stop_strings), ""
    for chunk in chunks:
        if not scanner.matched_string:
            output += scanner.feed(chunk)
    assert scanner.matched_string == expected_match
    if expected_match:
        assert output + expected_match == stopped_text
    else:
        assert output + scanner.flush() == text
