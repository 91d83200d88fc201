"""The weight cache, wherever a model runs: in this process, in the runner on this computer, and on a phone."""

import functools
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mobilize import BadInputError, PlatformError
from mobilize.base.native import library_path
from mobilize.bundle.reader import read_bundle
from mobilize.caches import folder as cache
from mobilize.caches.weights import WeightCache
from mobilize.caches.weights_size import cache_bytes
from mobilize.device import connect, load, push
from mobilize.device.targets import phone_caches
from mobilize.export import export
from mobilize.runtime import Engine
from tests.rig.fixtures import rig, rig_image  # noqa: F401
from tests.rig.phones import HOME
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cli import mobilize
from tests.support.needs import small_disk
from tests.support.replies import collect
from tests.support.training import ANSWER, QUESTION

SEA = ("-p", "Write one sentence about the sea.", "--max-tokens", 12, "--temperature", 0)


class Place:
    def __init__(self, start, folder):
        self.start, self.folder = start, folder

    def reply(self, bundle):
        with self.start(bundle) as engine:
            return collect(engine.chat(temperature=0).send("Hi", max_tokens=20))

    def files(self):
        return sorted(self.folder.glob("*/files/*"))


@pytest.fixture
def root(tmp_path, monkeypatch):
    """An empty cache folder, but for the Android library, which takes a download."""
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/android").symlink_to(Path(os.environ["MOBILIZE_CACHE"], "android"))
    Path(os.environ["MOBILIZE_CACHE"], "android").mkdir(parents=True, exist_ok=True)
    monkeypatch.setenv("MOBILIZE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def host(root):
    return Place(Engine, root / "weights")


@pytest.fixture(params=["host", "local", "phone"])
def place(request, host):
    if request.param != "phone":
        return host if request.param == "host" else Place(functools.partial(load, device="local"), host.folder)
    phone = request.getfixturevalue("rig").phone()
    return Place(functools.partial(load, device=phone.serial), phone.path(f"{HOME}/cache"))


@pytest.fixture(scope="module")
def tunes(tmp_path_factory):
    """Bundles with one name, size and date, and different weights."""
    folder, paths = tmp_path_factory.mktemp("tunes"), []
    for seed in range(3):
        model = tiny_checkpoint(folder / f"{seed}/model", seed=seed)
        paths.append(export(model, output=model.parent / "model.litertlm", ctx=64, verify=False).path)
        os.utime(paths[-1], (1e9, 1e9 + 0.5))
    assert len({path.stat().st_size for path in paths}) == 1
    return paths


def copies(tunes, folder):
    return [Path(shutil.copy2(path, folder / f"{index}.litertlm")) for index, path in enumerate(tunes)]


def room_for_two(bundle, place):
    """A limit under which a cache can be built beside one other, and not beside two."""
    return cache_bytes(read_bundle(bundle), "cpu") + place.files()[0].stat().st_size * 3 // 2


def overwrite(file, offset, content):
    """As a failing disk would: the size and the date stay."""
    before = file.stat()
    with file.open("r+b") as opened:
        opened.seek(offset)
        opened.write(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_first_loads_at_once_all_answer_and_build_one_cache(smol_bundle, host):
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda device: mobilize("chat", smol_bundle, *SEA, *device), [(), (), ("-s", "local")]))
    (file,) = host.files()
    built = file.stat().st_mtime_ns
    runs.append(mobilize("chat", smol_bundle, *SEA))
    assert {(run.returncode, run.stdout) for run in runs} == {(0, runs[-1].stdout)}
    assert runs[-1].stdout.startswith("The sea")
    assert (host.files(), file.stat().st_mtime_ns) == ([file], built)
    assert 1 <= cache_bytes(read_bundle(smol_bundle), "cpu") / file.stat().st_size < 1.02


@pytest.mark.parametrize("how", ["folders swapped", "written over"])
def test_a_bundle_with_the_name_size_and_date_of_another_gets_its_own_cache(place, tunes, tmp_path, how):
    with Engine(tunes[1], cache=":nocache") as engine:
        second = collect(engine.chat(temperature=0).send("Hi", max_tokens=20))
    for name, tune in zip(("cur", "next"), tunes, strict=False):
        (tmp_path / name).mkdir()
        shutil.copy2(tune, tmp_path / name)
    assert place.reply(tmp_path / "cur/model.litertlm") != second
    if how == "folders swapped":
        (tmp_path / "cur").rename(tmp_path / "old")
        (tmp_path / "next").rename(tmp_path / "cur")
    else:
        overwrite(tmp_path / "cur/model.litertlm", 0, tunes[1].read_bytes())
    assert place.reply(tmp_path / "cur/model.litertlm") == second
    assert len(place.files()) == 1 + place.folder.match(f"*{HOME}/cache")  # a phone still holds the first bundle


def test_a_whole_cache_is_used_and_one_in_doubt_is_built_again(place, tunes):
    right, (file,) = place.reply(tunes[0]), place.files()
    whole, built = file.read_bytes(), file.stat().st_mtime_ns
    assert (place.reply(tunes[0]), place.files(), file.stat().st_mtime_ns) == (right, [file], built)
    for harm in (
        lambda file: overwrite(file, len(whole) // 4, bytes(len(whole) // 2)),
        lambda file: overwrite(file, len(whole) - 1, bytes([whole[-1] ^ 1])),
        lambda file: os.truncate(file, len(whole) // 2),
        lambda file: file.with_name("half of another graph's").write_bytes(b"x"),
        lambda file: next(file.parents[1].glob("seal*")).unlink(),  # as after a first load that was killed
        lambda file: next(file.parents[1].glob("seal*")).write_bytes(bytes(100)),
    ):
        harm(file)
        assert place.reply(tunes[0]) == right
        harmed, (file,) = file, place.files()
        assert (file != harmed, file.stat().st_size) == (True, len(whole))


def test_a_bundle_with_a_date_of_whole_seconds_keeps_its_cache(place, tunes, tmp_path):
    os.utime(path := copies(tunes, tmp_path)[0], (1e9, 1e9))
    seen = [(place.reply(path), {file: file.stat().st_mtime_ns for file in place.files()}) for _ in range(4)]
    assert seen[1:] == seen[:-1]


def test_a_cache_that_is_found_damaged_stays_for_the_chat_that_has_it_open(host, tunes):
    right = host.reply(tunes[0])
    with Engine(tunes[0]) as first:
        (file,) = host.files()
        file.with_name("stray").touch()
        assert host.reply(tunes[0]) == right
        assert file.exists()
        assert collect(first.chat(temperature=0).send("Hi", max_tokens=20)) == right
    host.reply(tunes[0])
    assert not file.exists()


def test_a_build_that_is_killed_is_neither_used_nor_kept(host, tunes):
    code = (
        "import os, sys, pathlib; from mobilize.runtime import Engine\n"
        "def die(engine, path, cache, threads): pathlib.Path(cache, 'part').write_bytes(b'x'); os._exit(9)\n"
        "Engine._load = die; Engine(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", code, tunes[0]]).returncode == 9
    assert [file.name for file in host.files()] == ["part"]
    host.reply(tunes[0])
    assert [file.suffix for file in host.files()] == [".xnnpack_cache"]


def test_a_cache_belongs_to_one_build_of_the_runtime_one_backend_and_one_gpu_cap(root, tunes):
    bundle, runtime = read_bundle(tunes[0]), library_path()
    loads = [(runtime, "cpu", 64), (Path(sys.executable), "cpu", 64), (runtime, "gpu", 64), (runtime, "gpu", 32)]
    assert len({WeightCache(bundle, *each).key for each in loads}) == 4
    assert WeightCache(bundle, runtime, "cpu", 32).key == WeightCache(bundle, runtime, "cpu", 64).key


def test_a_bundle_that_is_replaced_under_a_running_program_is_not_rebuilt_at_every_load(host, tunes, tmp_path):
    path = copies(tunes, tmp_path)[0]
    host.reply(path)
    shutil.copy(tunes[1], path)
    rounds = []
    for _ in range(2):
        assert mobilize("chat", path, "-p", "Hi", "--max-tokens", 1).returncode == 0
        host.reply(path)
        rounds.append(host.files())
    assert rounds[0] == rounds[1]


def test_a_bundle_that_changes_while_it_loads_leaves_no_cache(host, tunes, tmp_path):
    path = copies(tunes, tmp_path)[0]
    kept = WeightCache(read_bundle(path), library_path(), "cpu", None)
    with pytest.raises(PlatformError, match="changed while it was being loaded"), kept, kept.loading() as folder:  # noqa: PT012
        Path(folder, "weights").write_bytes(b"x")
        Path(shutil.copy2(tunes[1], tmp_path / "new")).replace(path)
    assert host.files() == []


def test_a_damaged_bundle_gets_no_cache(place, tunes, tmp_path):
    path = copies(tunes, tmp_path)[0]
    overwrite(path, path.stat().st_size - 40_000, bytes(30_000))
    with pytest.raises(BadInputError, match="0.litertlm is damaged"):
        place.reply(path)
    assert place.files() == []


def test_the_least_recently_used_go_first_and_none_that_is_in_use(host, tunes, tmp_path, monkeypatch):
    first, second, third = copies(tunes, tmp_path)
    host.reply(first)
    monkeypatch.setenv(cache.LIMIT_SETTING, f"{room_for_two(first, host)}B")

    def kept():
        return sorted(file.name[0] for file in host.files())

    for bundle in (second, first, third):
        host.reply(bundle)
    assert kept() == ["0", "2"]
    monkeypatch.setenv(cache.LIMIT_SETTING, "0")
    with Engine(first):
        assert mobilize("chat", second, "-p", "Hi", "--max-tokens", 1).returncode == 0
        assert kept() == ["0", "1"]
    monkeypatch.setenv(cache.LIMIT_SETTING, "20")
    with pytest.raises(BadInputError, match="MOBILIZE_CACHE_LIMIT is '20'. Write a size with its unit"):
        host.reply(first)


def test_the_caches_of_deleted_bundles_and_of_the_release_go_and_other_files_stay(host, tunes, tmp_path):
    bundles = copies(tunes, tmp_path)
    for bundle in bundles:
        host.reply(bundle)
    for name in ("0123456789abcdef", "my checkpoint"):
        (host.folder / name).mkdir()
        (host.folder / name / "file").touch()
    bundles[0].unlink()
    host.reply(bundles[1])
    assert sorted(file.name[0] for file in host.files()) == ["1", "2"]
    assert [path.parent.name for path in host.folder.glob("*/file")] == ["my checkpoint"]


def test_a_phone_keeps_to_its_limit_and_drops_the_caches_of_deleted_bundles(tunes, rig, tmp_path, monkeypatch):  # noqa: F811
    phone, (first, second, third) = rig.phone(), copies(tunes, tmp_path)
    place = Place(functools.partial(load, device=phone.serial), phone.path(f"{HOME}/cache"))
    rig.adb("shell", f"mkdir -p '{HOME}/cache/of the release.litertlm/0123456789abcdef'")
    for age, bundle in enumerate((first, second)):
        place.reply(bundle)
        os.utime(next(f for f in place.files() if f.name.startswith(bundle.name)).parents[1], (age, age))
    assert len(list(place.folder.iterdir())) == 2
    monkeypatch.setattr(phone_caches, "LIMIT_BYTES", room_for_two(first, place))
    place.reply(first)
    place.reply(third)
    assert sorted(file.name[0] for file in place.files()) == ["0", "2"]
    monkeypatch.setattr(phone_caches, "LIMIT_BYTES", 0)
    with connect(phone.serial) as held, load(first, held), load(second, held):
        assert sorted(file.name[0] for file in place.files()) == ["0", "1"]
    phone.path(f"{HOME}/models/{second.name}").unlink()
    place.reply(first)
    assert [file.name[0] for file in place.files()] == ["0"]


@pytest.fixture(scope="module")
def sized(tmp_path_factory):
    """Bundles, by recipe, of a model of 10M parameters whose embedding isn't its head."""
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 6000, "tie_word_embeddings": False}
    model = tiny_checkpoint(tmp_path_factory.mktemp("sized") / "model", **sizes)
    options = {"ctx": 64, "verify": False, "calibrate": False}
    return functools.cache(lambda quant: export(model, output=model.parent, quant=quant, **options).path)


@pytest.mark.parametrize("quant", ["int4", "int8", "fp16", "fp32"])
def test_the_size_of_a_cache_is_known_before_it_is_built(host, sized, quant):
    host.reply(sized(quant))
    (file,) = host.files()
    assert 1 <= cache_bytes(read_bundle(sized(quant)), "cpu") / file.stat().st_size < 1.08


def test_a_phone_needs_room_for_the_real_cache_and_gives_up_old_caches_for_it(sized, rig, tmp_path):  # noqa: F811
    wide, phone = sized("fp16"), rig.phone(disk="160m")
    place = Place(functools.partial(load, device=phone.serial), phone.path(f"{HOME}/cache"))
    place.reply(sized("int8"))
    filler, needed = phone.path("/data/local/tmp/filler"), wide.stat().st_size + cache_bytes(read_bundle(wide), "cpu")
    with connect(phone.serial) as held:
        spare = held.free_bytes() - needed
    assert needed > 2.2 * wide.stat().st_size
    filler.write_bytes(bytes(spare + 2_000_000))  # with the first cache gone, there is room
    assert place.reply(wide)
    assert [file.name.startswith(wide.name) for file in place.files()] == [True]
    push(sized("int4"), phone.serial)  # which takes the place of that cache in turn
    with filler.open("ab") as file:
        file.write(bytes(6_000_000))
    with pytest.raises(
        PlatformError, match=rf"free in /data/local/tmp; the weight cache of {wide.name} needs 3\d.\d MB"
    ):
        place.reply(wide)


@pytest.mark.parametrize("device", [(), ("--device", "local")])
def test_a_full_or_read_only_cache_folder_is_named_with_the_room_needed(sized, tmp_path, device):
    bundle, disk = sized("fp16"), tmp_path / "disk"
    full, fixed = (
        mobilize(
            "chat", bundle, "-p", "Hi", *device, env={"MOBILIZE_CACHE": str(disk)}, under=small_disk(disk, options)
        )
        for options in ("size=25m", "ro")
    )
    needed = f"{cache_bytes(read_bundle(bundle), 'cpu') / 1e6:.1f} MB"
    for run in (full, fixed):
        assert (run.returncode, str(disk) in run.stderr, "MOBILIZE_CACHE" in run.stderr) == (3, True, True), run.stderr
    assert needed in full.stderr
    assert device or needed in fixed.stderr


def test_a_folder_of_the_callers_is_as_safe_and_keeps_its_other_files(root, tunes, tmp_path):
    (tmp_path / "own/0123456789abcdef").mkdir(parents=True)
    replies = []
    for tune in tunes[:2]:
        with Engine(tune, cache=tmp_path / "own") as engine:
            replies.append(collect(engine.chat(temperature=0).send("Hi", max_tokens=20)))
    assert replies[0] != replies[1]
    assert (tmp_path / "own/0123456789abcdef").exists()
    assert not (root / "weights").exists()


def test_a_gpu_cache_is_used_again_and_rebuilt_when_damaged(trained_model, vulkan, host, tmp_path):
    bundle = export(trained_model, output=tmp_path, ctx=256, backend="gpu", verify=False).path

    def files():
        assert mobilize("chat", bundle, "--backend", "gpu", "-p", QUESTION, env=vulkan).stdout == f"{ANSWER}\n"
        return host.files()

    first = files()
    assert sum(file.stat().st_size for file in first) < cache_bytes(read_bundle(bundle), "gpu")
    assert files() == first
    overwrite(largest := max(first, key=lambda file: file.stat().st_size), 1000, b"\1" * (largest.stat().st_size // 2))
    assert set(files()).isdisjoint(first)
