from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from mobilize.base.units import format_bytes
from mobilize.cli.console import JsonFlag, TerminalProgress, out, print_json
from mobilize.cli.flags import BundleArgument
from mobilize.errors import BadInputError, CheckFailedError


def inspect(
    bundle: BundleArgument,
    check: Annotated[bool, typer.Option("--check", help="Also run export's checks in the real runtime.")] = False,
    card: Annotated[bool, typer.Option("--card", help="Print a model card for the hub instead.")] = False,
    fidelity: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For the card: the output of `mobilize eval --json`.")
    ] = None,
    speeds: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For the card: a folder that bench or farm wrote.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what a bundle holds, where it came from, and what it needs. Any tool may have made it."""
    from mobilize import export
    from mobilize.bundle.locate import locate
    from mobilize.describe import describe

    if (fidelity or speeds) and not card:
        raise BadInputError("--fidelity and --speeds are for a model card. Add --card.")
    progress = TerminalProgress()
    more = {}
    path = locate(bundle, progress).path
    facts = describe(path)
    checks = export.check(path, progress=progress) if check else []
    if card and all(result.outcome != "failed" for result in checks):
        from mobilize.device import model_card

        more = {"card": model_card(path, fidelity=fidelity, speeds=speeds, progress=progress)}
    if as_json:
        print_json({**facts, "checks": [asdict(result) for result in checks], **more})
    elif card:
        out.print(more.get("card", ""), end="")
    else:
        rows = _rows(facts) + [("check", f"{c.name}: {c.outcome}{c.detail and f' ({c.detail})'}") for c in checks]
        for index, (label, value) in enumerate(rows):
            out.print(f"{'' if index and rows[index - 1][0] == label else label:<14}{value}")
    if damage := next((result.detail for result in checks if result.name == "contents"), None):
        raise CheckFailedError(damage)
    if failed := [result.name for result in checks if result.outcome == "failed"]:
        advice = "again, with this version of" if facts["manifest"] else "with"
        raise CheckFailedError(
            f"{bundle} failed these checks: {', '.join(failed)}. Export its checkpoint {advice} mobilize."
        )


def _rows(facts: dict[str, Any]) -> list[tuple[str, str]]:
    def token(entry: dict[str, Any]) -> str:
        return " ".join([*map(str, entry["ids"]), *([] if entry["text"] is None else [repr(entry["text"])])])

    def pairs(table: dict[str, Any]) -> str:
        return ", ".join(f"{key} {value}" for key, value in table.items())

    rows = [("bundle", f"{facts['path']} ({format_bytes(facts['size'])})")]
    if manifest := facts["manifest"]:
        source = manifest["source"]
        at = f" at {source['revision']}" if source["revision"] else ""
        rows += [("source", f"{source['model']}{at} ({source['architecture']})")]
        rows += [("weights", f"{name} SHA-256 {digest}") for name, digest in source["weights"].items()]
        if adapter := source["adapter"]:
            rows += [("adapter", adapter["model"] + (f" at {adapter['revision']}" if adapter["revision"] else ""))]
            rows += [("adapter", f"{name} SHA-256 {digest}") for name, digest in adapter["files"].items()]
        rows += [("recipe", manifest["recipe"]["name"])]
        rows += [("made by", f"{manifest['engine']}: {pairs(manifest['tools'])}")]
        if manifest["step_tokens"] > 1:
            rows += [("guesses", f"{manifest['draft']}, up to {manifest['step_tokens']} tokens a step")]
        if manifest["rewind"] is not None:
            rows += [("rewind", f"at most {manifest['rewind']} tokens")]
        if peak := manifest["predicted_peak_bytes"]:
            bases = {"gpu": "estimated for the GPU", "cpu": f"predicted, with the {manifest['kv']} cache"}
            rows += [("peak RAM", f"{format_bytes(peak)} ({bases[manifest['backend']]})")]
    else:
        rows += [("source", "unknown: another tool made this bundle")]
    default = {True: ", on by default", False: ", off by default", None: ""}[manifest and manifest["think"]]
    precision = f" (GPU in {facts['activations']})" if facts["activations"] else ""
    return [
        *rows,
        ("context", f"{facts['context']} tokens" if facts["context"] else "not stated"),
        ("backends", ", ".join(facts["backends"]) + precision),
        ("runtime", f"LiteRT-LM {facts['oldest_runtime']} or later" if facts["oldest_runtime"] else "not stated"),
        ("start token", token(facts["start_token"]) if facts["start_token"] else "none"),
        ("stop tokens", ", ".join(map(token, facts["stop_tokens"])) or "none"),
        ("sampler", pairs(facts["sampler"]) if facts["sampler"] else "not stated"),
        ("thinking", f"switchable{default}" if facts["thinking"] else "no switch"),
        ("tool calls", _calls(facts)),
        *(
            ("sections", f"{format_bytes(s['size']):>10}  {s['kind']}  {pairs(s['items'])}".rstrip())
            for s in facts["sections"]
        ),
    ]


def _calls(facts: dict[str, Any]) -> str:
    parser = "by regular expressions" if facts["model_type"] == "generic_model" else f"as {facts['model_type']}"
    how = f"parsed {parser}" if facts["tool_calls"] else "not parsed"
    if not (calls := facts["manifest"] and facts["manifest"]["tool_calls"]):
        return how
    written = " ".join(filter(None, [calls["start"], calls["syntax"], calls["end"]]))
    return f"{how if facts['tool_calls'] else 'parsed by mobilize, and not by the runtime'} ({written})"
