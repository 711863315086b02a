"""Where a step of distill_coatformer_n spends its time on one CPU thread: python benchmarks/distillation_step.py"""

import time
from collections.abc import Callable

import torch
from mmengine.registry import MODELS, OPTIMIZERS
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from coatformer.engine.devices import has_cpu_bfloat16
from coatformer.engine.recipes import load_recipe
from coatformer.memory import keep_freed_memory
from coatformer.tasks.distillation.distiller import Distiller
from coatformer.tasks.sizes import get_input_size

REPEATS = 3


def measure_seconds(function: Callable[[], object]) -> float:
    function()
    start = time.process_time()
    for _ in range(REPEATS):
        function()
    return (time.process_time() - start) / REPEATS


def count_flops(function: Callable[[], object]) -> int:
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def measure_step(model: Distiller, images: Tensor, dtype: torch.dtype) -> str:
    precision = torch.autocast("cpu", enabled=dtype == torch.bfloat16)
    forward, run_teacher = (
        precision(lambda: model(images, mode="loss")["loss"]),
        precision(lambda: model.teachers[0](images)),
    )
    square = torch.randn(1024, 1024, dtype=dtype)
    peak = 2 * 1024**3 / measure_seconds(lambda: square @ square)
    both, teacher = measure_seconds(lambda: forward().backward()), measure_seconds(run_teacher)
    # A backward pass counts as two forward ones: PyTorch's counter overlooks the groups of a convolution's gradient.
    fraction = (3 * count_flops(forward) - 2 * count_flops(run_teacher)) / both / peak
    return (
        f"{dtype}: teacher {teacher:.2f} s, student {both - teacher:.2f} s, {fraction:.0%} of the matrix-multiply rate"
    )


def main() -> None:
    torch.set_num_threads(1)
    keep_freed_memory()
    cfg = load_recipe("distill_coatformer_n")
    model = MODELS.build(cfg.model)
    images = torch.rand(cfg.train_dataloader.batch_size, 3, get_input_size(cfg), get_input_size(cfg))
    for dtype in [torch.float32, torch.bfloat16] if has_cpu_bfloat16() else [torch.float32]:
        print(measure_step(model, images, dtype))
    optimizer = OPTIMIZERS.build(dict(cfg.optim_wrapper.optimizer, params=model.parameters()))
    print(f"optimizer {measure_seconds(optimizer.step):.2f} s")


if __name__ == "__main__":
    main()
