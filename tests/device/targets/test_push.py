import hashlib
import json
import os
import shutil
from contextlib import contextmanager

import pytest

from mobilize import BadInputError, PlatformError
from mobilize.base.files import sha256_file
from mobilize.device import connect, push
from mobilize.device.targets import phone_files, transfer
from mobilize.device.targets.phone_caches import PhoneCaches
from mobilize.device.transport import adb, direct
from mobilize.device.transport.android import STORAGE
from mobilize.progress import SILENT, Progress
from tests.device.helpers import gguf_like
from tests.rig.links import Link
from tests.rig.phones import HOME
from tests.support.cli import mobilize

PIECE = 1 << 20
SIZE = 10 * PIECE + 12345


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "PIECE_BYTES", PIECE)
    return gguf_like(tmp_path / "model.gguf", SIZE)


def same_name(folder, count, size=1000):
    for seed in range(count):
        (folder / str(seed)).mkdir()
    return [gguf_like(folder / str(seed) / "it's a model.gguf", size, seed) for seed in range(count)]


def test_push_checks_the_hash_and_skips_what_is_there(tiny_bundle, any_rig):
    phone = any_rig.phone(attach=False)
    first = mobilize("push", tiny_bundle, "--device", phone.serial, "--json")
    assert first.returncode == 0, first.stderr
    pushed = json.loads(first.stdout)
    assert pushed["sent_bytes"] == tiny_bundle.stat().st_size
    assert pushed["sha256"] == sha256_file(phone.path(pushed["path"])) == sha256_file(tiny_bundle)
    assert mobilize("push", tiny_bundle, "--device", phone.serial).stdout.startswith("Already on")


def test_what_is_no_model_is_refused_before_a_device_is_looked_for(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(BadInputError, match="not a LiteRT-LM bundle"):
        push(tmp_path / "notes.txt")


def test_a_fine_tune_of_the_same_size_is_pushed_and_an_identical_file_is_untouched(rig, model):
    phone = rig.phone()
    there = phone.path(push(model).path)
    folder = PhoneCaches(None, f"{HOME}/cache").prefix(f"{HOME}/models/{model.name}", "")
    rig.adb("shell", f"mkdir -p {folder}")
    cache = phone.path(folder)
    before = there.stat()
    assert push(model).sent_bytes == 0
    assert (there.stat().st_ino, there.stat().st_ctime_ns, cache.exists()) == (before.st_ino, before.st_ctime_ns, True)

    original = model.stat()
    os.utime(gguf_like(model, SIZE, seed=1), ns=(original.st_atime_ns, original.st_mtime_ns))
    assert push(model).sent_bytes == SIZE
    assert there.read_bytes() == model.read_bytes()
    assert not cache.exists()


def test_models_of_one_name_stay_side_by_side_and_only_push_changes_the_apps(any_rig, tmp_path):
    phone = any_rig.phone()
    a, b, c = same_name(tmp_path, 3)
    named = phone.path(f"{HOME}/models/{a.name}")
    with connect(phone.serial) as device:
        push(a, device)
        placed = [device.place(file, sha256_file(file), SILENT) for file in (b, a, b)]
        assert [each.sent_bytes for each in placed] == [1000, 0, 0]
        assert (phone.path(placed[0].path).read_bytes(), named.read_bytes()) == (b.read_bytes(), a.read_bytes())
        for file, sent in ((b, 0), (c, 1000), (a, 0), (a, 0), (b, 0)):
            pushed = push(file, device)
            assert (pushed.sent_bytes, phone.path(pushed.path), named.read_bytes()) == (sent, named, file.read_bytes())
        assert len(list(phone.path(f"{HOME}/versions").iterdir())) == 2
        phone.path(device.place(a, sha256_file(a), SILENT).path).write_bytes(c.read_bytes())
        assert (push(a, device).sent_bytes, named.read_bytes()) == (1000, a.read_bytes())


def test_a_file_is_hashed_again_only_after_a_write_or_a_restart(rig, tmp_path, monkeypatch):
    phone, (first, second) = rig.phone(), same_name(tmp_path, 2)
    phone.program("sha256sum", f"echo >> {STORAGE}/hashed; exec toybox sha256sum")

    def hashes_and_bytes(file, take_name):
        phone.write(f"{STORAGE}/hashed", "", 0o666)
        with connect() as device:
            sent = device.place(file, sha256_file(file), SILENT, take_name=take_name).sent_bytes
        return phone.path(f"{STORAGE}/hashed").stat().st_size, sent

    size = first.stat().st_size
    assert (hashes_and_bytes(first, True), hashes_and_bytes(second, False)) == ((1, size), (1, size))
    for file, take_name in (second, False), (second, False), (second, True), (first, False), (first, True):
        assert hashes_and_bytes(file, take_name) == (0, 0)

    before = (there := phone.path(f"{HOME}/models/{first.name}")).stat()
    there.write_bytes(bytes(size))
    os.utime(there, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert hashes_and_bytes(first, True) == (2, size)
    assert there.read_bytes() == first.read_bytes()

    phone.write(f"{STORAGE}/boot_id", "another")
    monkeypatch.setattr(phone_files, "BOOT_ID", f"{STORAGE}/boot_id")
    assert (hashes_and_bytes(first, True), hashes_and_bytes(first, True)) == ((1, 0), (0, 0))


def test_versions_that_were_used_longest_ago_go_at_the_limit_and_when_room_is_short(rig, tmp_path, monkeypatch):
    phone = rig.phone(disk="12m")
    files = same_name(tmp_path, 6, size=2_000_000)

    def kept():
        there = {path.read_bytes() for path in phone.path(HOME).glob("[mv]*/*")}
        return [index for index, file in enumerate(files) if file.read_bytes() in there]

    monkeypatch.setattr("mobilize.device.targets.phone_models.VERSIONS_LIMIT_BYTES", 6_000_000)
    with connect(phone.serial) as device:
        paths = [phone.path(device.place(file, sha256_file(file), SILENT).path) for file in files[:4]]
        for age, path in enumerate(paths):
            os.utime(path, (1000 + age, 1000))
        for index in (1, 4):
            device.place(files[index], sha256_file(files[index]), SILENT)
        assert (paths[1].stat().st_mtime, paths[2].exists(), paths[3].exists()) == (1000, False, True)
        device.place(files[5], sha256_file(files[5]), SILENT, spare=3_500_000)
        assert kept() == [0, 1, 4, 5]
        with pytest.raises(PlatformError, match="free in"):
            device.require_room(11_000_000, "a cache")
        assert kept() == [0, 5]


def test_names_with_spaces_quotes_and_dollars(any_rig, tmp_path):
    phone = any_rig.phone()
    for name in ["my model.gguf", 'it\'s "x".gguf', "$(touch bad)$HOME`id`;.gguf", "-rf, 模型*.gguf"]:
        file = gguf_like(tmp_path / name, 1000)
        assert phone.path(push(file, phone.serial).path).read_bytes() == file.read_bytes()
        assert phone.path(f"{HOME}/models/{name}").exists()
        assert push(file, phone.serial).sent_bytes == 0


def test_a_link_that_drops_at_99_percent_costs_one_piece(any_rig, model):
    phone = any_rig.phone(attach=False)
    link = Link(any_rig, phone, after=int(SIZE * 0.99))
    assert phone.path(push(model, link.serial).path).read_bytes() == model.read_bytes()
    assert link.failed
    assert link.sent < SIZE + 1.5 * PIECE


def test_a_push_that_was_cut_off_resumes_and_never_shows_half_a_file(any_rig, model):
    phone = any_rig.phone(attach=False)
    link = Link(any_rig, phone, after=int(SIZE * 0.99), fault="unplug")
    with connect(link.serial, reconnect_s=0) as device, pytest.raises(PlatformError, match=r"Lost .* a push resumes"):
        push(model, device)
    assert not phone.path(f"{HOME}/models/model.gguf").exists()
    link.unplugged = False
    resumed = push(model, link.serial)
    assert 0 < resumed.sent_bytes < 3 * PIECE
    assert phone.path(resumed.path).read_bytes() == model.read_bytes()
    assert list(phone.path(f"{HOME}/incoming").iterdir()) == []


@pytest.mark.parametrize("fault", ["drop", "unplug"])
def test_a_plain_push_that_breaks_off_goes_on_in_pieces(rig, model, monkeypatch, fault):
    monkeypatch.setattr(transfer, "STREAM_ABOVE_BYTES", 2 * PIECE)
    phone = rig.phone(attach=False)
    partial = phone.path(f"{HOME}/incoming/{sha256_file(model)[:16]}/partial")
    # A phone takes seconds over a file large enough for this, so the link is slow until mobilize has looked once.
    link = Link(rig, phone, after=int(SIZE * 0.99), fault=fault, slow_while=lambda: not partial.exists())
    if fault == "unplug":
        with connect(link.serial, reconnect_s=0) as device, pytest.raises(PlatformError, match="Lost"):
            push(model, device)
        assert not phone.path(f"{HOME}/models/model.gguf").exists()
        link.unplugged = False
    assert phone.path(push(model, link.serial).path).read_bytes() == model.read_bytes()
    assert link.failed
    assert link.sent < SIZE + 3 * PIECE


def test_a_stall_is_waited_out_for_a_bounded_time_and_retried(any_rig, model, monkeypatch):
    monkeypatch.setattr(direct, "STALL_S", 3)
    monkeypatch.setattr(adb, "SERVER_TIMEOUT_S", 0)  # which leaves a piece four seconds
    monkeypatch.setattr("mobilize.device.transport.android.PROBE_TIMEOUT_S", 3)
    phone = any_rig.phone(attach=False)
    link = Link(any_rig, phone, after=int(2.5 * PIECE), fault="stall")
    assert phone.path(push(model, link.serial).path).read_bytes() == model.read_bytes()
    assert link.failed


def test_a_kept_part_that_was_damaged_is_sent_again(rig, model):
    phone = rig.phone()
    folder = f"{HOME}/incoming/{sha256_file(model)[:16]}"
    rig.adb("shell", f"mkdir -p {folder}; head -c {4 * PIECE} /dev/zero > {folder}/partial")
    assert phone.path(push(model).path).read_bytes() == model.read_bytes()


def test_a_piece_that_arrives_damaged_is_sent_again(rig, model):
    phone, writes = rig.phone(), []
    with connect() as device:
        device.install_runner()
        write = device.transport.write

        def flaky_write(path, data):
            writes.append(path)
            write(path, bytes(data)[::-1] if len(writes) == 3 else data)

        device.transport.write = flaky_write
        assert phone.path(push(model, device).path).read_bytes() == model.read_bytes()
        assert len(writes) == 12  # eleven pieces, and one of them twice

        device.transport.write = lambda path, data: write(path, bytes(data)[::-1])
        with pytest.raises(PlatformError, match="wrong SHA-256"):
            push(gguf_like(model, SIZE, seed=1), device)


def test_too_little_space_is_told_before_anything_is_sent(rig, model):
    phone = rig.phone(disk="8m")
    with pytest.raises(
        PlatformError, match=r"has 8.4 MB free in /data/local/tmp; model.gguf needs 12.6 MB.\nFree 4.2 MB"
    ):
        push(model)
    assert list(phone.path(HOME).iterdir()) == []


def test_a_disk_that_fills_during_the_push(any_rig, model, monkeypatch):
    monkeypatch.setattr(direct, "STALL_S", 3)
    phone = any_rig.phone(disk="16m")
    filler = phone.path("/data/local/tmp/video.mp4")

    class FillsTheDisk(Progress):
        @contextmanager
        def task(self, label, total=None, unit="steps"):
            if label == "push":
                filler.write_bytes(bytes(9 * PIECE))
            yield lambda amount: None

    with pytest.raises(PlatformError, match="ran out of space"):
        push(model, phone.serial, progress=FillsTheDisk())
    assert not phone.path(f"{HOME}/models/model.gguf").exists()
    filler.unlink()
    resumed = push(model, phone.serial)
    assert 0 < resumed.sent_bytes < SIZE
    assert phone.path(resumed.path).read_bytes() == model.read_bytes()


def sparse_model(path, size):
    with path.open("wb") as file:
        file.write(b"GGUF")
        file.seek(size - 4)
        file.write(b"tail")
    return path


class CountsBytes(Progress):
    total = done = 0

    @contextmanager
    def task(self, label, total=None, unit="steps"):
        def advance(amount):
            self.done += amount

        self.total = total if unit == "bytes" else self.total
        yield advance


def test_sizes_and_offsets_above_32_bits(rig, tmp_path):
    """The last piece of a file of 4 GiB. The slow tier sends and hashes whole ones."""
    phone, size = rig.phone(), 2**32 + transfer.PIECE_BYTES + 5
    model = sparse_model(tmp_path / "large.gguf", size)
    with connect() as device:
        device.transport.check(f"mkdir -p {HOME}/in/0 && truncate -s {size - 3} {HOME}/in/0/partial")
        large, progress = (
            transfer.Transfer(device.transport, model, "0", f"{HOME}/in", device.install_runner),
            CountsBytes(),
        )
        assert large.kept == size - 5
        with progress.task("push") as advance:
            large._send_from(large.kept, advance)
        assert (progress.done, phone_files.remote_size(device.transport, large.partial)) == (5, size)
        with phone.path(large.partial).open("rb") as partial:
            partial.seek(size - 4)
            assert partial.read() == b"tail"
        assert device.free_bytes() == pytest.approx(shutil.disk_usage(phone.root).free, rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("any_rig", "size"), [("adb-shell", 2**31 + 12345), ("adb", 2**32 + 12345)], indirect=["any_rig"]
)
def test_whole_files_above_2_and_4_gib(any_rig, tmp_path, size):
    phone, progress = any_rig.phone(), CountsBytes()
    model = sparse_model(tmp_path / "large.gguf", size)
    pushed = push(model, phone.serial, progress=progress)
    assert pushed.size_bytes == pushed.sent_bytes == progress.total == progress.done == size
    with phone.path(pushed.path).open("rb") as file:
        assert hashlib.file_digest(file, "sha256").hexdigest() == pushed.sha256 == sha256_file(model)
    phone.path(pushed.path).unlink()
