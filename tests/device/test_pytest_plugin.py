import os
import subprocess
import sys

TESTS = """
import os, pathlib, pytest

@pytest.mark.parametrize("prompt", [16, 32])
def test_speed(bench, device, prompt):
    result = bench({bundle!r}, prompts=prompt, decode=8, repeats=1, check=False)
    assert result.speeds[0].prompt == prompt
    assert result.device.serial == device.serial
    pathlib.Path(f"ran {{device.serial[-4:]}} {{os.environ.get('PYTEST_XDIST_WORKER')}}").touch()
"""


def run_pytest(folder, source, *flags):
    (folder / "test_theirs.py").write_text(source)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "mobilize.device.pytest_plugin",
        "-p",
        "xdist.plugin",
        *flags,
    ]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)


def test_tests_run_on_each_phone_with_a_worker_each(tiny_bundle, rig, tmp_path):
    rig.phone(), rig.phone()
    flags = ["-n", "2", "--dist", "loadgroup", "--mobilize-out", "kept"]
    done = run_pytest(tmp_path, TESTS.format(bundle=str(tiny_bundle)), *flags)
    assert "4 passed" in done.stdout, done.stdout
    serials, workers = zip(*sorted(file.name.split()[1:] for file in tmp_path.glob("ran *")), strict=True)
    assert (serials, set(workers)) == (("6000", "6001"), {"gw0", "gw1"})
    assert len(list(tmp_path.glob("kept/*/1/report.html"))) == 4


def test_a_second_session_keeps_the_firsts_results(tiny_bundle, tmp_path):
    flags = ["--mobilize-device", "local", "--mobilize-out", "kept", "-k", "16", "-rP"]
    said = [run_pytest(tmp_path, TESTS.format(bundle=str(tiny_bundle)), *flags).stdout for _ in range(2)]
    assert ["is kept in" in each for each in said] == [False, True]
    assert len(list(tmp_path.glob("kept/*/1/earlier/*/result.json"))) == 1


def test_an_empty_rack_or_a_broken_run_does_not_pass(tiny_bundle, rig, tmp_path):
    source = TESTS.format(bundle=str(tiny_bundle))
    empty = run_pytest(tmp_path, source)
    assert "2 errors" in empty.stdout
    assert "No Android device is attached" in empty.stdout
    broken = run_pytest(tmp_path, source, "--mobilize-device", rig.phone(abi="x86").serial)
    assert "2 failed" in broken.stdout
    assert "needs arm64-v8a or x86_64" in broken.stdout


def test_a_projects_own_device_fixture_is_left_alone(rig, tmp_path):
    rig.phone(), rig.phone()
    source = "import pytest\n@pytest.fixture\ndef device(): return 'cuda'\ndef test_it(device): assert device == 'cuda'"
    assert "1 passed" in run_pytest(tmp_path, source).stdout
