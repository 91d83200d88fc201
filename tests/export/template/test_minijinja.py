"""Translated templates, rendered by the real runtime, against transformers' own rendering."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from mobilize.errors import BadInputError
from mobilize.export.template.minijinja import MAX_TEMPLATE_CHARACTERS, PYTHON_MACROS, translate

DATA = {
    "s": " a,b ,你好,a\n",
    "d": {"z": 1, "a": None, "k": [1, "x"]},
    "n": None,
    "rows": [{"r": "u", "v": 1}, {"r": "t", "v": None}],
}

EXPRESSIONS = [
    *("d.get('z')", "d.get('y')", "d.get('y', 5)", "d.get('a', 5)", "d.keys() | list", "d.values() | list"),
    *("s.strip()", "s.strip(' a\n')", "s.lstrip()", "s.lstrip(' a')", "s.rstrip()", "s.rstrip('a\n')", "s.split()"),
    *("s.split(',')", "s.split(',')[-1]", "s.split(',')[1]", "s.split(',', 1)", "s.split(',')[1:] | length"),
    *(
        "s.replace(',', ')')",
        "s.replace('a', 'A', 1)",
        "'-'.join(s.split(','))",
        "s.upper().lower()",
        "'ab cd'.title()",
    ),
    *("s.startswith(' a')", "s.endswith(('x', '\n'))", "not s.startswith('(' ~ s[0])", "'ab'.capitalize()"),
    *("s.find('你')", "s.find('?')", "s.count('a')", "[1, 2, 1].count(1)", "'a\nb\n'.splitlines()"),
    *("'abc'.removeprefix('a')", "'abc'.removesuffix('bc')", "'abc'.removesuffix('x')", "s[1:4]", "s[::-1]", "s[-2]"),
    *("n is none", "missing is none", "d.a is not none", "missing is defined", "n is defined", "d.y is undefined"),
    *("n is iterable", "s is sequence", "d is sequence", "d is mapping", "([1] + [2]) is sequence", "1 is iterable"),
    *(
        "true is number",
        "1.5 is float",
        "1 is integer",
        "n is false",
        "false is false",
        "3 is odd",
        "4 is divisibleby 2",
    ),
    *("missing | length", "d | length", "missing | default('x')", "'' | default('x', true)", "n | string", "n | trim"),
    *("[1, none, true] | join(', ')", "d | items | map('first') | list", "d | dictsort | map('first') | join"),
    *("rows | selectattr('r', 'equalto', 'u') | list", "rows | rejectattr('v', 'none') | map(attribute='r') | list"),
    *("[3, 1, 2] | sort | reverse | list", "[3, 1] | min", "[1, 1, 2] | unique | list", "'7' | int + 1", "s | safe"),
    *("d | tojson", "d | tojson(indent=4)", "d | tojson(sort_keys=true, ensure_ascii=false)", "{} | tojson(indent=2)"),
    *("d | tojson(separators=(',', ':'))", "s | tojson", "'a\nb' | indent(2)", "'%s is %d' % ('x', 2)", "'x' * 3"),
    *("n ~ true ~ 1.0", "7 / 2", "7 // 2", "-7 % 3", "2 ** 3", "-(1 + 2) * 3", "1 < 2 < 2", "'z' in d", "'x' not in s"),
    *(
        "'x' in missing",
        "'a' if false",
        "n or 'b'",
        "d.z and 0",
        "range(1, 7, 2) | list",
        "{'a': {'b': 1}}",
        "rows.0.r",
    ),
    *("'text.split(a).strip() {% generation %} }} \\\\ \"'", "'\\u00e9\\t'"),
]
TEMPLATES = [
    *(f"{{{{ {expression} }}}}" for expression in EXPRESSIONS),
    "  {% if true %}\n  a\n  {%- elif false %}b{% else %}c{% endif %}\n {#- note #} d {{- 'e' }}\n",
    "{% set x = 1 %}{% for i in [1, 2] %}{{ x }}{% set x = 5 %}{% endfor %}{{ x }}",
    "{% for k, v in d.items() %}{{ loop.index }}{{ k }}={{ v }}{{ ',' if not loop.last }}{% endfor %}",
    "{% for i in range(6) if i is odd %}{{ loop.cycle('a', 'b') }}{{ i }}{% else %}none{% endfor %}",
    "{% for i in missing %}x{% else %}empty{% endfor %}",
    "{% for i in range(6) %}{% if i == 1 %}{% continue %}{% endif %}{% for j in range(3) %}{% if j > 1 %}{% break %}"
    "{% endif %}{{ j }}{% endfor %}{% if i > 2 %}{% if true %}{% break %}{% endif %}x{% endif %}-{{ i }} {% endfor %}",
    "{% set ns = namespace(n=0) %}{% for i in range(4) %}{% set ns.n = ns.n + i %}{% endfor %}{{ ns.n }}",
    "{% set a, b = 1, 2 %}{% with c = a + b %}{{ c }}{% endwith %}{{ c }}",
    "{% set x = 1 %}{% set t | upper %} a {% set x = 2 %}{{ x }} {% endset %}{{ t }}{{ x }}",
    "{% filter trim %} b {% endfilter %}",
    "{% macro f(x, y='!') %}{{ x }}{{ y }}{% if x %}{{ f(x - 1, y=n) }}{% endif %}{% endmacro %}{{ f(2) + '.' }}",
    "{% macro box() %}[{{ caller(1) }}]{% endmacro %}{% call(x) box() %}{{ x }}{% endcall %}",
    "{% for x in [[1, [2]], 3] recursive %}"
    "{% if x is iterable %}({{ loop(x) }}){% else %}{{ x }}{% endif %}{% endfor %}",
    "{%- generation -%} a {%- endgeneration %}{% raw %}{{ b }}{% endraw %}",
]


@pytest.fixture(scope="module")
def both(tiny_bundle):
    import litert_lm

    litert_lm.set_min_log_severity(litert_lm.LogSeverity.SILENT)
    with litert_lm.Engine(str(tiny_bundle), cache_dir=":nocache") as engine:

        def render(template, values):
            template = f"[{template}]"
            with engine.create_conversation(
                chat_template=PYTHON_MACROS + translate(template), extra_context=values
            ) as chat:
                ours = chat.render_message_to_string("")
            return ours, render_jinja_template([[]], chat_template=template, **values)[0][0]

        yield render


@pytest.mark.parametrize("template", TEMPLATES)
def test_renders_as_in_transformers(both, template):
    ours, theirs = both(template, DATA)
    assert ours == theirs


text = st.text(
    st.characters(categories=("L", "N", "P", "S"), max_codepoint=0x1F64F) | st.sampled_from(" \n\t'\"\\"), max_size=8
)
scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | text
decimals = st.builds(lambda digits, power: float(f"{digits}e{power}"), st.integers(-999, 999), st.integers(-12, 20))
documents = st.recursive(scalars | decimals, lambda inner: st.lists(inner) | st.dictionaries(text, inner), max_leaves=8)


@given(documents)
def test_any_json_value_prints_as_in_python(both, value):
    ours, theirs = both("{{ x }} {{ x | tojson }} {{ x | tojson(indent=2, sort_keys=true) }}", {"x": value})
    assert ours == theirs


@given(
    st.lists(
        st.sampled_from(
            [" ", "\n", "a", ".strip()", "}", "%", "{% if 1 %}b{% endif %}", "{{- 1 }}", "{%- set c = 1 -%}"]
        )
    )
)
def test_any_mix_of_text_and_tags_keeps_its_white_space(both, pieces):
    ours, theirs = both("".join(pieces), DATA)
    assert ours == theirs


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{{ s.zfill(3) }}", "`.zfill()`"),
        ("{{ s.split(sep=',') }}", "`.split()`"),
        ("{{ s | wordwrap }}", "`wordwrap`"),
        ("{{ s | tojson(ensure_ascii=True) }}", "ensure_ascii"),
        ("{{ rows | map('string') }}", "`map`"),
        ("{{ s is callable }}", "`callable`"),
        ("{{ lipsum() }}", "`lipsum`"),
        ("{% include 'other' %}", "include"),
        ("{{ s + }}", "unexpected"),
    ],
)
def test_what_has_no_counterpart_is_refused_with_its_line(line, cause):
    with pytest.raises(BadInputError) as refusal:
        translate(f"first\nsecond\n{line}\nlast")
    assert "Line 3 " in str(refusal.value)
    assert cause in str(refusal.value)
    assert line in str(refusal.value)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("a" * (MAX_TEMPLATE_CHARACTERS + 1), "longer than"),
        ("{{ " + "(" * 500 + "1" + ")" * 500 + " }}", "nests too deeply"),
        ("{{ d" + ".get('a')" * 40 + " }}", "nests too deeply"),
    ],
    ids=["long", "deep", "chained"],
)
def test_limits(template, cause):
    with pytest.raises(BadInputError, match=cause):
        translate(template)
