"""Gives each pytest process of a job its part: controller, agent, or standing by."""

from __future__ import annotations

import contextlib
from collections.abc import Generator

import pytest

from disttest._config.exit_codes import INTERRUPTED, refuse
from disttest._config.options import Options
from disttest._gang.pool import CLUSTER
from disttest._hosts import joining, membership
from disttest._hosts.agent import Agent
from disttest._hosts.cluster import Cluster
from disttest._hosts.job import Job, JobError
from disttest._platform.infrastructure import InfrastructureFailure


def take_part(early_config: pytest.Config) -> None:
    """Before any conftest is imported, so that a process that only stands by imports nothing."""
    capture = early_config.pluginmanager.getplugin("capturemanager")
    try:
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            job = membership.current_job()  # It may wait, and says for what.
    except JobError as error:
        raise pytest.UsageError(error) from None
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None
    if job.local_rank:
        raise SystemExit(joining.stand_by(job))
    early_config.pluginmanager.register(_OtherHost(job) if job.rank else _FirstHost(job))


class _FirstHost:
    """The plugin that gathers the job before the session, and dismisses it afterwards."""

    def __init__(self, job: Job) -> None:
        self._job = job

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, int, int]:
        config.stash[CLUSTER] = cluster = Cluster(self._job)
        code = int(pytest.ExitCode.INTERNAL_ERROR)
        try:
            cluster.gather()
            if getattr(config.option, "numprocesses", None):
                raise JobError("--join-job runs one test at a time on all hosts: leave out -n")
            code = int((yield))
            return code
        except (JobError, pytest.UsageError) as error:
            code, cluster.failure = int(pytest.ExitCode.USAGE_ERROR), str(error)
            raise pytest.UsageError(error) from None
        except KeyboardInterrupt:
            code = int(pytest.ExitCode.INTERRUPTED)
            raise
        finally:
            joining.ignore_stop_signals()
            cluster.dismiss(code)


class _OtherHost:
    """The plugin that runs the agent in place of a session."""

    def __init__(self, job: Job) -> None:
        self._job = job

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> int:
        try:
            return Agent(config, Options.read(config.option), self._job).serve()
        except (JobError, InfrastructureFailure, ValueError) as error:
            return refuse(error)
        except KeyboardInterrupt:
            return INTERRUPTED
