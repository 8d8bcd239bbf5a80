"""The words for the causes that lie in one rank."""

from __future__ import annotations

import collections
import signal

from disttest import errors
from disttest._diagnosis import causes
from disttest._diagnosis.verdict import Verdict
from disttest._evidence import wording
from disttest._platform import processes
from disttest._report import tracebacks
from disttest._report.descriptions.description import Description, describe

_GLOO_ALONE = (
    'NCCL has no monitored_barrier. Call it on a new_group(backend="gloo"), or use barrier'
)


@describe.register
def _exceptions(cause: causes.Exceptions, verdict: Verdict) -> Description:
    first = cause.first
    kind, summary = first.class_name, first.message
    if first.error is not None:
        kind = type(first.error).__name__
        summary = str(first.error).removeprefix(f"{kind}: ")
    if first.lost_peer and cause.dead:
        summary = f"lost the connection when {wording.ranks(cause.dead)} died"
    if first.subtest is not None:
        kind = f"{kind} in subtest {first.subtest}"
    details = [] if first.lost_peer else _other_messages(cause)
    advice = (_GLOO_ALONE,) if "only implemented for GLOO" in first.message else ()
    return Description(kind, summary, details, advice, traceback=first.report)


def _other_messages(cause: causes.Exceptions) -> list[str]:
    ranks_by_text = collections.defaultdict(list)
    for rank, raised in cause.by_rank.items():
        ranks_by_text[raised.message].append(rank)
    if len(ranks_by_text) == 1:
        return []
    lines = [f"The traceback is that of rank {cause.ranks[0]}. The messages:"]
    for text, ranks in ranks_by_text.items():
        lines.append(f"  {wording.ranks(ranks)}: {' '.join(text[:1000].split())[:200]}")
    return lines


@describe.register
def _died(cause: causes.Died, verdict: Verdict) -> Description:
    how = processes.describe_exit(cause.code)
    details = tracebacks.render(cause.stack)
    if not details and (call := cause.last_call):
        details = [f"Its last operation was {wording.operation(call)}{wording.at(call.site)}."]
    if cause.code == -signal.SIGKILL:
        details.append("If nothing else sent SIGKILL, the machine ran out of memory.")
    if isinstance(cause.error, errors.TensorShapeMismatch):
        how = f"was sent more bytes than its tensor holds, and so {how}"
    elif isinstance(cause.error, errors.OperationTimeout):
        how = f"NCCL's watchdog saw a collective time out, and so it was {how}"
    return Description(type(cause.error).__name__, f"{how} during {cause.activity}", details)


@describe.register
def _host_lost(cause: causes.HostLost, verdict: Verdict) -> Description:
    summary = f"the host was lost during {verdict.rules.activity}: {cause.reason}"
    advice = ("Read that host's own output and system log, and check its link to the first host",)
    return Description("HostLost", summary, advice=advice)


@describe.register
def _rejected_report(cause: causes.RejectedReport, verdict: Verdict) -> Description:
    summary, *details = cause.text.splitlines() or [""]
    return Description("Failed", summary, details)


@describe.register
def _silence(cause: causes.NoResult, verdict: Verdict) -> Description:
    return Description("ProcessFailure", f"gave no result for {verdict.rules.activity}")


@describe.register
def _missing_exit(cause: causes.MissingExit, verdict: Verdict) -> Description:
    summary = f"ended normally, but the test expects exit code {cause.expected}"
    return Description("AssertionError", summary)


@describe.register
def _left_group(cause: causes.LeftGroup, verdict: Verdict) -> Description:
    summary = "finished and left its group while others were still using it"
    return Description("CommunicationError", summary)
