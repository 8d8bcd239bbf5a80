"""Replays a gang's result as the reports of one ordinary pytest test."""

from __future__ import annotations

import builtins
import copy
import os
import shlex
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import pytest

from disttest._config import backend_names, process_context
from disttest._config.bazel import BazelEnvironment
from disttest._config.options import DEFAULT_TIMEOUT, PLUGIN_PREFIX, Options
from disttest._controller.attempts import Result
from disttest._controller.plans import PLAN
from disttest._controller.pool import ABSL_FLAGS
from disttest._diagnosis import causes, wording
from disttest._diagnosis.verdict import Verdict
from disttest._platform.gpu.placement import shared_memory_note
from disttest._protocol import events
from disttest._report.artifacts import DEFAULT_FOLDER, Artifacts
from disttest._report.explanation import Explanation

_When = Literal["setup", "call", "teardown"]
_Outcome = Literal["passed", "failed", "skipped"]


class Reporter:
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
        subtests = list(self._subtests(item, verdict))
        if verdict.outcome == "failed":
            reports = self._failed(item, result)
            reports[-2].start, reports[-2].duration = start, time.time() - start
        else:
            own = _reports_of_one_rank(verdict)
            reports = [
                self._adopt(item, data) for data in own if events.SUBTEST_CONTEXT not in data
            ]
            skipped = verdict.records[0].skipped
            reports = reports or [_skip(item, skipped.reason), _report(item, "teardown")]  # type: ignore[union-attr]
        if result.closing is not None:
            reports[-1].outcome = "failed"
            reports[-1].longrepr = self.explain(item, result.closing, result.notes)
        sections = self.sections(result.closing or verdict)
        for report in reports[-2:]:
            report.sections.extend(sections)
        self._pass_on_warnings(item, verdict)
        return [*reports[:1], *subtests, *reports[1:]]

    def sections(self, verdict: Verdict) -> list[tuple[str, str]]:
        if self._config.getoption("capture", "fd") == "no":
            return []
        ranks_by_text: dict[str, list[int]] = {}
        for record in verdict.records:
            if record.output:
                ranks_by_text.setdefault(record.output, []).append(record.rank)
        title = "Captured stdout and stderr"
        if verdict.rules.single_process:
            return [(title, text) for text in ranks_by_text]
        return [(f"{title}, {wording.ranks(ranks)}", text) for text, ranks in ranks_by_text.items()]

    def explain(self, item: pytest.Item, verdict: Verdict, notes: Sequence[str] = ()) -> Any:
        explanation = Explanation(self._config, verdict)
        text = str(explanation.representation())
        outputs = "".join(record.output for record in verdict.records)
        uses_nccl = PLAN in item.stash and "nccl" in item.stash[PLAN].spec.backend
        is_backend_fault = any(cause.kind == "BackendError" for cause in verdict.causes)
        shortage = shared_memory_note(text + outputs) if uses_nccl and is_backend_fault else None
        lines = [f"Note: {note}" for note in (*notes, shortage) if note]
        try:
            folder = self.artifacts.save(item.nodeid, verdict, "\n".join([text, *lines]))
            lines.append(f"Logs: {self.shown(folder)}")
        except OSError as error:
            lines.append(f"Logs: not saved ({error}); choose another folder with --report-dir")
        explanation.add(["", *lines, f"Rerun: {self._rerun_command(item)}"])
        return explanation.representation()

    def shown(self, path: os.PathLike[str]) -> str:
        """Where the user will find a file of the report."""
        if self._bazel.outputs_dir and not self._options.report_dir:
            inside = os.path.relpath(path, self._bazel.outputs_dir)
            return f"{inside}, in the target's test.outputs"
        return os.fspath(path).removeprefix(f"{self._config.invocation_params.dir}{os.sep}")

    def _failed(self, item: pytest.Item, result: Result) -> list[pytest.TestReport]:
        verdict = result.verdict
        first = verdict.causes[0]
        when = first.raised.when if first.raised else "call"
        teardown = _report(item, "teardown")
        own = _reports_of_one_rank(verdict)
        teardown.user_properties = list(own[-1]["user_properties"]) if own else []
        if verdict.xfail_reason is not None:
            call = _report(item, "call", "skipped", first.headline())
            call.wasxfail = verdict.xfail_reason
            return [_report(item, "setup"), call, teardown]
        if result.reported_under is not None:
            longrepr = f"{first.headline()}\nSee {result.reported_under}"
        else:
            longrepr = self.explain(item, verdict, result.notes)
        if when == "setup" or not result.reached_test:
            return [_report(item, "setup", "failed", longrepr), teardown]
        if when == "teardown" and _all_passed_the_call(verdict):
            teardown.outcome, teardown.longrepr = "failed", longrepr
            return [_report(item, "setup"), _report(item, "call"), teardown]
        call = _report(item, "call", "failed", longrepr)
        if first.raised and own:
            rank = "" if verdict.rules.single_process else f", rank {first.ranks[0]}"
            call.sections = [(title + rank, text) for title, text in own[-1]["sections"]]
        return [_report(item, "setup"), call, teardown]

    def _subtests(self, item: pytest.Item, verdict: Verdict) -> Iterator[pytest.TestReport]:
        """Each subtest once, as failed if it failed on any rank. The test's report says why."""
        for row in causes.subtests(verdict.records):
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
                    if cause.raised
                    and cause.raised.subtest
                    and title.endswith(cause.raised.subtest)
                )
                if cause := next(own, None):
                    report.longrepr = cause.headline(verdict.rules.single_process)
            yield report

    def _adopt(self, item: pytest.Item, data: events.SerializedReport) -> pytest.TestReport:
        renamed = copy.deepcopy(data) if data["outcome"] == "failed" else dict(data)
        renamed.update(nodeid=item.nodeid, location=item.location)
        config = self._config
        return config.hook.pytest_report_from_serializable(config=config, data=renamed)  # type: ignore[no-any-return]

    def _pass_on_warnings(self, item: pytest.Item, verdict: Verdict) -> None:
        seen = [each for r in verdict.records if r.result for each in r.result.warnings]
        for name, text, path, line in dict.fromkeys([*seen, *verdict.warnings]):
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

    def _rerun_command(self, item: pytest.Item) -> str:
        options, plan = self._options, item.stash.get(PLAN, None)
        settings: dict[str, object] = {}
        if options.seed != process_context.DEFAULT_SEED:
            settings["seed"] = options.seed
        if self._bazel.target is not None:
            extra = [f"--test_arg=--{name}={value}" for name, value in settings.items()]
            gpu = ["--config=gpu"] if plan and backend_names.uses_gpus(plan.spec.backend) else []
            return shlex.join(
                ["bazel", "test", *gpu, self._bazel.target, f"--test_filter={item.nodeid}", *extra]
            )
        if options.backends:
            settings["backend"] = plan.spec.backend if plan else options.backends[0]
        if options.world_sizes:
            settings["world-size"] = plan.spec.size if plan else options.world_sizes[0]
        if options.case_timeout != DEFAULT_TIMEOUT:
            settings["case-timeout"] = f"{options.case_timeout:g}"
        is_launcher = self._config.pluginmanager.has_plugin(process_context.LAUNCHER_PLUGIN)
        program, prefix = ("disttest", "--") if is_launcher else ("pytest", PLUGIN_PREFIX)
        flags = [f"{prefix}{name}={value}" for name, value in settings.items()]
        switches = {"single-process": options.single_process, "share-gpu": options.share_gpu}
        flags += [f"{prefix}{name}" for name, is_on in switches.items() if is_on]
        absl_flags = self._config.stash.get(ABSL_FLAGS, ())
        test = f"{os.path.relpath(item.path, self._config.invocation_params.dir)}::"
        return shlex.join([program, *flags, *absl_flags, test + item.nodeid.partition("::")[2]])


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


def _reports_of_one_rank(verdict: Verdict) -> Sequence[events.SerializedReport]:
    """Those of the guilty rank, if it sent any."""
    guilty = verdict.causes[0].ranks if verdict.causes else ()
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
