"""The page's timeline of a run, with a square for each crash point at each world size."""

from __future__ import annotations

import collections

import jinja2

from disttest._resume.check import Exploration, Trial

_TEMPLATE = """
{% macro timeline(steps, lanes, summary) %}
<div class="lanes"><table><tr><th></th>
{% for step in steps %}<th>{{ "after step %d" % step if step else "before step 1" }}</th>
{% endfor %}</tr>
{% for size, points in lanes %}
<tr><th>resumed at world size {{ size }}</th>
{% for step in steps %}<td style="white-space: normal">
{% for style, sign, words in points[step] %}
<span class="{{ style }}" title="{{ words }}">{{ sign }}</span>
{% endfor %}</td>{% endfor %}</tr>
{% endfor %}
</table></div>
<p><small>The test was {{ summary }}. Each square is one, with the step after which the run went on,
or a cross if it failed. Hover over a square to see its crash point.</small></p>
<style>
.lanes span { background: var(--fine); display: inline-block; margin: 1px 0; min-width: 1.5em;
  text-align: center; }
.lanes span.failed { background: var(--bad); color: white; }
.lanes span.unjudged { background: var(--line); }
</style>
{% endmacro %}
"""


def markup(exploration: Exploration) -> object:
    lanes: dict[int, dict[int, list[tuple[str, object, str]]]] = {}
    for each in exploration.trials:
        lane = lanes.setdefault(each.size, collections.defaultdict(list))
        lane[each.point.steps_done].append(_square(each))
    steps = sorted({step for lane in lanes.values() for step in lane})
    macros = vars(jinja2.Template(_TEMPLATE, autoescape=True, trim_blocks=True).module)
    return macros["timeline"](steps, sorted(lanes.items()), exploration.summary)


def _square(trial: Trial) -> tuple[str, object, str]:
    """Its style, its sign and its words."""
    point, _, outcome = trial
    words = f"{point.id}: {point}"
    if outcome.mismatch:
        return "failed", "\N{MULTIPLICATION SIGN}", f"{words}. The run {outcome.mismatch.text}"
    if outcome.problem:
        return "unjudged", "?", f"{words}. Not checked: {outcome.problem.reason}"
    return "passed", outcome.start, words
