"""What `mobilize inspect` shows of a bundle."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mobilize.bundle.reader import read_bundle


def describe(path: str | Path) -> dict[str, Any]:
    """A bundle's manifest, sections, tokens and needs, as the document of `mobilize inspect --json`."""
    bundle = read_bundle(path)
    metadata, sampler = bundle.metadata, bundle.metadata.sampler_params
    controls = {
        entry["id"]: entry["content"] for entry in json.loads(bundle.tokenizer() or "{}").get("added_tokens", ())
    }

    def token(union: Any) -> dict[str, Any]:
        ids = list(union.token_ids.ids)
        known = "".join(controls[i] for i in ids) if ids and controls.keys() >= set(ids) else None
        return {"ids": ids, "text": union.token_str or known}

    return {
        "schema": 1,
        "path": str(bundle.path),
        "size": bundle.size,
        "container": bundle.container_version,
        "manifest": bundle.manifest and bundle.manifest.model_dump(mode="json"),
        "context": bundle.context,
        "backends": list(bundle.backends),
        "activations": bundle.decoder.items.get("prefer_activation_type"),
        "oldest_runtime": metadata.min_runtime_version or None,
        "model_type": metadata.llm_model_type.WhichOneof("model_type"),
        "thinking": metadata.supports_thinking,
        "tool_calls": metadata.supports_function_calling,
        "start_token": token(metadata.start_token) if metadata.HasField("start_token") else None,
        "stop_tokens": [token(stop) for stop in metadata.stop_tokens],
        "sampler": {"top_k": sampler.k, "top_p": round(sampler.p, 6), "temperature": round(sampler.temperature, 6)}
        if metadata.HasField("sampler_params")
        else None,
        "sections": [asdict(section) for section in bundle.sections],
    }
