"""A damaged model is refused by every command that would run it or pass it on."""

import shutil
from pathlib import Path

import pytest

from mobilize import BadInputError
from mobilize.base.files import sha256_file
from mobilize.bundle.integrity import require_whole, verified_sha256
from mobilize.bundle.reader import read_bundle
from mobilize.export import check
from tests.release.surface import BUNDLE, RELEASE
from tests.support.cli import mobilize
from tests.support.notes import Notes


def zeroed(source, target, offset=-40_000, count=30_000):
    content = bytearray(source.read_bytes())
    content[offset : offset + count] = bytes(count)
    target.write_bytes(content)
    return target


@pytest.mark.parametrize(
    "command",
    [
        ["inspect", "--check"],
        ["push", "--device", "local"],
        ["bench", "--device", "local"],
        ["app"],
        ["chat", "-p", "Hi"],
        ["eval", "--reference", RELEASE / "checkpoint"],
    ],
    ids=lambda command: command[0],
)
def test_zeroed_weights_in_a_bundle_of_the_release(command, tmp_path):
    done = mobilize(*command, zeroed(BUNDLE, tmp_path / "z.litertlm"), cwd=tmp_path)
    assert (done.returncode, "passed" in done.stdout) == (1 if "--check" in command else 2, False)
    assert "z.litertlm is damaged: its contents differ" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["z.litertlm"]


def test_every_section_is_covered_even_under_a_checksum_file_that_agrees(tiny_bundle, tmp_path):
    for section in read_bundle(tiny_bundle).sections[1::2]:
        path = zeroed(tiny_bundle, tmp_path / "z.litertlm", section.offset + section.size // 2, 16)
        Path(f"{path}.sha256").write_text(sha256_file(path))
        assert path.read_bytes() != tiny_bundle.read_bytes()
        with pytest.raises(BadInputError, match="is damaged"):
            verified_sha256(read_bundle(path))


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_another_tools_file_is_held_to_its_checksum_file(tiny_bundle, tmp_path, encoding):
    path = tmp_path / "other.litertlm"
    path.write_bytes(tiny_bundle.read_bytes().replace(b"1970-01-01", b"2026-01-01"))
    Path(f"{path}.sha256").write_text(f"{sha256_file(path).upper()} *other.litertlm\r\n", encoding)
    assert verified_sha256(read_bundle(path)) == verified_sha256(path) == sha256_file(path)
    zeroed(path, path)
    for verify in (lambda: require_whole(read_bundle(path)), lambda: verified_sha256(path)):
        with pytest.raises(BadInputError, match="not the one in other.litertlm.sha256"):
            verify()
    Path(f"{path}.sha256").write_text("", encoding)
    with pytest.raises(BadInputError, match="other.litertlm.sha256 holds no SHA-256"):
        verified_sha256(path)


def test_a_check_says_when_there_is_no_hash_to_hold_a_bundle_to(tmp_path):
    path, notes = tmp_path / "other.litertlm", Notes()
    path.write_bytes(BUNDLE.read_bytes().replace(b"1970-01-01", b"2026-01-01"))
    check(path, progress=notes)
    assert ["damaged weights would go unnoticed" in note for note in notes] == [True]


def test_a_whole_bundle_beside_the_checksum_file_of_an_earlier_one_gets_a_note(tiny_bundle, tmp_path):
    path, notes = Path(shutil.copy(tiny_bundle, tmp_path)), Notes()
    shutil.copy(f"{BUNDLE}.sha256", f"{path}.sha256")
    assert verified_sha256(read_bundle(path), notes) == sha256_file(path)
    assert "doesn't have the SHA-256 of tiny.litertlm" in notes[0]
