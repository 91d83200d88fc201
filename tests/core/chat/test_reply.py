from hypothesis import given
from hypothesis import strategies as st

from mobilize.chat.reply import Chunk, StopTexts, joined

TEXTS = st.text("ab", min_size=1, max_size=4)


@given(st.lists(TEXTS, max_size=8), st.lists(TEXTS, min_size=1, max_size=3))
def test_a_stop_text_ends_a_reply_at_the_same_place_however_it_is_chunked(pieces, stops):
    def passed(texts):
        finder = StopTexts(stops)
        chunks = [each for text in texts for each in finder.passed(Chunk("text", text))]
        return joined(chunks + finder.flushed(), "text")

    whole = "".join(pieces)
    assert passed(pieces) == passed([whole]) == passed(whole)
    assert not any(stop in passed(pieces) for stop in stops)
    assert passed(pieces) == whole or whole.removeprefix(passed(pieces)).startswith(tuple(stops))
