"""What people look at: output by rank, the logs and the HTML page."""

import html.parser
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import run_disttest, user_environment

SCENARIO = Path(__file__).parent / "scenarios" / "noisy.py"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("output")
    for day in range(1, 8):
        old = folder / "disttest-report" / f"2020010{day}-000000-abcdefgh"
        old.mkdir(parents=True)
        (old / "report.html").touch()
    (folder / "disttest-report" / "notes").mkdir()
    return folder


@pytest.fixture(scope="module")
def run(folder):
    return run_disttest(SCENARIO, "-p", "no:cacheprovider", cwd=folder)


@pytest.fixture(scope="module")
def report(run, folder):
    return folder / run.output.partition("disttest: report in ")[2].splitlines()[0]


def section(run, title):
    return run.output.partition(f"- {title} -")[2].partition("\n")[2].partition("\n--")[0]


def test_output_is_shown_by_rank_with_the_test_that_printed_it(run):
    for rank in range(2):
        shown = section(run, f"Captured stdout and stderr, rank {rank}")
        assert shown.splitlines()[:3] == [f"python {rank}", f"stderr {rank}", f"c {rank}"]
    assert "logged 1" in section(run, "Captured log call, rank 1")
    assert "from the predecessor" not in run.output
    assert "last words" in run.output


def test_a_warning_of_all_ranks_is_shown_once(run):
    assert run.output.count("DeprecationWarning: the same on both") == 1


def test_capture_fixtures_work(run):
    assert [outcome for name, outcome in run.outcomes.items() if "_cap" in name] == ["passed"] * 4


def test_huge_output_is_shortened_but_kept_whole_in_the_logs(run, report):
    assert "start \\xff\\xfe" in run.output
    assert "bytes left out]" in run.output
    assert len(run["test_huge_and_not_utf8"].first_line) < 1000
    (log,) = report.parent.glob("*huge*/rank-1.log")
    output = b"start \xff\xfe\n" + b"x" * 5_000_000 + b"\nend\n"
    assert log.read_bytes() == output + b"\nValueError: \\udcff" + b"y" * 1_000_000 + b"\n"


def test_a_huge_message_is_cut_on_the_terminal_and_kept_in_the_log(tmp_path):
    (tmp_path / "big_test.py").write_text(
        "def test_long(): assert False, 'x' * 10**6\n"
        "def test_tall(): assert False, '\\n'.join(map(str, range(10**5)))\n"
    )
    run = run_disttest("-vv", cwd=tmp_path)
    assert len(run.output) < 50_000
    assert "characters left out; the log has them" in run["test_long"].text
    assert "lines left out; the log has them" in run["test_tall"].text
    (log,) = tmp_path.glob("disttest-report/*/*tall*/rank-0.log")
    assert log.read_text().split()[1:-2] == list(map(str, range(10**5)))


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data + " "


def test_users_text_stays_text(run, report):
    assert "<script>alert(1)</script> & ]]>" in run["test_markup"].first_line
    page = Page(report)
    assert "<script>alert(1)</script> & ]]>" in page.text
    assert "test_markup[<b>-gloo-w2]" in page.text
    assert page.tags.isdisjoint({"script", "b", "link", "img"})
    assert page.attributes.isdisjoint({"src", "href"})


def test_the_page_shows_where_the_lanes_part(report):
    text = Page(report).text
    assert "4 failed tests" in text
    assert "21: they part here" in text
    assert "never came" in text


def test_only_the_newest_reports_are_kept(report):
    kept = sorted(path.name[:8] for path in report.parent.parent.iterdir())
    assert kept == ["20200104", "20200105", "20200106", "20200107", report.parent.name[:8], "notes"]


def test_output_is_live_with_a_prefix_under_s(tmp_path):
    (tmp_path / "live_test.py").write_text(
        """
import pathlib, time
def test_waits_until_it_is_seen(world):
    print("hello", end="\\n" if world.rank else "")
    while "[rank 1] hello" not in pathlib.Path("terminal").read_text():
        time.sleep(0.01)
"""
    )
    with (tmp_path / "terminal").open("w") as terminal:
        command = [sys.executable, "-m", "disttest", "-s"]
        subprocess.run(command, cwd=tmp_path, env=user_environment(), stdout=terminal, check=True)
    assert "[rank 0] hello" in (tmp_path / "terminal").read_text()
    assert not (tmp_path / "disttest-report").exists()
