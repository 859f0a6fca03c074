"""Prints how many test cases passed and failed in JUnit reports. Skipped ones count as neither."""

import sys
from pathlib import Path
from xml.etree import ElementTree


def main() -> None:
    passed = failed = 0
    # A test that was never built has no report.
    for report in filter(Path.exists, map(Path, sys.argv[1:])):
        for case in ElementTree.parse(report).iter("testcase"):
            marks = {child.tag for child in case}
            if marks & {"failure", "error"}:
                failed += 1
            elif "skipped" not in marks and case.get("status") != "notrun":
                passed += 1
    print(passed, failed)


if __name__ == "__main__":
    main()
