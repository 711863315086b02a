"""The peak memory of `predict` over 1,000 and 10,000 images, or for one of 50 megapixels.

python benchmarks/predict_memory.py MODEL IMAGE many|large
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

model, image_path, case = sys.argv[1:]
for count in (1000, 10_000) if case == "many" else (1,):
    with tempfile.TemporaryDirectory() as directory:
        first_path = Path(directory, "0.jpg")
        source = Image.open(image_path).convert("RGB")
        (source if case == "many" else source.resize((8660, 5774))).save(first_path)
        for i in range(1, count):
            shutil.copyfile(first_path, first_path.with_stem(str(i)))
        process = subprocess.Popen(
            [sys.executable, "-m", "coatformer", "predict", model, directory, "--out", directory]
        )
        usage = os.wait4(process.pid, 0)[2]
        print(
            f"{count} images: {usage.ru_maxrss * 1024 / 1e9:.2f} GB, {usage.ru_utime + usage.ru_stime:.0f} CPU seconds"
        )
