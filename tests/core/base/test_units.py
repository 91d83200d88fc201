import pytest
from hypothesis import given
from hypothesis import strategies as st

from mobilize.base.units import format_bytes, format_tokens, parse_tokens
from mobilize.errors import BadInputError


@pytest.mark.parametrize("text", ["8k", "8K", "8192", 8192, " 8 k "])
def test_one_context_however_it_is_written(text):
    assert parse_tokens(text) == 8192


@pytest.mark.parametrize("text", ["", "0", "0k", "-1", "8.5k", "8,192", "8kb", "k", "٨", "9" * 5000, True])
def test_what_is_no_count_of_tokens(text):
    with pytest.raises(BadInputError, match="such as 8192 or 8k"):
        parse_tokens(text)


@given(st.integers(1, 1 << 24) | st.integers(1, 4096).map(lambda count: count * 1024))
def test_a_count_reads_back(count):
    assert parse_tokens(format_tokens(count)) == count


@pytest.mark.parametrize(
    ("size", "text"), [(0, "0 B"), (999, "999 B"), (999_960, "1.0 MB"), (137_100_000, "137.1 MB"), (2**31, "2.15 GB")]
)
def test_sizes_are_decimal(size, text):
    assert format_bytes(size) == text


@given(st.integers(1, 10**12))
def test_a_size_is_shown_within_five_percent(size):
    number, unit = format_bytes(size).split()
    assert float(number) * {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}[unit] == pytest.approx(size, rel=0.05)
