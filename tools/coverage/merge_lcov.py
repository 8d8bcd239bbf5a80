"""Merges the line coverage in LCOV files, in place of the tool that Bazel would download.

Bazel calls it after each test with --coverage_dir, and for the whole run with --reports_file.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

HitsByFile = dict[str, Counter[int]]


def read_lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines()


def merge(reports: Iterable[Path]) -> HitsByFile:
    hits: HitsByFile = defaultdict(Counter)
    for report in reports:
        source = ""
        for line in read_lines(report):
            kind, _, value = line.partition(":")
            if kind == "SF":
                source = value
            elif kind == "DA":
                number, count, *_checksum = value.split(",")
                hits[source][int(number)] += int(count)
    return hits


def as_lcov(hits: HitsByFile) -> str:
    lines = []
    for source, counts in sorted(hits.items()):
        lines.append(f"SF:{source}")
        lines += [f"DA:{number},{count}" for number, count in sorted(counts.items())]
        lines += [f"LH:{sum(map(bool, counts.values()))}", f"LF:{len(counts)}", "end_of_record"]
    return "".join(f"{line}\n" for line in lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    inputs = parser.add_mutually_exclusive_group(required=True)
    inputs.add_argument("--coverage_dir", type=Path)
    inputs.add_argument("--reports_file", type=Path)
    parser.add_argument("--source_file_manifest", type=Path)
    parser.add_argument("--output_file", type=Path, required=True)
    # The other options that Bazel passes concern compiled languages.
    options, _ = parser.parse_known_args(argv)

    if options.coverage_dir:
        hits = merge(options.coverage_dir.rglob("*.dat"))
    else:
        hits = merge(map(Path, read_lines(options.reports_file)))
    if options.source_file_manifest:
        instrumented = set(read_lines(options.source_file_manifest))
        hits = {source: counts for source, counts in hits.items() if source in instrumented}
    options.output_file.write_text(as_lcov(hits), encoding="utf-8")


if __name__ == "__main__":
    main()
