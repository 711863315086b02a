"""A usage error gives one message and exit status 2."""

import subprocess
import sys

import data_sets
import pytest
from runs import train_classifier

CLASSIFY = ["classify_coatformer_n", "--data", "d", "--size", "32", "--batch-size", "4", "--work-dir", "run"]


@pytest.fixture
def data():
    return data_sets.write_class_directories("d")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mask_rcnn_coatformer_x", "unknown recipe mask_rcnn_coatformer_x"),
        ("mask_rcnn_coatformer_t", "data/coco, which does not exist"),
        ("mask_rcnn_coatformer_t --data nowhere", "nowhere does not exist"),
        ("mask_rcnn_coatformer_n --data d", "needs COCO annotations"),
        ("classify_coatformer_n --data masks", "has masks (for segmentation)"),
        ("upernet_coatformer_n --data masks --batch-size 1", "at least two images"),
        ("classify_coatformer_n --data d --epoch-count 3", "--epoch-count"),
        ("classify_coatformer_n --data d --epochs 0", "--epochs must be"),
        ("classify_coatformer_n --data d --ignore-index 0", "--ignore-index is for masks"),
        ("classify_coatformer_n --data d --weights nothing.pth", "nothing.pth is not"),
        (
            "classify_coatformer_n --data d --weights coatformer_t.untrained",
            "No pretrained weights exist for coatformer_t",
        ),
        ("classify_coatformer_n --data d --resume nothing.pth", "no checkpoint nothing.pth"),
        ("classify_coatformer_n --data d --work-dir d/run", "inside the data directory"),
        ("classify_coatformer_n --data d --cfg-options lr", "KEY=VALUE"),
        ("classify_coatformer_n --data d --cfg-options optim_wraper.optimizer.lr=1", "Did you mean optim_wrapper"),
        ("classify_coatformer_n --data d --cfg-options optim_wrapper.optimizer.rate=1", "rate"),
        ("classify_coatformer_n --data d --cfg-options model.backbone.dropout=0.1", "dropout"),
        ("classify_coatformer_n --data d --cfg-options ema_decay=1", "ema_decay must"),
        ("classify_coatformer_n --data d --launcher slurm", "srun"),
        ("mask_rcnn_coatformer_n --cfg-options data_root=x", "nothing reads 'data_root'"),
    ],
)
def test_invalid_train_arguments_give_one_message_and_status_2(data, cli, arguments, message):
    data_sets.write_mask_directories("masks")
    status, _, error = cli("train", *arguments.split())
    assert (status, len(error.splitlines())) == (2, 1), error
    assert message in error


@pytest.mark.slow
def test_usage_error_does_not_block_corrected_command(data, cli):
    assert cli("train", *CLASSIFY, "--cfg-options", "model.backbone.dropout=0.1")[0] == 2
    assert train_classifier().metrics


@pytest.mark.slow
def test_missing_extra_is_reported():
    """First with no extra installed, and then without mmdet alone."""
    missing = ["mmengine", "mmcv", "mmseg", "platformdirs", "pycocotools", "matplotlib", "onnx", "scipy"]
    commands = ["train mask_rcnn_coatformer_n", "demo", "check d", "test m --data d", "compare m m --data d"]
    commands += ["explain m d --out o", "benchmark m", "export m --out m.onnx"]
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["mmdet", *{missing}]))
from coatformer.cli import main
print(*(main(command.split()) for command in {commands}))
for name in {missing}:
    del sys.modules[name]
print(main({commands[0].split()}))"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert [word for word in result.stdout.split() if word.isdigit()] == ["2"] * (len(commands) + 1), result.stderr
    assert result.stderr.count('pip install ".[all]"') == result.stderr.count("\n") == len(commands) + 1
    assert "mmdet" in result.stderr.splitlines()[-1]
