"""CPU seconds of prediction, to the first result and for each further image: python benchmarks/onnx_prediction.py ...

Each model is timed on PHOTO as it is, and enlarged to 12 megapixels. The first result is that of the whole `predict`
command, from the start of Python to the written visualization. That is the minimum of three runs.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

# Prints the seconds of an image in `predict`, from its file to its visualization, for N images and for 10 N.
THROUGHPUT_SCRIPT = """
import shutil, sys, tempfile, time
from pathlib import Path
from coatformer import api
from coatformer.memory import keep_freed_memory
keep_freed_memory()
model, photo, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
def time_predict(count):
    with tempfile.TemporaryDirectory() as directory:
        paths = [shutil.copy(photo, f"{directory}/{i}.jpg") for i in range(count)]
        start = time.process_time()
        api.predict(model, paths, f"{directory}/out")
        return time.process_time() - start
first = min(time_predict(1) for _ in range(3))
print(*((time_predict(1 + n) - first) / n for n in (count, 10 * count)))
"""


def measure_process(*arguments: str | Path) -> float:
    def read_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    start = read_seconds()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return read_seconds() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", metavar="PHOTO")
    parser.add_argument("models", metavar="MODEL", nargs="+")
    parser.add_argument("--count", type=int, default=4, help="N, the number of small images")
    options = parser.parse_args()
    print(f"import timm: {min(measure_process('-c', 'import timm') for _ in range(3)):.2f} s")
    with tempfile.TemporaryDirectory() as directory:
        large_photo = Path(directory, "large.jpg")
        Image.open(options.photo).convert("RGB").resize((4000, 3000)).save(large_photo)
        for model in options.models:
            command = ["-m", "coatformer", "predict", model, options.photo, "--out", f"{directory}/out"]
            print(f"{model}: first result {min(measure_process(*command) for _ in range(3)):.2f} s", end="")
            for photo, count in ((options.photo, options.count), (large_photo, 1)):
                output = subprocess.check_output([sys.executable, "-c", THROUGHPUT_SCRIPT, model, photo, str(count)])
                few, many = (1000 * float(seconds) for seconds in output.split())
                print(f"; {Path(photo).name} {few:.0f} ms each of {count}, {many:.0f} ms of {10 * count}", end="")
            print(flush=True)


if __name__ == "__main__":
    main()
