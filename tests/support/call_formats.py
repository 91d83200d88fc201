"""Small chat templates, each with the habits of one family's: where it lists tools, and how it prints a call."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from tests.support import tokenizers
from tests.support.checkpoints import tiny_checkpoint
from tests.support.needs import shared_file


@dataclass(frozen=True)
class Family:
    found: tuple[str, str]  # the syntax and the parser that export must find
    write: Callable  # the model's text for a list of names and arguments
    prints: str = ""  # Jinja for one call `c`. Without it, the template ignores `tool_calls`.
    tokens: tuple[str, ...] = ()
    listing: str = "{{ tools | tojson if tools }}"
    given: Callable = lambda messages, tools: (messages, {"tools": tools})  # how transformers' users pass tools
    most_calls: int = 2

    @property
    def template(self):
        calls = f"{{% for call in m.tool_calls %}}{{% set c = call.function %}}{self.prints}{{% endfor %}}"
        return (
            f"<|im_start|>{self.listing}<|im_end|>\n{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n"
            f"{{{{ m.content }}}}{calls}<|im_end|>\n{{% endfor %}}"
            "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
        )

    def checkpoint(self, folder):
        return checkpoint_with(folder, self.template, *self.tokens)


class _MiniCPM5(Family):
    def checkpoint(self, folder):
        template = "{%- set enable_thinking = none %}" + shared_file("minicpm5/1B/chat_template.jinja").read_text(
            "utf-8"
        )
        return tiny_checkpoint(folder, template, tokenizers.minicpm5(base_size=1014))


def checkpoint_with(folder, template, *tokens):
    controls = map(tokenizers.control, ("<s>", "</s>", "<|im_start|>", "<|im_end|>", *tokens))
    return tiny_checkpoint(folder, template, tokenizers.byte_level([*controls], 1024, []))


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


def objects(calls, key="arguments", **more):
    return [{"name": name, key: arguments, **more} for name, arguments in calls]


def hermes(calls):
    return "\n".join(f"<tool_call>\n{as_json(call)}\n</tool_call>" for call in objects(calls))


def python(calls):
    def pairs(arguments):
        return ", ".join(f"{key}={as_json(v) if isinstance(v, str) else v}" for key, v in arguments.items())

    return f"<|tool_call_start|>[{', '.join(f'{name}({pairs(values)})' for name, values in calls)}]<|tool_call_end|>"


def xml(calls):
    def parameters(arguments):
        return "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())

    return "".join(f"<tool_call>\n<function={n}>\n{parameters(v)}</function>\n</tool_call>" for n, v in calls)


def minicpm5(calls):
    def value(text):
        return f"<![CDATA[{text}]]>" if isinstance(text, str) and re.search("[<&\n]", text) else text

    def parameters(arguments):
        return "".join(f'<param name="{key}">{value(text)}</param>' for key, text in arguments.items())

    return "\n".join(f'<function name="{name}">{parameters(values)}</function>' for name, values in calls)


HERMES_HINT = 'Reply with <tool_call>\n{"name": <name>, "arguments": <object>}\n</tool_call>'
LFM_TOKENS = ("<|tool_call_start|>", "<|tool_call_end|>")
FAMILIES = {
    "Granite 4": Family(
        ("json", "runtime"), hermes, "{{ '\n' if not loop.first }}<tool_call>\n{{ c | tojson }}{{ '\n' }}</tool_call>"
    ),
    "SmolLM3": Family(
        ("json", "runtime"),
        hermes,
        listing=f"{{{{ python_tools }}}}{{% if xml_tools %}}{{{{ xml_tools | string }}}}{HERMES_HINT}{{% endif %}}",
        given=lambda messages, tools: (messages, {"xml_tools": tools}),
    ),
    "LFM2": Family(("python", "runtime"), python, tokens=LFM_TOKENS),
    "LFM2.5": Family(
        ("python", "runtime"),
        python,
        "{{ '<|tool_call_start|>[' if loop.first else ', ' }}{{ c.name }}({% for k, v in c.arguments.items() %}"
        "{{ ', ' if not loop.first }}{{ k }}={{ v | tojson if v is string else v }}{% endfor %})"
        "{{ ']<|tool_call_end|>' if loop.last }}",
        LFM_TOKENS,
    ),
    "Phi-4-mini": Family(
        ("json-list", "runtime"),
        lambda calls: f"<|tool_call|>{as_json(objects(calls))}<|/tool_call|>",
        tokens=("<|tool_call|>", "<|/tool_call|>"),
        listing="{{ messages[0].tools }}",
        given=lambda messages, tools: (
            [{"role": "system", "content": "", "tools": as_json([tool["function"] for tool in tools])}, *messages],
            {},
        ),
    ),
    "Qwen3.5": Family(
        ("xml", "mobilize"),
        xml,
        "<tool_call>\n<function={{ c.name }}>\n{% for k, v in c.arguments.items() %}<parameter={{ k }}>\n{{ v }}\n"
        "</parameter>\n{% endfor %}</function>\n</tool_call>",
    ),
    "Llama 3.2": Family(
        ("json", "mobilize"),
        lambda calls: as_json(objects(calls, "parameters")[0]),
        '{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}',
        most_calls=1,
    ),
    "Granite 3.3": Family(
        ("json-list", "mobilize"), lambda calls: f"<|tool_call|>{as_json(objects(calls))}", tokens=("<|tool_call|>",)
    ),
    "Ministral": Family(
        ("named", "mobilize"),
        lambda calls: "".join(f"[TOOL_CALLS]{name}[ARGS]{as_json(values)}" for name, values in calls),
        "[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}",
        ("[TOOL_CALLS]", "[ARGS]"),
    ),
    "MiniCPM5": _MiniCPM5(("minicpm5", "runtime"), minicpm5, prints="its own"),
    "Mistral Nemo": Family(
        ("json-list", "mobilize"),
        lambda calls: f"[TOOL_CALLS]{as_json(objects(calls))}",
        "{{ raise_exception('No id') if call.id | length != 9 }}{{ '[TOOL_CALLS][' if loop.first else ', ' }}"
        "{{ c | tojson }}{{ ']' if loop.last }}",
        ("[TOOL_CALLS]",),
    ),
}
