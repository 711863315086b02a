"""Files above the documented size limits, under a memory limit."""

import resource

import data_sets
import pytest
from processes import Command


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"), [("cat/huge.tif", "limit for an image"), ("all.json", "limit for a JSON")]
)
def test_oversized_file_is_rejected_without_reading(name, message):
    with (data_sets.write_class_directories("d") / name).open("wb") as file:
        file.truncate(20 * 10**9)  # sparse
    limits = {resource.RLIMIT_DATA: 4 * 10**9, resource.RLIMIT_CPU: 60}
    status, error = Command("check", "d", limits=limits).finish()
    assert status == 2 and message in error
