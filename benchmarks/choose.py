"""The example of docs/choose.md: real bundles, on two phones of the test rig that differ in RAM.

python -m benchmarks.choose FOLDER
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from mobilize.export import export
from tests.rig.image import system_image
from tests.rig.phones import Rig

MODELS = {
    "smol-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smol-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "granite-350m": "ibm-granite/granite-4.0-350m",
}
PHONES_MB = {"Small rig phone": 1000, "Large rig phone": 8000}
SUITE = """bundles = ["smol-135m.litertlm", "smol-360m.litertlm", "granite-350m.litertlm"]
threads = [1, 2]
prompts = [256]
tasks = "orders.jsonl"
[budget]
max_task_s = { p95 = "5s" }
"""
TASKS = 60
NUMBERS = {"two": 2, "three": 3, "five": 5, "half a dozen": 6, "ten": 10, "a dozen": 12}
ITEMS = ["bagels", "croissants", "muffins", "pretzels", "scones"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
MESSAGES = [
    "Could I get {count} {item} for {day}?",
    "On {day} we need {count} {item}, please.",
    "No {other} this time. I'll pick up {count} {item} on {day}.",
]
FIELDS = {"item": {"enum": ITEMS}, "count": {"type": "integer"}, "day": {"enum": DAYS}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}


def order(chance):
    (item, other), count, day = chance.sample(ITEMS, 2), chance.choice(list(NUMBERS)), chance.choice(DAYS)
    message = chance.choice(MESSAGES).format(count=count, item=item, other=other, day=day)
    return {
        "prompt": f"Give this bakery order as JSON, with the item, its count and the day.\n\n{message}",
        "response_format": {"type": "json_schema", "json_schema": {"name": "order", "schema": SCHEMA}},
        "answer": {"item": item, "count": NUMBERS[count], "day": day},
    }


def main(folder):
    folder.mkdir(exist_ok=True)
    for name, model in MODELS.items():
        export(model, output=folder / f"{name}.litertlm", ctx="2k")
    chance = random.Random(0)
    (folder / "orders.jsonl").write_text("".join(json.dumps(order(chance)) + "\n" for _ in range(TASKS)))
    (folder / "suite.toml").write_text(SUITE)
    image = system_image()
    with tempfile.TemporaryDirectory() as scratch, Rig(image, Path(scratch)) as rig:
        for name, megabytes in PHONES_MB.items():
            rig.phone(name).memory(1000 * megabytes, 800 * megabytes)
        command = [Path(sys.executable).with_name("mobilize"), "farm", "suite.toml", "--choose", "--out", "results"]
        return subprocess.run(command, cwd=folder).returncode


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).absolute()))
