"""The forward and backward passes of all students on one batch, from one pass of the teachers."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .loss import compute_mean_probabilities, compute_targets
from .student import Student
from .teacher import Teacher

_WARMUP_CALLS = 2  # compile the blocks and tune cuDNN, which a capture does not allow


class GradientStep:
    """Sets the students' gradients, for batches of the shape of `example`. On a GPU it replays one CUDA graph."""

    def __init__(self, students: Sequence[Student], teachers: Sequence[Teacher], example: Tensor) -> None:
        self.students, self.teachers, self.pixels = students, teachers, example.clone()
        self.parameters = [parameter for student in students for parameter in student.parameters()]
        self.run_passes: Callable[[], None] = self._capture_graph() if example.is_cuda else self._compute_gradients

    def __call__(self, pixels: Tensor) -> Tensor:
        """Return the losses, (students, 2)."""
        self.pixels.copy_(pixels)
        self.run_passes()
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            parameter.grad = gradient
        return self.losses

    def _compute_gradients(self) -> None:
        targets = compute_targets(self.teachers, self.pixels)
        probabilities = compute_mean_probabilities(self.teachers, targets)
        losses, gradients = [], []
        for student in self.students:
            student.zero_grad()
            student_losses = student.compute_losses(self.pixels, targets, probabilities)
            student_losses.sum().backward()
            losses.append(student_losses.detach())
            gradients += [parameter.grad for parameter in student.parameters()]
        self.losses, self.gradients = torch.stack(losses), gradients

    def _capture_graph(self) -> Callable[[], None]:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARMUP_CALLS):
                self._compute_gradients()
        with torch.cuda.graph(graph, stream=stream):
            self._compute_gradients()
        return graph.replay
