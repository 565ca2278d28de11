"""A pytest plugin for CI: with --allowed-skips, a test that skips for another reason fails."""

import os
import re

import pytest

SLOW = pytest.mark.skipif("HARNESS_SLOW" not in os.environ, reason="slow; set HARNESS_SLOW")
"""For a long case whose code path a shorter one covers."""


def pytest_addoption(parser):
    parser.addoption(
        "--allowed-skips", metavar="REGEX", help="fail each skip whose reason does not match REGEX"
    )


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return fail_unexpected_skip((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return fail_unexpected_skip((yield), collector.config)


def fail_unexpected_skip(report, config):
    pattern = config.getoption("allowed_skips")
    if pattern and report.skipped and not hasattr(report, "wasxfail"):
        *_, reason = report.longrepr
        if not re.search(pattern, reason):
            report.outcome = "failed"
            report.longrepr = f"{reason}\nThis reason does not match --allowed-skips '{pattern}'."
    return report
