"""`--watch` reruns at each change, never with stale code, and leaves nothing."""

import os
import signal

import pytest

from tests.support.libraries import Site
from tests.support.runs import run_disttest, run_module
from tests.support.watching import Watch

TESTS = """
import library, model

def test_first():
    assert library.VALUE == 1

def test_model():
    assert model.answer() == 42
"""
HANGS = """
import os, time

def test_hangs(world):
    print("hanging", flush=True)
    time.sleep(1000)
"""


def edit_in_the_same_second(path, old, new):
    """Bytecode is trusted if its source has the same size and time."""
    before = path.stat()
    draft = path.with_suffix(".draft")
    draft.write_text(path.read_text().replace(old, new))
    os.utime(draft, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert draft.stat().st_size == before.st_size
    draft.replace(path)


def test_a_session_of_edits(tmp_path):
    site = Site(tmp_path)
    site.install(library="VALUE = 1")
    site.write(model="def answer(): return 42", model_test=TESTS)
    with Watch(site.project, "-v", "-s", env={**site.variables, "PYTHONHASHSEED": ""}) as watch:
        assert "2 passed" in watch.read_to()

        edit_in_the_same_second(site.project / "model.py", "42", "43")
        output = watch.read_to()
        # Nothing that the first run wrote has started another.
        assert output.startswith("disttest: model.py changed: running again\n")
        assert "assert 43 == 42" in output
        imports_when_held = site.imports["library"]

        edit_in_the_same_second(site.project / "model_test.py", "42", "43")
        output = watch.read_to()
        assert output.startswith("disttest: model_test.py changed")
        assert "2 passed" in output
        assert output.index("::test_model") < output.index("::test_first")

        site.write(model="def answer(: return 43")
        assert "SyntaxError" in watch.read_to()

        site.write(model="def answer(): return 43", hang_test=HANGS)
        watch.read_to("hanging")
        site.write(hang_test="def test_no_longer_hangs(): pass")
        output = watch.read_to()
        assert "hang_test.py changed: starting over" in output
        assert "3 passed" in output and "failed" not in output
        assert site.imports["library"] == imports_when_held

        edit_in_the_same_second(site.packages / "library" / "__init__.py", "= 1", "= 2")
        output = watch.read_to()
        assert (
            "library/__init__.py changed, and bears on what is kept imported: restarting" in output
        )
        assert "assert 2 == 1" in output

        site.write(hang_test=HANGS)
        watch.read_to("hanging")
        watch.assert_ends_and_leaves_nothing(signal.SIGINT, to_all=True)


def test_a_file_that_was_read_starts_a_run(tmp_path):
    site = Site(tmp_path)
    site.install(settings="LIMIT = open('limits.txt').read()")
    site.write(
        data_test="""
            import pathlib, settings, time

            def test_data(world):
                if world.rank == 1:
                    log = pathlib.Path("log.txt")
                    log.write_text(log.read_text() + str(time.time()))
                    assert (settings.LIMIT, open("configs/model.yaml").read()) == ("1", "1")
        """
    )
    (site.project / "configs").mkdir()
    limits, model = site.project / "limits.txt", site.project / "configs" / "model.yaml"
    for path in (limits, model, site.project / "log.txt"):
        path.write_text("1")
    variables = {**site.variables, "PYTHONHASHSEED": ""}
    with Watch(site.project, "-q", "data_test.py", env=variables) as watch:
        assert "1 passed" in watch.read_to()

        (site.packages / "__pycache__").mkdir()  # As Python does, and that is no install.
        model.write_text("2")
        output = watch.read_to()
        assert output.startswith("disttest: configs/model.yaml changed: running again\n")
        assert "('1', '2') == " in output

        limits.write_text("3")
        output = watch.read_to()
        assert output.startswith("disttest: limits.txt changed, and bears on what is kept")
        assert "('3', '2') == " in output

        (site.packages / "other-1.0.dist-info").mkdir()
        assert "site-packages changed, and bears on what is kept" in watch.read_to()
        watch.assert_ends_and_leaves_nothing(signal.SIGTERM)


@pytest.mark.parametrize(
    ("variables", "source", "says"),
    [
        ({"TEST_TARGET": "//a:b"}, "", "use `bazel run //a:b -- --watch`"),
        ({}, "import sys; sys.modules['watchfiles'] = None", "needs the package watchfiles: "),
    ],
)
def test_it_is_refused_where_it_cannot_work(tmp_path, variables, source, says):
    (tmp_path / "sitecustomize.py").write_text(source)
    run = run_disttest("--watch", cwd=tmp_path, env={"PYTHONPATH": tmp_path, **variables})
    assert says in run.output
    assert run.code == 4


def test_it_is_refused_under_plain_pytest():
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
    run = run_module("pytest", "-p", "disttest._plugin", "--disttest-watch", env=variables)
    assert "Run `disttest --watch`" in run.output
    assert run.code == 4
