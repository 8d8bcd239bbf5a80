"""Replays a gang's result as the reports of one ordinary pytest test."""

from __future__ import annotations

import builtins
import contextlib
import copy
import os
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NoReturn

import pytest

from disttest import _backends, errors
from disttest._config.bazel import BazelEnvironment
from disttest._config.options import Options, listed
from disttest._controller import warning_filters
from disttest._controller.attempts import Result
from disttest._controller.plans import PLAN, marker_arguments
from disttest._controller.rerun_line import rerun_command
from disttest._diagnosis import divergence, failures, hangs
from disttest._diagnosis.verdict import Outcome, Verdict
from disttest._dry_run import summary as dry_run_summary
from disttest._evidence import wording
from disttest._evidence.records import RankRecord
from disttest._evidence.rows import Row
from disttest._platform import pytest_private
from disttest._platform.gpu.placement import shared_memory_note
from disttest._platform.infrastructure import InfrastructureFailure
from disttest._protocol import events
from disttest._report import summary
from disttest._report.artifacts import DEFAULT_FOLDER, Artifacts
from disttest._report.explanation import Explanation

_When = Literal["setup", "call", "teardown"]
_Outcome = Literal["passed", "failed", "skipped"]

_UNSEEDED = (
    "the ranks drew random numbers without seeding, and each has a seed of its own, as in a real "
    "job. If they should agree, call torch.manual_seed (or NumPy's or random's seed) first, or "
    "pass --no-seed-per-rank"
)


class Reporter:
    """The maker of pytest's reports from verdicts."""

    def __init__(self, config: pytest.Config, options: Options) -> None:
        self._config = config
        self._options = options
        self._bazel = BazelEnvironment.read()
        given = options.report_dir or self._bazel.outputs_dir
        self.artifacts = Artifacts(
            given or config.invocation_params.dir / DEFAULT_FOLDER,
            is_private=given == self._bazel.outputs_dir is not None
            and not hasattr(config, "workerinput"),
        )

    def stop(self, failure: InfrastructureFailure) -> NoReturn:
        self._bazel.blame_infrastructure(failure.component, str(failure))
        message = f"infrastructure failure: {failure}"
        # Or the JUnit file would show no failure.
        pytest_private.add_junit_error(self._config, failure.component, message)
        raise pytest.UsageError(message) from None

    def without_ranks(self, item: pytest.Item) -> list[pytest.TestReport]:
        plan = item.stash[PLAN]
        if plan.error is not None:
            setup = _report(item, "setup", "failed", plan.error)
        else:
            setup = _skip(item, plan.skip_reason or "")
        return [setup, _report(item, "teardown")]

    def reports(self, item: pytest.Item, result: Result, start: float) -> list[pytest.TestReport]:
        """The last is always the teardown's."""
        verdict = result.verdict
        properties = self._annotate(item, result)
        subtests = list(self._subtests(item, verdict))
        if verdict.failed:
            reports = self._failed(item, result)
            reports[-2].start, reports[-2].duration = start, time.time() - start
        elif verdict.undecided:
            reports = [_undecided(item, verdict.undecided), _report(item, "teardown")]
        elif PLAN not in item.stash:  # A command, which makes no reports of its own.
            reports = [_report(item, when) for when in ("setup", "call", "teardown")]
            reports[-2].start, reports[-2].duration = start, time.time() - start
        else:
            own = _reports_of_one_rank(verdict)
            reports = [
                self._adopt(item, data) for data in own if events.SUBTEST_CONTEXT not in data
            ]
            skipped = verdict.records[0].skipped
            reports = reports or [_skip(item, skipped.reason), _report(item, "teardown")]  # type: ignore[union-attr]
        if verdict.rules.is_dry_run and verdict.outcome is Outcome.PASSED:
            reports[-2].user_properties.append(
                (dry_run_summary.CHECKED_PROPERTY, dry_run_summary.CHECKED)
            )
            reports[-2].start, reports[-2].duration = start, time.time() - start
        if result.closing is not None:
            reports[-1].outcome = "failed"
            reports[-1].longrepr = self.explain(item, result.closing, result.notes)
        sections = self.sections(result.last_verdict)
        for report in reports[-2:]:
            report.sections.extend(sections)
        reports[-1].user_properties.extend(properties)
        self._pass_on_warnings(item, verdict)
        return [*reports[:1], *subtests, *reports[1:]]

    def amend(self, item: pytest.Item, report: pytest.TestReport, result: Result) -> None:
        """Does the same for a test of torch's classes, whose report pytest has made."""
        verdict = result.last_verdict
        item.user_properties.extend(self._annotate(item, result))
        report.sections.extend(self.sections(verdict))
        if report.failed and verdict.causes:
            report.longrepr = self.explain(item, verdict, result.notes)
        self._pass_on_warnings(item, result.verdict)

    def report_stray(self, verdict: Verdict) -> None:
        """For the failed end of a gang whose tests have all been reported."""
        text = str(Explanation(self._config, verdict).representation())
        self._write(["", "disttest: ranks failed after their last test:", text], red=True)
        pytest_private.add_junit_error(self._config, "shutdown", text)

    def notify_stuck(self, nodeid: str, records: Sequence[RankRecord], rows: Sequence[Row]) -> None:
        title = f"disttest: the ranks of {nodeid} look stuck, but may yet go on:"
        self._write(["", title, *hangs.looks_stuck(records, rows)], yellow=True)

    def write_page(self) -> None:
        with contextlib.suppress(OSError):  # Each failure has said that its logs were not saved.
            self.artifacts.write_page()

    def name_page(self, terminal: pytest.TerminalReporter) -> None:
        if page := self.artifacts.page_path:
            terminal.write_line(f"disttest: report in {self.shown(page)}")

    def sections(self, verdict: Verdict) -> list[tuple[str, str]]:
        if self._config.getoption("capture", "fd") == "no":
            return []
        ranks_by_text: dict[str, list[int]] = {}
        for record in [verdict.starter] if verdict.starter else verdict.records:
            if record.output:
                ranks_by_text.setdefault(record.output, []).append(record.rank)
        title = "Captured stdout and stderr"
        if verdict.rules.single_process or verdict.starter:
            return [(title, text) for text in ranks_by_text]
        return [(f"{title}, {wording.ranks(ranks)}", text) for text, ranks in ranks_by_text.items()]

    def explain(self, item: pytest.Item, verdict: Verdict, notes: Sequence[str] = ()) -> Any:
        explanation = Explanation(self._config, verdict)
        text = str(explanation.representation())
        outputs = "".join({record.output: None for record in verdict.records})
        uses_nccl = PLAN in item.stash and _backends.uses(
            item.stash[PLAN].spec.backend, _backends.NCCL
        )
        is_backend_fault = any(
            isinstance(cause.error, errors.BackendError) for cause in verdict.causes
        )
        shortage = shared_memory_note(text + outputs) if uses_nccl and is_backend_fault else None
        draws = _UNSEEDED if any(record.drew_unseeded for record in verdict.records) else None
        lines = [f"Note: {note}" for note in (*notes, shortage, draws) if note]
        try:
            folder = self.artifacts.save(item.nodeid, verdict, "\n".join([text, "", *lines]))
            lines.append(f"Logs: {self.shown(folder)}")
        except OSError as error:
            lines.append(f"Logs: not saved ({error}); choose another folder with --report-dir")
        explanation.add(["", *lines, f"Rerun: {rerun_command(item, self._options, self._bazel)}"])
        return explanation.representation()

    def shown(self, path: os.PathLike[str]) -> str:
        """Where the user will find a file of the report."""
        if self._bazel.outputs_dir and not self._options.report_dir:
            inside = os.path.relpath(path, self._bazel.outputs_dir)
            return f"{inside}, in the target's test.outputs"
        return os.fspath(path).removeprefix(f"{self._config.invocation_params.dir}{os.sep}")

    def _write(self, lines: Sequence[str], **markup: bool) -> None:
        """At once, even while pytest captures the output of one of torch's test cases."""
        plugins = self._config.pluginmanager
        terminal, capture = map(plugins.get_plugin, ("terminalreporter", "capturemanager"))
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            if terminal is None or hasattr(self._config, "workerinput"):
                print(*lines, sep="\n", file=sys.stderr, flush=True)
            else:
                terminal.write_line("\n".join(lines), **markup)
                terminal.flush()

    def _annotate(self, item: pytest.Item, result: Result) -> list[tuple[str, object]]:
        """Adds to the result's notes, and returns the same as JUnit properties."""
        verdict = result.verdict
        notes = (
            [(summary.SHARED_GPU_PROPERTY, result.shared_gpu_note)]
            if result.shared_gpu_note
            else []
        )
        if result.retries:
            has_passed = verdict.outcome is Outcome.PASSED and not result.closing
            tries = len(result.retries) + 1
            text = (
                f"{'passed' if has_passed else 'ended'} on try {tries}, after {result.retries[0]}"
            )
            notes.append((summary.RETRIES_PROPERTY, text))
            if has_passed:
                self._bazel.warn(f"Passed on retry: {item.nodeid} {text}")
        for finding in verdict.allowed:
            notes.append(
                (
                    summary.ALLOWED_PROPERTY,
                    f"allowed {finding.kind}: {finding.headline(verdict.rules)}",
                )
            )
        if verdict.undecided:
            notes.append((dry_run_summary.UNDECIDED_PROPERTY, verdict.undecided))
            self._bazel.warn(f"{item.nodeid}: {verdict.undecided}")
        elif verdict.rules.is_dry_run:
            notes.append((dry_run_summary.CHECKED_PROPERTY, dry_run_summary.CHECKED))
        result.notes.extend(text for _, text in notes)
        return [*notes, *result.properties]

    def _failed(self, item: pytest.Item, result: Result) -> list[pytest.TestReport]:
        verdict = result.verdict
        first = verdict.causes[0]
        raised = first.first if isinstance(first, failures.Exceptions) else None
        when = raised.when if raised else "call"
        teardown = _report(item, "teardown")
        own = _reports_of_one_rank(verdict)
        teardown.user_properties = list(own[-1]["user_properties"]) if own else []
        if verdict.xfail_reason is not None:
            call = _report(item, "call", "skipped", verdict.headline)
            call.wasxfail = verdict.xfail_reason
            return [_report(item, "setup"), call, teardown]
        if result.reported_under is not None:
            longrepr = f"{verdict.headline}\nSee {result.reported_under}"
        else:
            longrepr = self.explain(item, verdict, result.notes)
        if when == "setup" or not result.reached_test:
            return [_report(item, "setup", "failed", longrepr), teardown]
        if when == "teardown" and _all_passed_the_call(verdict):
            teardown.outcome, teardown.longrepr = "failed", longrepr
            return [_report(item, "setup"), _report(item, "call"), teardown]
        call = _report(item, "call", "failed", longrepr)
        if raised and own:
            rank = "" if verdict.rules.single_process else f", rank {first.ranks[0]}"
            call.sections = [(title + rank, text) for title, text in own[-1]["sections"]]
        return [_report(item, "setup"), call, teardown]

    def _subtests(self, item: pytest.Item, verdict: Verdict) -> Iterator[pytest.TestReport]:
        """Each subtest once, as failed if it failed on any rank. The test's report says why."""
        for row in divergence.subtests(verdict.records):
            failed = [data for data in row.values() if data["outcome"] == "failed"]
            shown = (failed or list(row.values()))[0]
            report = self._adopt(item, shown)
            # pytest takes the repr of the parameters a second time when it reads a report.
            report.context.kwargs.update(shown[events.SUBTEST_CONTEXT]["kwargs"])
            if failed:
                title = report.head_line or ""
                own = (
                    cause
                    for cause in verdict.causes
                    if isinstance(cause, failures.Exceptions)
                    and cause.first.subtest
                    and title.endswith(cause.first.subtest)
                )
                if cause := next(own, None):
                    report.longrepr = cause.headline(verdict.rules)
            yield report

    def _adopt(self, item: pytest.Item, data: events.SerializedReport) -> pytest.TestReport:
        renamed = copy.deepcopy(data) if data["outcome"] == "failed" else dict(data)
        renamed.update(nodeid=item.nodeid, location=item.location)
        config = self._config
        return config.hook.pytest_report_from_serializable(config=config, data=renamed)  # type: ignore[no-any-return]

    def _pass_on_warnings(self, item: pytest.Item, verdict: Verdict) -> None:
        for warning in verdict.warnings:
            warning_filters.warn(warning)
        seen = [each for r in verdict.records if r.result for each in r.result.warnings]
        for name, text, path, line in dict.fromkeys(seen):
            # The class itself may live in a module that only the ranks have imported.
            category = getattr(builtins, name, None)
            if category is None:
                category, text = UserWarning, f"{name}: {text}"
            message = warnings.WarningMessage(category(text), category, path, line)
            item.ihook.pytest_warning_recorded.call_historic(
                kwargs={
                    "warning_message": message,
                    "when": "runtest",
                    "nodeid": item.nodeid,
                    "location": None,
                }
            )


def _report(
    item: pytest.Item, when: _When, outcome: _Outcome = "passed", longrepr: Any = None
) -> pytest.TestReport:
    keywords: dict[str, Literal[1]] = dict.fromkeys(item.keywords, 1)
    now = time.time()
    return pytest.TestReport(
        item.nodeid, item.location, keywords, outcome, longrepr, when, start=now, stop=now
    )


def _skip(item: pytest.Item, reason: str) -> pytest.TestReport:
    line = (item.location[1] or 0) + 1
    return _report(item, "setup", "skipped", (str(item.path), line, f"Skipped: {reason}"))


def _undecided(item: pytest.Item, why: str) -> pytest.TestReport:
    """A skip; but an error if the test is for dry runs alone, and so would never be checked."""
    named = marker_arguments(item).get("backend", ())
    backends = set(map(_backends.canonical, listed(named)))
    if backends == {_backends.DRY_RUN.name}:
        return _report(item, "setup", "failed", why)
    return _skip(item, why)


def _reports_of_one_rank(verdict: Verdict) -> Sequence[events.SerializedReport]:
    """Those of the guilty rank, if it sent any."""
    guilty = set(verdict.causes[0].ranks if verdict.causes else ())
    records = sorted(verdict.records, key=lambda record: record.rank not in guilty)
    return next((record.result.reports for record in records if record.result), ())


def _all_passed_the_call(verdict: Verdict) -> bool:
    return all(
        record.result
        and any(
            data["when"] == "call"
            and data["outcome"] == "passed"
            and events.SUBTEST_CONTEXT not in data
            for data in record.result.reports
        )
        and all(raised.when == "teardown" for raised in record.raised)
        for record in verdict.records
    )
