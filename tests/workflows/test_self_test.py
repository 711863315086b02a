"""The `self-test` command."""

import pytest
from runs import NARROW


@pytest.mark.slow
def test_report_lists_each_task_and_failure_sets_exit_status(cli, monkeypatch):
    monkeypatch.setattr("coatformer.workflows.self_test._SHALLOW_OVERRIDES", NARROW)
    monkeypatch.setattr(
        "coatformer.workflows.self_test._DATA_DIRECTORIES",
        {"distill": "classes", "upernet": "masks", "classify": "masks"},
    )
    status, printed, _ = cli("self-test", "--quick")
    rows = [line for line in printed.splitlines() if line.startswith("| `")]
    assert status == 1 and ["passed" in row for row in rows] == [True, True, False] and "FAILED: UsageError" in rows[2]
