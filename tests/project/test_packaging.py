"""The contents of the wheel."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHIPPED = {"coatformer", "configs", "model_cards", "setup.cfg", "pyproject.toml", "README.md", "LICENSE"}


@pytest.mark.slow
def test_wheel_contains_source_recipes_and_weights():
    shutil.copytree(
        ROOT, "source", ignore=lambda directory, names: set(names) - SHIPPED if directory == str(ROOT) else ()
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", "dist", "source"], check=True, capture_output=True
    )
    (wheel,) = Path("dist").glob("*.whl")
    zipfile.ZipFile(wheel).extractall("site")
    for directory, installed in (
        ("coatformer", "site/coatformer"),
        *((x, f"site/coatformer/{x}") for x in ("configs", "model_cards")),
    ):
        files = [path for path in (ROOT / directory).rglob("*.*") if "__pycache__" not in path.parts]
        assert [path for path in files if not Path(installed, path.relative_to(ROOT / directory)).is_file()] == []
    (metadata,) = Path("site").glob("*.dist-info/METADATA")
    assert "License: Apache-2.0 AND LicenseRef-weights-research-only" in metadata.read_text(encoding="utf-8")
    for path in [ROOT / "LICENSE", *(ROOT / "model_cards").glob("*.md")]:
        assert [file.read_bytes() for file in metadata.parent.rglob(path.name)] == [path.read_bytes()]
    code = "from coatformer.engine.recipes import *; print(load_recipe('upernet_coatformer_n').filename)"
    output = subprocess.run([sys.executable, "-c", code], cwd="site", capture_output=True, text=True, check=True).stdout
    assert Path(output.strip()) == Path("site/coatformer/configs/upernet_coatformer_n.py").resolve()

    code = "import timm, coatformer; timm.create_model('coatformer_n', pretrained=True)"
    code += "; print(timm.get_pretrained_cfg('coatformer_n').file)"
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(Path("empty").resolve())}
    output = subprocess.check_output([sys.executable, "-c", code], cwd="site", text=True, env=offline)
    assert Path(output.strip()).parent == Path("site/coatformer/models").resolve()
