"""`check` does not end with "No problems found" after it has named suspicious labels."""

import data_sets
from runs import read_json


def test_one_box_under_two_classes_changes_the_last_line(cli):
    path = data_sets.write_shapes("d") / "annotations/instances_train2017.json"
    assert cli("check", "d")[1].endswith("No problems found.\n")
    content = read_json(path)
    first = content["annotations"][0]
    other_id = next(category["id"] for category in content["categories"] if category["id"] != first["category_id"])
    content["annotations"].append(first | {"id": 10**6, "category_id": other_id})
    data_sets.save_json(path, content)
    status, output, _ = cli("check", "d")
    assert status == 0 and output.endswith("check the labels that are named above.\n")
