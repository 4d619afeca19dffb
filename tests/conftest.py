"""In CI, which installs every tool, a test that lacks one fails instead of skipping."""

import os

import pytest

from tests.needs import PREFIXES


def _strict(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason.startswith(PREFIXES):
            report.outcome, report.longrepr = "failed", f"CI must not skip this: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _strict((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _strict((yield))
