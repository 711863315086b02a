"""The documentation's examples run, and its links resolve."""

import ast
import re
import shutil
from pathlib import Path

import data_sets
import pytest
from doc_pages import read_code_blocks, read_commands
from runs import NARROW_FLAGS, STORED

from coatformer.cli import arguments, train_script

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.slow
def test_readme_commands_succeed(cli):
    """With a narrow backbone and a short run.

    `weights/hub_cases.py` runs the Hub's, `.ci/run` runs make, and `test_tutorial.py` those that the tutorial repeats.
    """
    data_sets.write_mask_directories("my_folder")
    data_sets.write_noise_image("new_photos/1.jpg")
    data_sets.draw_shapes(Path("data/coco"), 2, 2, 64)
    data_sets.draw_shapes(Path("my_objects"), 2, 2, 64)
    short_run_flags, statuses = ["--epochs", "1", "--size", "64", *NARROW_FLAGS, "model.backbone.depths=[1,0,0,0]"], []
    tutorial_arguments = [words for _, *words in read_commands(ROOT / "docs/tutorial.md")]
    for program, *words in read_commands(ROOT / "README.md"):
        if program == "coatformer" and "OWNER/NAME" not in "".join(words) and words not in tutorial_arguments:
            statuses.append(cli(*words, *(short_run_flags if words[0] == "train" else []))[0])
        elif program == "python":
            script, config = (ROOT / word for word in words)
            sample_overrides = ["model.train_cfg.rcnn.sampler.num=8", "model.test_cfg.rpn.max_per_img=8"]
            assert script.is_file()
            statuses.append(
                cli(config, "--data", "data/coco", *short_run_flags, *sample_overrides, entry=train_script)[0]
            )
    assert statuses == [0] * 7 and Path("work_dirs/mask_rcnn_coatformer_n/model").is_dir()
    assert {path.name for path in Path("results").glob("[!.]*")} == {
        "predictions.json",
        "pictures",
        "masks",
        "explanations",
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/ablations.md", "docs/explain.md", "docs/speed.md", "docs/models.md", "docs/prediction.md"],
)
def test_python_examples_run(page):
    shutil.copytree(STORED / "classify", "work_dirs/classify_coatformer_n/model")
    data_sets.write_noise_image("new_photos/1.jpg")
    assert read_code_blocks(ROOT / page, "python")
    for example in read_code_blocks(ROOT / page, "python"):
        exec(example, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_commands_parse(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    for program, *words in read_commands(page):
        if program == "coatformer":
            arguments.main_parser().parse_args(words)


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted((ROOT / "benchmarks").glob("*.py")), ids=lambda script: script.name)
def test_benchmark_imports_resolve(script, monkeypatch):
    monkeypatch.syspath_prepend(script.parent)
    imports = [node for node in ast.parse(script.read_bytes()).body if isinstance(node, ast.Import | ast.ImportFrom)]
    assert imports
    exec(ast.unparse(ast.Module(imports, [])), {})
