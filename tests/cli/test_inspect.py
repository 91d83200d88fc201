import json
import re

from tests.support.cli import mobilize


def test_it_shows_the_manifest_sections_tokens_and_runtime(trained_bundle):
    result = mobilize("inspect", trained_bundle, "--check")
    assert result.returncode == 0, result.stderr
    for line in (
        r"source +trained \(LlamaForCausalLM\)",
        r"weights +model.safetensors SHA-256 [0-9a-f]{64}",
        r"context +1024 tokens",
        r"runtime +LiteRT-LM 0\.\d+\.\d+ or later",
        r"start token +0 '<s>'",
        r"stop tokens +1 '</s>', 1015 '<\|im_end\|>'",
        r"thinking +switchable, off by default",
        r".* TFLiteModel .*backend_constraint cpu",
        r" +two turns: passed",
    ):
        assert re.search(f"^{line}$", result.stdout, re.MULTILINE), line


def test_json(tiny_bundle):
    document = json.loads(mobilize("inspect", tiny_bundle, "--json").stdout)
    assert (document["schema"], document["manifest"]["schema"], document["checks"]) == (1, 1, [])
    assert (document["start_token"], document["stop_tokens"][1]) == (None, {"ids": [3], "text": "<|im_end|>"})
