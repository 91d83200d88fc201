import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mobilize.bundle import read_bundle
from mobilize.describe import describe
from mobilize.errors import BadInputError


def test_what_a_bundle_declares(tiny_bundle):
    bundle = read_bundle(str(tiny_bundle))
    assert (bundle.size, bundle.context, bundle.backends) == (tiny_bundle.stat().st_size, 1024, ("cpu",))
    assert bundle.read(bundle.decoder)[4:8] == b"TFL3"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda content: b"", "not a LiteRT-LM bundle"),
        (lambda content: b"GGUF" + content, "not a LiteRT-LM bundle"),
        (lambda content: content[:20], "damaged"),
        (lambda content: content[:100], "header is cut short"),
        (lambda content: content[:-1], r"damaged: it has [\d,]+ of its [\d,]+ bytes"),
        (lambda content: content.replace(b'"schema": 1,\n', b'"schema": 2,\n'), "newer mobilize"),
        (lambda content: content.replace(b"tf_lite_prefill_decode", b"tf_lite_vision_encoder"), "no text decoder"),
    ],
)
def test_what_cannot_be_read(tiny_bundle, tmp_path, change, cause):
    (tmp_path / "bad.litertlm").write_bytes(change(tiny_bundle.read_bytes()))
    with pytest.raises(BadInputError, match=f"bad.litertlm.*{cause}"):
        read_bundle(tmp_path / "bad.litertlm")


def test_a_missing_file(tmp_path):
    with pytest.raises(BadInputError, match="No such file"):
        read_bundle(tmp_path / "absent.litertlm")


@given(st.dictionaries(st.integers(8, 900), st.integers(0, 255), min_size=1, max_size=4))
def test_a_damaged_header_is_read_or_refused_and_never_crashes(tiny_bundle, changes):
    content, path = bytearray(tiny_bundle.read_bytes()), tiny_bundle.with_name("damaged.litertlm")
    for place, value in changes.items():
        content[place] = value
    path.write_bytes(content)
    with contextlib.suppress(BadInputError):
        assert all(s["offset"] + s["size"] <= len(content) for s in describe(path)["sections"])
