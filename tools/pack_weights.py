"""Write a MODEL's network in 8 bits, for the wheel: python tools/pack_weights.py MODEL FILE.safetensors"""

import argparse
from pathlib import Path

from safetensors.torch import save

from coatformer.errors import UsageError
from coatformer.models.packing import pack
from coatformer.weights.checkpoints import extract_backbone
from coatformer.weights.store import open_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("file")
arguments = parser.parse_args()
try:
    network, _ = extract_backbone(open_model(arguments.model).state_dict)
    Path(arguments.file).write_bytes(save(pack(network)))
except (UsageError, ValueError, OSError) as error:
    parser.error(str(error))
