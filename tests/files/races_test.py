"""FileRace and CheckpointConflict, on real ranks."""

import re
from pathlib import Path

import pytest

from tests.support.runs import marked_line, run_disttest

SCENARIOS = Path(__file__).parent / "scenarios"
RACES, LEGAL, SAVES, FORMATS = (
    SCENARIOS / f"{name}.py" for name in ("races", "legal", "checkpoints", "formats")
)
WORDS = {
    "test_folder_made_by_one": "writes step/1.pt, but rank 0 makes the folder step",
    "test_folder_made_too_late": "writes step/1.pt, but rank 0 makes the folder step",
    "test_the_folders_maker_is_slow": "writes step/1.pt, but rank 0 makes the folder step",
    "test_load_after_save": "reads model.pt, but rank 0 writes it",
    "test_all_save_their_own": "writes model.pt, but rank 1 gives it other bytes",
    "test_all_dump_their_own": "writes metrics.json, but rank 1 gives it other bytes",
    "test_all_rename_their_own": "replaces state, but rank 1 gives it other bytes",
    "test_barrier_before_the_flush": "reads 0.txt, but rank 0 is still writing it",
    "test_rotation_under_a_reader": "reads old/1, but rank 0 removes the folder old",
    "test_folder_renamed_under_a_writer": "writes partial/1.pt, but rank 0 moves the folder",
    "test_assertion_that_it_exists": "checks for model.pt, but rank 0 writes it",
    "test_in_a_training_loop": "reads latest.pt, but rank 0 writes it",
    "test_all_make_it_if_it_is_missing": "decides by a look at out, but rank 0 makes it",
    "test_all_remove_it_if_it_is_there": "decides by a look at old, but rank 0 removes it",
    "test_all_remove_the_link_if_it_is_there": "decides by a look at latest, but rank 0 removes it",
    "test_resolving_a_later_path_is_no_wait": "reads data, but rank 0 writes it",
    "test_all_write_their_own_table": "writes scores, but rank 1 gives it other bytes",
    "test_in_a_short_while_loop": "reads model.pt, but rank 0 writes it",
    "test_appended_after_the_barrier": "reads 0.txt, but rank 0 is still writing it",
    "test_merged_before_all_have_written": r"looks for \*.json, but rank 1 writes 1.json",
    "test_merged_from_folders_too_soon": r"looks for \*/loss, but rank 1 writes 1/loss",
    "test_merged_from_a_tree_too_soon": r"looks for \*\*/\*.json, but rank 1 writes 1.json",
    "test_merged_from_a_listing_too_soon": "lists out, but rank 1 writes out/rank1.json",
    "test_merged_from_listed_folders_too_soon": "lists out, but rank 1 writes out/1/loss",
    "test_merged_by_a_walk_too_soon": "lists out, but rank 1 writes out/1/loss",
    "test_archived_before_all_have_saved": "lists out, but rank 1 writes out/1.pt",
    "test_copied_before_all_have_saved": "lists out, but rank 1 writes out/1.pt",
    "test_merged_before_all_have_renamed": r"looks for \*.json, but rank 1 replaces 1.json",
    "test_merged_after_all_happen_to_have_renamed": r"looks for \*.json, but rank 1 replaces 1",
    "test_download_by_one": "reads data, but rank 0 replaces it",
    **dict.fromkeys(
        (
            *("test_flag_before_the_data", "test_another_key_of_a_store"),
            *("test_barrier_still_in_flight", "test_barrier_of_a_subgroup"),
            *("test_an_archive_is_read_too_soon", "test_a_compressed_file_is_read_too_soon"),
            *("test_broadcast_the_other_way", "test_the_writer_is_slow"),
        ),
        "reads data, but rank [01] writes it",
    ),
}


@pytest.fixture(scope="module")
def run():
    return run_disttest(RACES, LEGAL, SAVES, FORMATS, "--case-timeout=100")


def line_with(test, mark):
    lines = RACES.read_text("utf-8").splitlines()
    start = next(at for at, line in enumerate(lines) if f"def {test}(" in line)
    return next(at + 1 for at in range(start, len(lines)) if f"# {mark}" in lines[at])


def of_file(run, path):
    return {name: case for name, case in run.cases.items() if case.classname.endswith(path.stem)}


@pytest.mark.parametrize("test", WORDS)
def test_a_race_is_named_with_both_lines(run, test):
    use, change = (rf"\S*races.py:{line_with(test, mark)}\b" for mark in ("use", "change"))
    pattern = rf": FileRace at {use}.*: {WORDS[test]}.* at {change}"
    assert re.search(pattern, run[test].first_line), run[test].text


def test_only_the_rank_that_nothing_orders_is_blamed(run):
    assert run["test_barrier_of_a_subgroup"].first_line.startswith("rank 2: ")


def test_bytes_that_were_not_seen_are_no_pass(run):
    assert "NotChecked" in run["test_unseen_bytes"].first_line
    assert "The bytes were not seen" in run["test_unseen_bytes"].first_line


@pytest.mark.parametrize("kind", ["exported", "traced", "scripted", "parquet", "pandas", "hdf5"])
def test_races_in_native_code(run, kind):
    read, write = (
        run[f"test_bug_{each}[{kind}-gloo-w2]"] for each in ("read_too_soon", "all_write")
    )
    if read.outcome == "skipped":
        pytest.skip(read.message)
    assert re.search(r"rank 1: FileRace .*reads data.pt2, but rank 0 writes it", read.first_line)
    assert "NotChecked" in write.first_line and "The bytes were not seen" in write.first_line
    assert run[f"test_ordered_own_files_and_a_barrier[{kind}-gloo-w2]"].outcome == "passed"
    if kind == "pandas":
        assert "reads data.pt2, but rank 0" in run["test_bug_folder_read_too_soon"].first_line
        assert run["test_ordered_partitions_of_one_folder"].outcome == "passed"
    if kind == "hdf5":
        assert "is still writing it" in run["test_bug_closed_after_the_barrier"].first_line
        assert run["test_ordered_hdf5_in_memory_and_in_turns"].outcome == "passed"


def test_the_cleanup_after_a_failure_is_no_race(run):
    assert run["test_failure_beside_a_cleanup"].first_line.startswith("rank 0: AssertionError")
    assert "FileRace" not in run["test_failure_beside_a_cleanup"].text


def test_legal_programs_pass(run):
    cases = {name: case for name, case in of_file(run, LEGAL).items() if "_hang_" not in name}
    assert len(cases) > 25, run.output
    assert {name: case.text for name, case in cases.items() if case.outcome != "passed"} == {}
    assert run.not_passed("test_legal") == {}


def test_a_thread_with_a_file_does_not_hide_a_deadlock(run):
    assert ": Deadlock" in run["test_hang_beside_a_thread_with_a_file"].first_line


@pytest.mark.parametrize(
    ("test", "keys"),
    [
        ("test_conflict_of_every_sort", ["loader.seen", "shard", "replica"]),
        ("test_conflict_under_a_planner", ["other"]),
    ],
)
def test_a_conflict_names_its_keys(run, test, keys):
    case = run[test]
    assert "CheckpointConflict" in case.first_line and marked_line(SAVES, test) in case.first_line
    assert re.findall(r"^'(.*)' has 2 values", case.text, re.M) == keys


def test_saves_that_do_not_know_of_each_other(run):
    assert ": FileRace" in run["test_each_saves_alone_into_one_folder"].first_line
