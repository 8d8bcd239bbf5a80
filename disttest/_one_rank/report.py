"""The words and the plot of a TrainingMismatch."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping

from disttest._evidence import wording
from disttest._evidence.finding import Finding
from disttest._one_rank.comparison import Compared, Comparison, Mismatch, Subject
from disttest._record.round_off import Difference
from disttest._record.sketch import WHOLE
from disttest._record.training import Kind
from disttest._report import plot
from disttest._trace.calls import Site

KIND = "TrainingMismatch"
_MOST_ROWS = 8
_SAME_BATCH = "Keep the whole batch the same at every world size, and give each rank its share"
_CHANGED = (
    "Look for code that changes weights outside the optimizer's step",
    "Check that a rank gets the new values of the parameters that other ranks update",
)
_ADVICE = {
    Subject.STEPS: ("Step on every rank, as often as one rank does", _SAME_BATCH),
    Subject.INITIAL_WEIGHTS: (
        "Seed all ranks alike, make the whole model, and only then take each rank's part of it",
        "Check that every shard is taken by some rank, and that tied weights start equal",
    ),
    Subject.UNTRAINED: ("Check that some rank has this parameter, and gives it to its optimizer",),
    Subject.TRAINED: ("Freeze the same parameters at every world size",),
    Subject.WEIGHTS: _CHANGED,
    Subject.LAST_WEIGHTS: _CHANGED,
    Subject.DATA: (
        _SAME_BATCH,
        "Shuffle alike at every world size. Under Lightning, set strategy='ddp' on one device too. "
        "Under accelerate, give the DataLoader a seeded generator",
    ),
    Subject.OUTPUT: (
        "Look in or just before that module for a missing all_reduce or all_gather, a wrong "
        "group, shards in the wrong order, or statistics of one rank's share of the batch",
    ),
    Subject.GRADIENT: (
        "Check that it is summed over each group that splits its work, once, before the step",
        "Check the backward pass of the collectives between it and the loss, and tied weights",
    ),
    Subject.CLIPPING: (
        "Clip after the gradients are reduced, by the norm over all shards and stages. Count a "
        "replicated parameter once",
    ),
    Subject.SETTING: (
        "Make the optimizer and its scheduler independent of the world size. A scheduler that "
        "accelerate has prepared steps once for each rank, unless split_batches is set",
    ),
    Subject.UPDATE: (
        "Look for an optimizer that takes a norm, a mean or an orthogonalization of a shard, or "
        "whose state is lost",
    ),
    Subject.BUFFER: (
        "Reduce its statistics over the ranks before they go into it. If it is each rank's own, "
        "register it with persistent=False",
    ),
    Subject.TRACKED: ("Reduce the sum and the count over the ranks, and divide only then",),
    Subject.TRACKED_COUNT: ("Track each value as often at every world size",),
}
_FROM_THE_LOSS = (
    "Divide the loss by the count of tokens or samples on all ranks, and not on this one. DDP and "
    "FSDP average, so multiply by the size of their group",
    "Check that the gradients are averaged once, after the last backward pass of the step",
)
_AT_THE_END = (Subject.LAST_WEIGHTS, Subject.BUFFER)
_PLOTTED = {
    Subject.WEIGHTS: "change of the weights",
    Subject.LAST_WEIGHTS: "change of the weights",
    Subject.BUFFER: "buffer",
    Subject.OUTPUT: "output",
    Subject.SETTING: "update",
    Subject.UPDATE: "update",
}


def finding(mismatch: Mismatch, comparison: Comparison) -> Finding:
    subject, compared = mismatch.subject, mismatch.all_of_them
    details = list(_agreement(mismatch, comparison))
    what = _PLOTTED.get(subject, "gradient")
    when = "at the end" if subject in _AT_THE_END else f"in step {mismatch.step + 1}"
    title = f"The {what} of each layer {when}"
    if odd := [name for name, each in compared.items() if each.difference.is_real]:
        first = odd[::-1] if what == "gradient" else odd
        rows = [_row(name, compared[name], comparison.size) for name in first[:_MOST_ROWS]]
        details += ["", *wording.table([(what, "difference", "round-off", "ratio"), *rows])]
        details += [f"  and {len(odd) - _MOST_ROWS} more"] * (len(odd) > _MOST_ROWS)
    advice: tuple[str, ...] = _ADVICE[subject]
    if _is_from_the_loss(mismatch):
        is_clipped = (comparison.reference.record.steps_at(mismatch.step)[0].scale or 1) < 1
        advice = (*_FROM_THE_LOSS, *_ADVICE[Subject.CLIPPING] * is_clipped)
    return Finding(
        KIND,
        mismatch.ranks,
        _site(mismatch, comparison),
        _summary(mismatch, comparison),
        details=details,
        advice=advice,
        figure=functools.partial(plot.markup, title, _points(compared)) if compared else None,
    )


def module(path: str) -> str:
    return f"the module {path[:-1]}" if path else "the model"


def _summary(mismatch: Mismatch, comparison: Comparison) -> str:
    name, step = mismatch.name, f"step {mismatch.step + 1}"
    own, expected = mismatch.numbers or (0, 0)
    by = _by(mismatch.difference, comparison.size) if mismatch.difference else ""
    times = f": {_ratio(own / expected, comparison.size, 1e-3)}" if own and expected else ""
    match mismatch.subject:
        case Subject.STEPS:
            return f"the optimizer took {_count(own, 'step')}, and {expected} on one rank"
        case Subject.INITIAL_WEIGHTS:
            return f"the initial weights of {name} differ from those on one rank {by}"
        case Subject.UNTRAINED:
            return f"{step}: no rank's optimizer gets a gradient of {name}, as it does on one rank"
        case Subject.TRAINED:
            return f"{step}: {name} is trained, and on one rank it is not"
        case Subject.WEIGHTS:
            return f"before {step}: the change of {name} differs from that on one rank {by}"
        case Subject.LAST_WEIGHTS:
            return f"after the last step: the change of {name} differs from that on one rank {by}"
        case Subject.BUFFER:
            return f"after the last step: the buffer {name} differs from that on one rank {by}"
        case Subject.DATA:
            return (
                f"{step}: the data differ: the ranks lack {_count(own, 'sample')} of the batch on "
                f"one rank, and have {expected} that it lacks"
            )
        case Subject.OUTPUT:
            return f"{step}: the output of {module(name)} differs from that on one rank {by}"
        case Subject.GRADIENT if _is_from_the_loss(mismatch):
            return f"{step}: the gradients differ from the loss onward, first that of {name} {by}"
        case Subject.GRADIENT:
            return f"{step}: the gradient of {name} differs from that on one rank {by}"
        case Subject.CLIPPING:
            return (
                f"{step}: the clipping differs: after the backward pass the gradients were "
                f"multiplied by {own:.4g}, and by {expected:.4g} on one rank"
            )
        case Subject.SETTING:
            key, _, owner = name.partition(" of ")
            setting = "the learning rate" if key == "lr" else f"the optimizer's {key}"
            return (
                f"{step}: {setting} of {owner} is {own:.6g}, and {expected:.6g} on one rank{times}"
            )
        case Subject.UPDATE:
            return f"{step}: the update of {name} differs from that on one rank {by}"
        case Subject.TRACKED:
            when = f"after step {mismatch.step}: " if mismatch.step else ""
            return f"{when}the tracked value {name} {_tracked(mismatch, comparison, by)}"
        case Subject.TRACKED_COUNT:
            return f"{name} was tracked {_count(own, 'time')}, and {expected} on one rank"


def _count(number: float, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _by(difference: Difference, size: int) -> str:
    if difference.size == math.inf:
        return "in its shape, or in where it is NaN or infinite"
    text = f"by {difference.size:.2g} of its norm"
    if difference.round_off:
        text += f", where the round-off is {difference.round_off:.1e}"
    if difference.ratio == 0:
        text += ". It is zero"
    elif difference.ratio is not None:
        text += f". The ratio is constant: {_ratio(difference.ratio, size, difference.limit)}"
    return text


def _ratio(ratio: float, size: int, tolerance: float) -> str:
    for value, words in ((size, "the world size"), (1 / size, "1 over the world size")):
        if math.isclose(ratio, value, rel_tol=min(0.05, max(tolerance, 1e-3))):
            return f"{round(float(value), 4)}, {words}"
    return str(float(f"{ratio:.4g}"))


def _tracked(mismatch: Mismatch, comparison: Comparison, by: str) -> str:
    own, expected = (
        each.copies(Kind.TRACKED, mismatch.name, mismatch.position)
        for each in (comparison.training, comparison.reference)
    )
    odd = next(each for each in own if mismatch.ranks[0] in each.ranks)
    if odd.values.shape or expected[0].values.shape:
        return f"differs from that on one rank {by}"
    a, b = (float(each.values.arrays[WHOLE]) for each in (odd, expected[0]))
    ratio = _ratio(a / b, comparison.size, 0) if b else ""
    known = f". The ratio is {ratio}" if "world size" in ratio else ""
    return f"is {a:.7g}, and {b:.7g} on one rank. They differ {by}{known}"


def _is_from_the_loss(mismatch: Mismatch) -> bool:
    """A gradient that is all round-off, such as that of the keys' bias, cannot differ."""
    telling = [
        each.difference for each in mismatch.all_of_them.values() if each.difference.limit < 1
    ]
    is_gradient = mismatch.subject is Subject.GRADIENT and len(telling) > 1
    return is_gradient and all(each.is_real for each in telling)


def _agreement(mismatch: Mismatch, comparison: Comparison) -> Iterator[str]:
    subject, step = mismatch.subject, mismatch.step
    if subject in (Subject.STEPS, Subject.INITIAL_WEIGHTS) or not comparison.reference.record.steps:
        return
    agreed = ["the initial weights"]
    if step:
        agreed.append(f"all of {'step 1' if step == 1 else f'steps 1 to {step}'}")
    if subject not in (Subject.WEIGHTS, *_AT_THE_END, Subject.TRACKED, Subject.TRACKED_COUNT):
        agreed += ["the data"] * (comparison.missing_samples(step) == (0, 0))
        outputs = comparison.compared(Kind.OUTPUT, step)
        every = sum(step in each for each in comparison.reference.values[Kind.OUTPUT].values())
        if count := sum(not each.difference.is_real for each in outputs.values()):
            some = f"the outputs of {count} of {every} modules"
            agreed.append("every module's output" if count == every else some)
    gradients = mismatch.all_of_them
    if subject in (Subject.SETTING, Subject.UPDATE):
        agreed += ["every gradient", *["the optimizer's settings"] * (subject is Subject.UPDATE)]
    elif subject is Subject.CLIPPING:
        agreed.append("the gradients but for that factor")
    elif subject is Subject.GRADIENT and not _is_from_the_loss(mismatch):
        names = [name for name, each in gradients.items() if not each.difference.is_real]
        later = list(gradients)[list(gradients).index(mismatch.name) + 1 :]
        nearer = f", with all from {later[0]} to the loss" if later else ""
        agreed += [f"{len(names)} of {len(gradients)} gradients{nearer}"] * bool(names)
    yield f"What still agreed: {'; '.join(agreed)}."


def _row(name: str, compared: Compared, size: int) -> tuple[str, ...]:
    difference = compared.difference
    ratio = "" if difference.ratio is None else _ratio(difference.ratio, size, difference.limit)
    shown = name.removesuffix(".") or "the model"
    return shown, f"{difference.size:.1e}", f"{difference.round_off:.1e}", ratio


def _points(compared: Mapping[str, Compared]) -> list[plot.Point]:
    """A layer shows the tensor that is furthest past its limit."""
    layers: dict[str, list[Difference]] = {}
    for name, each in compared.items():
        layers.setdefault(name.rpartition(".")[0] or name or "the model", []).append(
            each.difference
        )
    points = []
    for layer, differences in layers.items():
        worst = max(differences, key=lambda each: each.size / (each.limit or 1e-300))
        points.append(plot.Point(layer, worst.size, worst.round_off, worst.limit))
    return points


def _site(mismatch: Mismatch, comparison: Comparison) -> Site | None:
    logs = comparison.training.record.ranks[mismatch.ranks[0]], comparison.reference.record.ranks[0]
    if mismatch.subject in (Subject.TRACKED, Subject.TRACKED_COUNT):
        sites = [each.site for log in logs for each in log.tracked if each.name == mismatch.name]
        return sites[mismatch.position]
    steps = [log.steps[min(mismatch.step, len(log.steps) - 1)] for log in logs if log.steps]
    return steps[0].site if steps else None
