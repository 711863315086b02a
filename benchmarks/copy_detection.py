"""Count the matches between distinct images of a directory, and the generated copies that are detected.

python benchmarks/copy_detection.py DIRECTORY...
"""

import sys
import tempfile
from pathlib import Path

from PIL import Image

from coatformer.data.copies import find_copies
from coatformer.data.description import DataSet, Sample
from coatformer.data.images import read_image
from coatformer.data.inspection import inspect_samples
from coatformer.data.loading import list_input_paths

COPY_COUNT = 40
# The size of a copy, and its JPEG quality.
VARIANTS = {
    "quality 50": (lambda width, height: (width, height), 50),
    "half size": (lambda width, height: (width // 2, height // 2), 85),
    "640×640": (lambda width, height: (640, 640), 75),
}


def read_samples(root: Path) -> list[Sample]:
    samples = list(map(Sample, list_input_paths(root)))
    inspect_samples(DataSet(root, "distillation"), samples)
    return samples


def measure_directory(root: Path) -> None:
    samples = read_samples(root)
    even, odd = samples[::2], samples[1::2]  # so that adjacent frames of a video are compared
    matches = find_copies(root, even, odd) | find_copies(root, odd, even)
    print(f"{root.name}: {len(samples)} images; matches: {[s.path.name for s in samples if s.digest in matches]}")
    for name, (compute_size, quality) in VARIANTS.items():
        with tempfile.TemporaryDirectory() as directory:
            for i, sample in enumerate(samples[:: max(1, len(samples) // COPY_COUNT)][:COPY_COUNT]):
                image = read_image(sample.path).resize(compute_size(*sample.size), Image.Resampling.BICUBIC)
                image.save(Path(directory, f"{i}.jpg"), quality=quality)
            copies = read_samples(Path(directory))
            print(f"  {name}: {len(find_copies(root, copies, samples))} of {len(copies)} copies detected")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        measure_directory(Path(argument).resolve())
