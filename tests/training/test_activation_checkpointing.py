"""MMEngine's memory options never leave the backbone untrained."""

import data_sets
import pytest
from runs import NARROW, STORED
from safetensors.torch import load_file

from coatformer import api


@pytest.mark.slow
def test_checkpointed_backbone_is_trained():
    options = NARROW | {"model.backbone.width": 4, "activation_checkpointing": ["backbone"]}
    data = data_sets.write_class_directories("d")
    run = api.train(
        "classify_coatformer_n", data=data, size=32, epochs=2, weights=STORED / "classify", cfg_options=options
    )
    initial, trained = (load_file(path / "model.safetensors") for path in (STORED / "classify", run.folder / "model"))
    assert not initial["stem.first.conv.weight"].equal(trained["stem.first.conv.weight"])
    with pytest.raises(api.UsageError, match="efficient_conv_bn_eval would leave backbone untrained"):
        api.train(
            "classify_coatformer_n", data=data, work_dir="b", cfg_options={"efficient_conv_bn_eval": ["backbone"]}
        )
