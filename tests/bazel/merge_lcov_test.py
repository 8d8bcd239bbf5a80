from tools.coverage.merge_lcov import main


def test_a_test_s_reports_are_added_up_and_kept_to_instrumented_files(tmp_path):
    folder = tmp_path / "coverage"
    folder.mkdir()
    (folder / "a.dat").write_text("SF:lib.py\nDA:1,1,abc\nDA:2,0\nDA:10,0\nend_of_record\n")
    (folder / "b.dat").write_text("SF:lib.py\nDA:1,2\nDA:2,1\nend_of_record\nSF:x.py\nDA:1,1\n")
    (tmp_path / "manifest").write_text("lib.py\n")
    main(
        [
            f"--coverage_dir={folder}",
            f"--output_file={tmp_path}/out",
            "--filter_sources=/usr/bin/.+",
            f"--source_file_manifest={tmp_path}/manifest",
        ]
    )
    assert (tmp_path / "out").read_text().split() == [
        *("SF:lib.py", "DA:1,3", "DA:2,1", "DA:10,0"),
        *("LH:2", "LF:3", "end_of_record"),
    ]


def test_a_run_s_reports_are_joined(tmp_path):
    (tmp_path / "one").write_text("SF:b.py\nDA:1,1\nend_of_record\n")
    (tmp_path / "two").write_text("SF:a.py\nDA:4,0\nend_of_record\n")
    (tmp_path / "list").write_text(f"{tmp_path}/one\n{tmp_path}/two\n")
    main([f"--reports_file={tmp_path}/list", f"--output_file={tmp_path}/out"])
    assert (tmp_path / "out").read_text().split() == [
        *("SF:a.py", "DA:4,0", "LH:0", "LF:1", "end_of_record"),
        *("SF:b.py", "DA:1,1", "LH:1", "LF:1", "end_of_record"),
    ]
