"""Writes jinja_cases.json: small templates, and what Jinja2, set up by transformers, makes of them."""

import json
from pathlib import Path

import jinja2
from transformers.utils.chat_template_utils import _compile_jinja_template

VARIABLES = {
    "s": " Héllo, wörld 🎨\u3000",
    "words": ["pear", "Apple", "fig", "apple"],
    "numbers": [3, -1, 2.5, 0, 7],
    "nothing": None,
    "d": {"b": 1, "A": [True, None], "items": "own", "é": {"x": 2.0}},
    "people": [
        {"name": "Ada", "age": 36, "home": {"city": "Rome"}},
        {"name": "bo", "age": 7, "home": {"city": "Oslo"}},
        {"name": "Cy", "age": 36, "home": {}},
    ],
    "tree": [{"n": 1, "kids": [{"n": 2, "kids": [{"n": 3}]}]}, {"n": 4}],
    "odd": "a'b\"c\\\n\t\x00\x7f\u00a0\u200b<&>\U0001f3a8",
    "floats": [0.1, 1e-05, 0.0001, 1e15, 1e16, 123456789.125, -0.0, 1.5e300, 5e-324, 100.0],
}

# One expression a line. Each is printed inside a list, so that its type shows too.
EXPRESSIONS = r"""
1 + 2 * 3 - 4 / 8, 2 ** 3 ** 2, -2 ** 2, 2 ** -1, 1_000 + 1e3, +3, - - 3, true + true
7 // 2, -7 // 2, 7 // -2, -7 % 3, 7 % -3, 7.5 // 2, -7.5 % 2, 6 / 3
'a' ~ 1 ~ none ~ missing ~ 2.0, 1 ~ 2 * 3, 'ab' * 2, 2 * [0], 'a' * -1, [1] + [2], (1,) + (2, 3), ()
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0, true == 1, 'a' < 'B', [1, 2] < [1, 3], [1] < [1, 0], (1,) == [1], 2 >= 2, 3 <= 2
{'a': 1, 'b': 2} == {'b': 2, 'a': 1}, none == missing, missing == other, {1: 'a', 1: 'b'}, {'a': {'b': {}}}
0 or '', 0 or 'x', 1 and [], not 1 == 2, not missing, 'a' if 0 else 'b' if 0 else 'c', ('a' if 0) is defined
'ö' in s, 'b' in d, 'fig' not in words, 1 in missing, 3 in range(4), '' in '', not 'x' in 'y'
'a\n\t\\\'\"\x41\u00e9\U0001F3A8\101\q' "b" 'c', '}}', '%}'
s[1], s[2], s[-2], s[1:6], s[::-1], s[-4:], s[:-100], s[100:], s[::3], s[8:2:-2], s[99] is defined
words[-1], words[1:], words[::-2], words[3:1], words[9] is defined, words.0, (1, 2, 3)[1:], range(9)[2], words[:none]
d.b, d['A'][0], d['items'], d.é.x, d.missing is defined, d.get('no'), d.get('no', 5), d.get('b'), nothing.x is defined
d.keys() | list, d.values() | list, d.items() | list, d.copy() == d, words.index('fig'), words.count('pear')
odd | safe + '<', '<' + '>' | safe, '<' | safe + '>' | safe, '<' ~ '>' | safe, d | tojson | safe + '"', 3 | safe
'<' | e | e, '<' | e | forceescape, '<' | safe is escaped, '<' is escaped, ('<' | safe) * 2, ('<a>' | safe)[1:]
('ab' | safe)[::-1]
(' <a ' | safe) | trim + '<', '<a' | safe | upper, '<a' | safe | title, '<a' | safe | replace('a', '>')
'<' | safe | string
('<a' | safe).replace('a', '>'), ('<' | safe).join(['>', '&']), ('{}<' | safe).format('>'), ('a b' | safe).split()
('%s<' | safe) % '>', ('%s%d' | safe) % ('>', 2), '%s<' | safe | format('>'), ['<' | safe, '>'] | join
'<' | safe == '<'
'{}{}{x}'.format(*[1, 2], **{'x': 3}), dict(a=1, **{'b': 2}), range(*(1, 3)) | list, 'aa' | replace(*['a', 'b'])
4 is divisibleby(*[2])
d, odd, "it's", floats, 0.1 + 0.2, 1 / 3
d | tojson, odd | tojson, floats | tojson, {1: [], none: {}} | tojson, (1, 2) | tojson
d | tojson(indent=2), [[], {}] | tojson(indent=0), odd | tojson(ensure_ascii=true), [1] | tojson(indent='\t')
d | tojson(sort_keys=true, separators=(',', ':'))
s | trim, 'xxaxx' | trim('x'), s | upper, s | lower, 'straße' | upper, 'hELLO wORLD' | capitalize, 5 | trim
"they're well-known (a_b)" | title, "they're well-known 3d".title(), none | upper, missing | string, [1] | string
missing | default('x'), none | default('x'), '' | default('x', true), 0 | d(1, boolean=true), missing | default
'a\nb\n\nc\n' | indent, 'a\n\nb' | indent(2, true, true), 'a\nb' | indent('> '), '' | indent(first=true)
'aaa' | replace('a', 'b', 2), 12 | replace(1, 3), 'ab' | center(7), '<a href="x">&\'' | e | string | list | join
'one two three four five six' | truncate(12), 'one two three four five' | truncate(9, true, '!', 0), 'ab' | truncate(5)
'12' | int, ' -3.9 ' | int, 'x' | int, 'x' | int(7), 3.9 | int, none | int, 'ff' | int(base=16), true | int
'1.5' | float, 'x' | float, 2 | float, -3 | abs, -2.5 | abs, 2.5 | round, 2.675 | round(2), 2.1 | round(0, 'ceil')
'%s-%d-%5.2f-%r-%%-%03d-%-4s|%x' % ('a', 2, 3.14159, 'q', -7, 'é', 255), '%s' % [1], '%(a)s' % {'a': 1}
'%s and %s' | format(1, 'b'), '%(k)s' | format(k=2), '{} {} {{}} {n}'.format(1, 'b', n=none), '{1}{0}'.format('a', 'b')
s | length, d | length, missing | length, words | count, 'ab' | list, d | list, words | first, s | last
[] | first is defined, words | reverse | list, 'abé' | reverse, range(5) | reverse | list
words | sort, words | sort(true), words | sort(case_sensitive=true), numbers | sort, words | unique | list
people | sort(attribute='age', reverse=true) | map(attribute='name') | list, people | unique(attribute='age') | list
d | dictsort, d | dictsort(true), {'a': 2, 'b': 1} | dictsort(by='value'), {'a': 2, 'b': 1} | dictsort(reverse=true)
numbers | min, numbers | max, words | min, (people | max(attribute='age')).name, numbers | sum, [] | max is defined
people | sum(attribute='age', start=1), words | join(', '), numbers | join, people | join('/', attribute='name')
words | map('upper') | list, words | map('replace', 'p', '_') | list, nothing | map('upper') | list
people | map(attribute='home.city', default='?') | list, [[1, 2]] | map(attribute='1') | list
numbers | select | list, numbers | select('gt', 2) | list, numbers | reject('in', [0, 7]) | list
people | selectattr('age', '==', 7) | map(attribute='name') | list, people | rejectattr('home') | list
'true even when empty' if [] | select else 'false', [] | select is sequence, d | items | list, missing | items | list
range(7) | batch(3) | list, range(4) | batch(3, 0) | list, range(2, 9, 3) | list, range(3, 0, -1) | list
dict(a=1, b=[2]), dict({'a': 1}, b=2), dict([('k', 'v')]), namespace({'a': 1}, b=2)
1 is number, true is number, true is integer, 1 is boolean, 1.0 is float, 1 is true, false is false, none is none
s is sequence, d is sequence, d is mapping, 1 is iterable, missing is iterable, none is iterable, range is callable
4 is even, -3 is odd, 9 is divisibleby 3, 9 is not divisibleby(2), 'a' is lower, 'A1' is upper, '1' is lower
1 is eq 1, 1 is ne(1), 2 is in [1, 2], none is sameas none, 0 is sameas false, d is sameas d, 1 is lt 2 and 1 is ge 1
s.strip(), s.lstrip(), s.rstrip(), 'éaé'.strip('é'), 'abc'.lstrip('ba'), 'abc'.rstrip(''), '   '.strip()
' a  b\tc '.split(), ' a  b c '.split(none, 1), ' a b  c '.rsplit(none, 1), ''.split(), ''.split(',')
'a,,b,'.split(','), 'a<>b<>c'.split('<>', 1), 'a.b.c'.rsplit('.', maxsplit=1), 'a\r\nb\n\nc\n'.splitlines()
'a=b=c'.partition('='), 'a=b=c'.rpartition('='), 'a'.partition('='), 'a'.rpartition('='), 'a\nb'.splitlines(true)
s.startswith(' H'), s.endswith(('x', '\u3000')), s.startswith('llo', 3), ''.startswith(''), 'a'.endswith('ba')
s.find('w'), s.rfind('l'), s.find('z'), s.find('l', 5), s.index('🎨'), s.count('l'), 'aaaa'.count('aa'), 'é'.count('')
'aé'.replace('', '-'), 'aaa'.replace('aa', 'b'), 'a'.replace('a', 'b', 0), '-'.join(words), 'ab'.removeprefix('a')
'ab'.removesuffix('b'), '-7'.zfill(4), 'é'.ljust(3, '.'), 'é'.rjust(3), 'ab'.center(5, '*'), 'a'.center(4, '*')
'12'.isdigit(), ''.isdigit(), 'é'.isalpha(), 'a1'.isalnum(), ' \n'.isspace(), 'a1'.islower(), 'aB'.isupper()
'a' + 1
'a' + none
missing + 1
missing.x
missing[0]
missing()
1 < 'a'
1 // 0
none | length
5 | list
'a' | items | list
-'a'
words.append('x')
d.update({})
'a'.split('')
1 in 'a'
words[::0]
1 | no_such_filter
1 is no_such_test
range(100001)
'%s %s' % 1
missing | tojson
raise_exception('no')
1 +
(1
'open
f(a=1, 2)
1 ? 2
"""

TEMPLATES = [
    "",
    "a { b } {c} #} %} }}\n\n",
    "a\r\nb\rc\r\n",
    "a\n  {% if true %}\n  b\n  {% endif %}\nc",
    "a  {% if true %}  \nb{% endif %}  {{ 1 }}\n  {{ 2 }}",
    "a \n {%- if true -%} \n b \n {{- 1 -}} \n {%- endif %}\n c",
    "  {%+ if true +%}\nb{% endif %}\n  {% if true %}c{% endif %}  {% if true %}d{% endif %}",
    "a\n  {# note #}\nb {#- note -#} c {# {{ ' #}d",
    "a\n  {% raw %}\n{{ x }} {% if %}\n  {% endraw %}\nb {%- raw -%} c {%- endraw -%} d",
    "{{ 1, 2 }}{{ missing }}{{ none }}{{ 'a\nb' }}",
    "{% for n in range(4) %}{% if n == 0 %}a{% elif n == 1 %}b{% elif n == 2 %}c{% else %}d{% endif %}{% endfor %}",
    "{% for c in 'abc' %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last] }}"
    "{{ loop.length }}{{ loop.previtem }}{{ loop.nextitem }}{{ loop.cycle('x', 'y') }}{% endfor %}",
    "{% for n in [1, 1, 2, 1] %}{{ loop.changed(n) }}{% endfor %}",
    "{% for n in numbers if n > 0 %}{{ loop.index }}:{{ n }}{{ ',' if not loop.last }}{% endfor %}",
    "{% for n in missing %}a{% else %}b{% endfor %}{% for n in [1] %}c{% else %}d{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy'), (2, [3, 4])] %}{{ a }}{{ b }}{{ c }}{% endfor %}",
    "{% for k in d %}{{ k }}{% endfor %}",
    "{% for a in 'ab' %}{% for b in range(9) %}{% if b == 1 %}{% continue %}{% elif b == 3 %}{% break %}{% endif %}"
    "{{ a }}{{ b }}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% for t in tree recursive %}{{ loop.depth }}:{{ t.n }}({{ loop(t.kids) }}){% endfor %}",
    "{% set x = 1 %}{% for n in range(3) %}{{ x }}{% set x = x + n %}{{ x }}{% endfor %}{{ x }}{{ n }}",
    "{% if true %}{% set x, y = 1, 2 %}{% endif %}{{ x }}{{ y }}{% set s = 'shadowed' %}{{ s }}",
    "{% set ns = namespace(t='') %}{% for w in words %}{% set ns.t = ns.t + w %}{% endfor %}{{ ns.t }}{{ ns['t'] }}",
    "{% set a = 'x' ~ 'y' %}{% set b = a + '1' %}{% set c = a + '2' %}{{ a }} {{ b }} {{ c }} {{ b + b }}",
    "{% set a = [1] %}{% set b = a + [2] %}{% set c = a + [3] %}{{ a }}{{ b }}{{ c }}",
    "{% set t | trim | upper %} a{% set inner = 1 %} {% endset %}[{{ t }}{{ inner }}]",
    "{% filter upper | replace('A', '4') %}a{{ 'b' }}{% endfilter %}{% generation %}c{% endgeneration %}",
    "{% with a = 1, s = s | length %}{{ a }}{{ s }}{% endwith %}{{ a }}",
    "{% macro m(a, b=a * 2, c=none) %}{{ a }}{{ b }}{{ c }}{% endmacro %}{{ m(1) }} {{ m(1, c=3) }} {{ m(b=0, a=5) }}",
    "{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(3) | length }}{{ f(3) }}",
    "{% macro m() %}{{ late }}{{ n }}{% endmacro %}{% set late = 1 %}{% for n in [2] %}{{ m() }}{% endfor %}",
    "{% macro m(a) %}{{ varargs }}{{ kwargs }}{% endmacro %}{{ m(1, 2, 3, k=4) }}",
    "{% macro m(t) %}<{{ t }}>{{ caller(7) }}{% endmacro %}{% call(n) m('b') %}{{ n + 1 }}{% endcall %}",
    "{% macro m(a, b=0) %}{{ [a, b, varargs, kwargs] }}{% endmacro %}{{ m(1, *words, k=2, **d.é) }}{{ m(*[1]) }}",
    "{{ dict(**words) }}",
    "{% if true %}",
    "{% for n in words %}{% endif %}",
    "{% endfor %}",
    "{% include 'other' %}",
    "{% for n in nothing %}{% endfor %}",
    "{% for a, b in words %}{% endfor %}",
    "{% set d.b = 2 %}",
    "{% break %}",
    "{# open",
    "{{ 1",
    "{% raw %}open",
]


def render(template: str) -> dict[str, str]:
    try:
        return {"template": template, "expected": _compile_jinja_template(template).render(**VARIABLES)}
    except (jinja2.TemplateError, ArithmeticError, SyntaxError, TypeError, ValueError) as error:
        return {"template": template, "error": type(error).__name__}


def main() -> None:
    templates = ["{{ [" + line + "] }}" for line in EXPRESSIONS.strip().split("\n")] + TEMPLATES
    cases = ",\n".join(json.dumps(render(template), ensure_ascii=False) for template in templates)
    head = f'"source": "Jinja2 {jinja2.__version__}",\n"variables": {json.dumps(VARIABLES)}'
    Path(__file__).with_name("jinja_cases.json").write_text(f'{{{head},\n"cases": [\n{cases}\n]}}\n', encoding="utf-8")


if __name__ == "__main__":
    main()
