"""Translates a chat template from transformers' Jinja2 to the MiniJinja that LiteRT-LM embeds.

The two look alike and differ in many small ways, most of them silent. The template is parsed by Jinja2 itself and
written out again construct by construct, and whatever has no exact counterpart is refused with its line. The output
calls the macros of PYTHON_MACROS, which must come before it.
"""

import json
import re
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any

from jinja2 import TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mobilize.errors import BadInputError

MAX_TEMPLATE_CHARACTERS = 200_000
PYTHON_MACROS = resources.files(__package__).joinpath("python.jinja").read_text("utf-8")

_Call = nodes.Call | nodes.Filter | nodes.Test
_Rewrites = dict[tuple[str, int], str]

# What each method becomes, by its name and number of arguments. {0} is the object.
_METHODS = {
    ("capitalize", 0): "({0} | capitalize)",
    ("count", 1): "((({0} | split({1}) | list) if {0} is string else ([{1}] + {0}) | select('eq', {1}) | list)"
    " | length - 1)",
    ("endswith", 1): "({0} is endingwith({1}))",
    ("find", 1): "(({0} | split({1}) | first | length) if {1} in {0} else -1)",
    ("get", 1): "({0}[{1}] if {1} in {0} else none)",
    ("get", 2): "({0}[{1}] if {1} in {0} else {2})",
    ("items", 0): "({0} | items | list)",
    ("join", 1): "({1} | join({0}))",
    ("keys", 0): "({0} | list)",
    ("lower", 0): "({0} | lower)",
    ("lstrip", 0): "({0} | lstrip)",
    ("lstrip", 1): "({0} | lstrip({1}))",
    ("removeprefix", 1): "({0}[({1} | length):] if {0} is startingwith({1}) else {0})",
    ("removesuffix", 1): "({0}[:({0} | length) - ({1} | length)] if {0} is endingwith({1}) else {0})",
    ("replace", 2): "({0} | replace({1}, {2}))",
    ("replace", 3): "({0} | split({1}, {3}) | join({2}))",
    ("rstrip", 0): "({0} | rstrip)",
    ("rstrip", 1): "({0} | rstrip({1}))",
    ("split", 0): "({0} | split | list)",
    ("split", 1): "({0} | split({1}) | list)",
    ("split", 2): "({0} | split({1}, {2}) | list)",
    ("splitlines", 0): "({0} | lines)",
    ("startswith", 1): "({0} is startingwith({1}))",
    ("strip", 0): "({0} | trim)",
    ("strip", 1): "({0} | trim({1}))",
    ("title", 0): "({0} | title)",
    ("upper", 0): "({0} | upper)",
    ("values", 0): "({0} | items | map('last') | list)",
}
_FILTERS = {
    ("count", 0): "({0} | default([]) | length)",
    ("items", 0): "({0} | default({{}}) | items | list)",
    ("join", 0): "py_join({0}, '')",
    ("join", 1): "py_join({0}, {1})",
    ("length", 0): "({0} | default([]) | length)",
    ("replace", 2): "(py_str({0}) | replace({1}, {2}))",
    ("replace", 3): "(py_str({0}) | split({1}, {3}) | join({2}))",
    ("safe", 0): "{0}",
    ("string", 0): "py_str({0})",
    ("trim", 0): "(py_str({0}) | trim)",
    ("trim", 1): "(py_str({0}) | trim({1}))",
    **{(name, 0): f"(py_str({{0}}) | {name})" for name in ("capitalize", "lower", "title", "upper")},
}
_TESTS = {
    # The runtime's own `none` test is true of undefined values, and false of none.
    ("none", 0): "({0} == none)",
    ("iterable", 0): "({0} != none and {0} is iterable)",
    ("sequence", 0): "({0} != none and {0} is iterable)",
    ("number", 0): "({0} is number or {0} is boolean)",
}
_SAME_FILTERS = frozenset(
    """abs batch d default dictsort first float format indent int last list map max min reject rejectattr reverse
    select selectattr sort sum unique""".split()  # noqa: SIM905
)
_SAME_TESTS = frozenset(
    """!= < <= == > >= boolean defined divisibleby eq equalto even false float ge greaterthan gt in integer le lessthan
    lower lt mapping ne odd sameas string true undefined upper""".split()  # noqa: SIM905
)
_FUNCTIONS = frozenset(("caller", "dict", "loop", "namespace", "raise_exception", "range", "strftime_now"))
_COMPARISONS = {"eq": "==", "ne": "!=", "gt": ">", "gteq": ">=", "lt": "<", "lteq": "<=", "in": "in", "notin": "not in"}


class _GenerationTag(Extension):
    """Accepts transformers' `{% generation %}` tag and drops it, since it only marks text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def literal(value: Any) -> str:
    """A constant in MiniJinja."""
    if value is None:
        return "none"
    # The runtime rewrites whatever looks like a Python method call or a generation tag, even inside a string.
    pattern = r"\.(?=[a-z]+\()|%(?= (end)?generation)"
    return re.sub(pattern, lambda m: f"\\u{ord(m[0]):04x}", json.dumps(value, ensure_ascii=False))


def translate(template: str) -> str:
    if len(template) > MAX_TEMPLATE_CHARACTERS:
        raise BadInputError(f"The chat template is longer than the limit of {MAX_TEMPLATE_CHARACTERS:,} characters.")
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    try:
        tree = jinja.parse(template)
        return "\n".join(_Translator(tree).statements(tree.body))
    except TemplateSyntaxError as error:
        line = "".join(template.splitlines()[error.lineno - 1 : error.lineno]).strip()
        raise BadInputError(
            f"Line {error.lineno} of the chat template: {error.message}\n    {line[:200]}\n"
            "Rewrite that line in a copy of the template, and give the copy with --chat-template."
        ) from error
    except RecursionError as error:
        raise BadInputError(
            "The chat template nests too deeply to read. Give a simpler one with --chat-template."
        ) from error


def _refuse(node: nodes.Node, what: str) -> TemplateSyntaxError:
    return TemplateSyntaxError(f"LiteRT-LM's template engine has no counterpart for {what}.", node.lineno)


def _tag(text: str) -> str:
    return f"{{%- {text} -%}}"


def _leaves_loop(node: nodes.Node) -> bool:
    """Whether a statement holds a break or continue of the loop around it."""
    if isinstance(node, nodes.Break | nodes.Continue):
        return True
    return not isinstance(node, nodes.For) and any(map(_leaves_loop, node.iter_child_nodes()))


class _Translator:
    def __init__(self, tree: nodes.Template) -> None:
        self.functions = _FUNCTIONS | {macro.name for macro in tree.find_all(nodes.Macro)}

    def statements(self, body: Sequence[nodes.Node]) -> Iterator[str]:
        for index, node in enumerate(body):
            yield from self.statement(node)
            if _leaves_loop(node):
                yield from self.block("if not py_loop.skip", body[index + 1 :], "endif")
                return

    def block(self, opening: str, body: Sequence[nodes.Node], closing: str | None = None) -> Iterator[str]:
        yield _tag(opening)
        yield from (f"  {line}" for line in self.statements(body))
        if closing:
            yield _tag(closing)

    def statement(self, node: nodes.Node) -> Iterator[str]:
        match node:
            case nodes.Output():
                yield from (f"{{{{- {self.text(part)} -}}}}" for part in node.nodes)
            case nodes.If():
                for keyword, branch in (("if", node), *(("elif", branch) for branch in node.elif_)):
                    yield from self.block(f"{keyword} {self.value(branch.test)}", branch.body)
                yield from self.block("else", node.else_, "endif") if node.else_ else [_tag("endif")]
            case nodes.For():
                yield from self.loop(node)
            case nodes.Break() | nodes.Continue():
                yield _tag("set py_loop.skip = true")
                yield _tag(f"set py_loop.stop = {literal(isinstance(node, nodes.Break))}")
            case nodes.Assign():
                yield _tag(f"set {self.target(node.target)} = {self.value(node.node)}")
            case nodes.AssignBlock() | nodes.FilterBlock():
                # In Jinja2 a block is a scope, and a filter on it has the block's text as its missing subject.
                yield _tag("set py_block")
                yield from self.block("with py_scope = true", node.body, "endwith")
                yield _tag("endset")
                value = self.value(node.filter)
                assigns = isinstance(node, nodes.AssignBlock)
                yield _tag(f"set {self.target(node.target)} = {value}") if assigns else f"{{{{- {value} -}}}}"  # type: ignore[union-attr]
            case nodes.With():
                pairs = [f"{self.target(t)} = {self.value(v)}" for t, v in zip(node.targets, node.values, strict=True)]
                yield from self.block(f"with {', '.join(pairs) or 'py_scope = true'}", node.body, "endwith")
            case nodes.Macro():
                yield from self.block(f"macro {node.name}({self.parameters(node)})", node.body, "endmacro")
            case nodes.CallBlock():
                yield from self.block(f"call({self.parameters(node)}) {self.value(node.call)}", node.body, "endcall")
            case _:
                raise _refuse(node, f"the {type(node).__name__.lower()} statement")

    def loop(self, node: nodes.For) -> Iterator[str]:
        """Translate a loop. MiniJinja has no break or continue, and leaks one iteration's variables into the next."""
        leaves = any(map(_leaves_loop, node.body))
        condition = f" if {self.value(node.test)}" if node.test else ""
        if leaves:
            yield _tag("with py_loop = namespace(stop=false)")
        recursive = " recursive" * node.recursive
        yield _tag(f"for {self.target(node.target)} in {self.value(node.iter)}{condition}{recursive}")
        if leaves:
            yield _tag("set py_loop.skip = false")
            yield _tag("if not py_loop.stop")
        yield from self.block("with py_scope = true", node.body, "endwith")
        if leaves:
            yield _tag("endif")
        yield from self.block("else", node.else_, "endfor") if node.else_ else [_tag("endfor")]
        if leaves:
            yield _tag("endwith")

    def parameters(self, node: nodes.Macro | nodes.CallBlock) -> str:
        defaults = [""] * (len(node.args) - len(node.defaults)) + [f"={self.value(value)}" for value in node.defaults]
        return ", ".join(name.name + default for name, default in zip(node.args, defaults, strict=True))

    def target(self, node: nodes.Node) -> str:
        if isinstance(node, nodes.Tuple):
            return f"({', '.join(map(self.target, node.items))})"
        return f"{node.name}.{node.attr}" if isinstance(node, nodes.NSRef) else self.value(node)

    def text(self, node: nodes.Node) -> str:
        """An expression as Python's str() prints it: None, True and lists are spelled otherwise in MiniJinja."""
        is_text = isinstance(node, nodes.TemplateData | nodes.Concat) or isinstance(getattr(node, "value", 0), str)
        return self.value(node) if is_text else f"py_str({self.value(node)})"

    def value(self, node: nodes.Node | None) -> str:
        match node:
            case None:
                return "py_block"
            case nodes.TemplateData():
                return literal(node.data)
            case nodes.Const():
                return literal(node.value)
            case nodes.Name() if node.name not in ("varargs", "kwargs"):
                return node.name
            case nodes.List() | nodes.Tuple():
                return f"[{', '.join(map(self.value, node.items))}]"
            case nodes.Dict():
                pairs = (f"{self.value(item.key)}: {self.value(item.value)}" for item in node.items)
                return "{" + ", ".join(pairs) + " }"
            case nodes.Getattr():
                return f"{self.value(node.node)}.{node.attr}"
            case nodes.Getitem():
                return f"{self.value(node.node)}[{self.value(node.arg)}]"
            case nodes.Slice():
                bounds = (node.start, node.stop, *([node.step] if node.step else []))
                return ":".join(self.value(bound) if bound else "" for bound in bounds)
            case nodes.Concat():
                return f"({' ~ '.join(map(self.text, node.nodes))})"
            case nodes.Mod(left=nodes.Const(value=str())):
                values = node.right.items if isinstance(node.right, nodes.Tuple) else [node.right]
                return f"({self.value(node.left)} | format({', '.join(map(self.value, values))}))"
            case nodes.BinExpr():
                return f"({self.value(node.left)} {node.operator} {self.value(node.right)})"
            case nodes.UnaryExpr():
                return f"({node.operator.strip('+')} {self.value(node.node)})"
            case nodes.Compare():
                sides = [self.value(node.expr), *(self.value(operand.expr) for operand in node.ops)]
                pairs = (f"{sides[i]} {_COMPARISONS[operand.op]} {sides[i + 1]}" for i, operand in enumerate(node.ops))
                return f"({' and '.join(pairs)})"
            case nodes.CondExpr():
                otherwise = f" else {self.value(node.expr2)}" if node.expr2 else ""
                return f"({self.value(node.expr1)} if {self.value(node.test)}{otherwise})"
            case nodes.Filter():
                return self.filter(node)
            case nodes.Test() if node.name in _SAME_TESTS:
                return f"({self.value(node.node)} is {node.name}({self.arguments(node)}))"
            case nodes.Test():
                return self.rewrite(_TESTS, node.name, node.node, node, f"the test `{node.name}`")
            case nodes.Call():
                return self.call(node)
        assert node is not None
        raise _refuse(node, f"`{getattr(node, 'name', type(node).__name__)}`")

    def filter(self, node: nodes.Filter) -> str:
        if node.name == "tojson":
            names = ("ensure_ascii", "indent", "separators", "sort_keys")
            options = dict(zip(names, node.args, strict=False)) | {option.key: option.value for option in node.kwargs}
            if options.pop("ensure_ascii", nodes.Const(False)) != nodes.Const(False):
                raise _refuse(node, "tojson(ensure_ascii=True)")
            keywords = (f"{key}={self.value(value)}" for key, value in options.items())
            return f"py_json({', '.join([self.value(node.node), *keywords])})"
        if node.name not in _SAME_FILTERS:
            return self.rewrite(_FILTERS, node.name, node.node, node, f"this use of the filter `{node.name}`")
        arguments = self.arguments(node)
        name = node.name
        # These filters name another filter or a test, which must then mean the same in both engines.
        place = {"map": 0, "select": 0, "reject": 0, "selectattr": 1, "rejectattr": 1}.get(name, len(node.args))
        for named in (getattr(argument, "value", None) for argument in node.args[place : place + 1]):
            if named == "none" and name != "map":
                arguments = ", ".join([*map(self.value, node.args[:place]), '"eq"', "none"])
            elif named not in (_SAME_FILTERS | {"lower", "upper", "trim", "length"} if name == "map" else _SAME_TESTS):
                raise _refuse(node, f"`{name}` with {named!r}")
        return f"({self.value(node.node)} | {name}({arguments}))"

    def call(self, node: nodes.Call) -> str:
        match node.node:
            case nodes.Name(name=name) if name in self.functions:
                return f"{name}({self.arguments(node)})"
            case nodes.Getattr(node=nodes.Name(name="loop"), attr=method):
                return f"loop.{method}({self.arguments(node)})"
            case nodes.Getattr(node=subject, attr="startswith" | "endswith" as method) if node.args and isinstance(
                node.args[0], nodes.Tuple
            ):
                tests = (_METHODS[method, 1].format(self.value(subject), self.value(x)) for x in node.args[0].items)
                return f"({' or '.join(tests)})"
            case nodes.Getattr(node=subject, attr=method):
                return self.rewrite(_METHODS, method, subject, node, f"this use of Python's `.{method}()`")
        raise _refuse(node, f"the function `{getattr(node.node, 'name', '?')}`")

    def rewrite(self, table: _Rewrites, name: str, subject: nodes.Node | None, node: _Call, what: str) -> str:
        if node.kwargs or node.dyn_args or node.dyn_kwargs or (name, len(node.args)) not in table:
            raise _refuse(node, what)
        text = table[name, len(node.args)].format(self.value(subject), *map(self.value, node.args))
        if len(text) > MAX_TEMPLATE_CHARACTERS:  # some rewrites repeat their subject, so a chain of them doubles
            raise RecursionError
        return text

    def arguments(self, node: _Call) -> str:
        if node.dyn_args or node.dyn_kwargs:
            raise _refuse(node, "* and ** in a call")
        return ", ".join([*map(self.value, node.args), *(f"{k.key}={self.value(k.value)}" for k in node.kwargs)])
