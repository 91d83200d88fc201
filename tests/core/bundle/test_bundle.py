import itertools

import litert_lm_builder as lm
import pytest

from mobilize.bundle.reader import read_bundle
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


def test_a_header_with_any_byte_damaged_is_read_or_refused_and_never_crashes(tiny_bundle, tmp_path):
    content, path = tiny_bundle.read_bytes(), tmp_path / "damaged.litertlm"
    path.write_bytes(content)
    header_end, refusals = int.from_bytes(content[24:32], "little"), 0
    with path.open("r+b", buffering=0) as file:
        for place, value in itertools.product(range(8, header_end), (0, 2, 255)):
            file.seek(0)
            file.write(content[:place] + bytes([value]) + content[place + 1 : header_end])
            try:
                assert all(0 <= s["size"] <= len(content) - s["offset"] for s in describe(path)["sections"])
            except BadInputError:
                refusals += 1
    assert refusals > 100


def test_of_two_decoders_the_last_counts_as_it_does_in_the_runtime(tiny_bundle, tmp_path):
    whole, builder = read_bundle(tiny_bundle), lm.LitertLmFileBuilder()
    (tmp_path / "graph").write_bytes(whole.read(whole.decoder))
    for backend in ("gpu", "cpu"):
        builder.add_tflite_model(str(tmp_path / "graph"), lm.TfLiteModelType.PREFILL_DECODE, backend)
    with (tmp_path / "two.litertlm").open("wb") as file:
        builder.build(file)
    assert read_bundle(tmp_path / "two.litertlm").backends == ("cpu",)
