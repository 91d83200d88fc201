from mobilize.export import export
from mobilize.runtime import Engine
from tests.support.checkpoints import tiny_checkpoint
from tests.support.replies import collect


def test_a_new_bundle_at_the_same_path_does_not_meet_the_old_weight_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOBILIZE_CACHE", str(tmp_path / "cache"))
    replies = []
    for seed in (0, 1):
        path = export(tiny_checkpoint(tmp_path / "model", seed=seed), output=tmp_path, ctx=64, verify=False).path
        with Engine(path) as engine:
            replies.append(collect(engine.chat().send("Hi", max_tokens=20)))
    assert replies[0] != replies[1]
    assert len([path for path in (tmp_path / "cache").rglob("*") if path.is_file()]) == 1
