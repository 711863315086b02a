"""`torch.compile` for training, block by block. Blocks with the same parameter shapes share their compiled code."""

import types
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from timm.layers import DropPath
from torch import Tensor, nn

ModuleType = TypeVar("ModuleType", bound=nn.Module)

_BLOCK_CLASS_SUFFIXES = ("Block", "Bottleneck", "InvertedResidual")  # timm's naming convention
_compiled_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def compile_blocks(module: ModuleType, dynamic: bool = False, cuda_graphs: bool = True, **kwargs: Any) -> ModuleType:
    """Compile the blocks of a timm model for training, in place, and return `module`.

    The first input shape gets specialized code, and all other shapes share a second version. Calls that need no
    gradients, deep copies and unpickled copies run eagerly. The state dict is unchanged.

    Args:
        module: a model or any module that contains one. If it has no blocks, it is compiled whole.
        dynamic: compile only the version for all shapes, as suits detection and multi-scale training.
        cuda_graphs: replay the specialized code as CUDA graphs. A block's output is then valid only until the next
            training step. They are not used with gradient checkpointing or SyncBatchNorm.
        kwargs: passed to `torch.compile`.
    """
    drop_paths = [child for child in module.modules() if type(child) is DropPath]
    if len({drop_path.drop_prob for drop_path in drop_paths}) > 1:
        for drop_path in drop_paths:
            TensorDropPath.convert_module(drop_path, next(module.parameters()).device)
    _compiled_modules.add(module)
    blocks = list(_find_blocks(module)) or [module]
    dispatcher = _BlockDispatcher(module, dynamic, cuda_graphs, kwargs)
    for index, block in enumerate(blocks):
        signature = repr([type(block), *(parameter.shape for parameter in block.parameters())])
        # `nn.Module.compile` sets the same attribute, and `nn.Module.__getstate__` omits it.
        block._compiled_call_impl = partial(dispatcher.run_block, block, index, signature)
    return module


def _find_blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if type(child).__name__.endswith(_BLOCK_CLASS_SUFFIXES):
            yield child
        else:
            yield from _find_blocks(child)


class TensorDropPath(DropPath):
    """`DropPath` with its rate in a tensor. The compiler specializes on a float, and would compile every block.

    The tensor is not a buffer, because EMA implementations pair `buffers()` with those of an earlier copy.
    """

    keep_probability: Tensor

    @classmethod
    def convert_module(cls, module: Any, device: torch.device) -> None:
        module.__class__ = cls
        module.keep_probability = torch.tensor(1.0 - module.drop_prob, device=device)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "drop_prob":  # a schedule may change it during training
            self.keep_probability.fill_(1.0 - value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "TensorDropPath":
        self.convert_module(self, fn(self.keep_probability).device)
        return self

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        mask = torch.rand([x.shape[0]] + [1] * (x.ndim - 1), device=x.device) < self.keep_probability
        return x * (mask / self.keep_probability.clamp(min=1e-6) if self.scale_by_keep else mask).to(x.dtype)


class _BlockDispatcher:
    """Chooses, for each call of a block, between eager execution and the compiled versions."""

    def __init__(self, module: nn.Module, dynamic: bool, cuda_graphs: bool, compile_kwargs: dict[str, Any]) -> None:
        self.dynamic, self.compile_kwargs = dynamic, compile_kwargs
        self.cuda_graphs = cuda_graphs and not any(isinstance(child, nn.SyncBatchNorm) for child in module.modules())
        self.checkpointable_modules = [child for child in module.modules() if hasattr(child, "grad_checkpointing")]
        self.static_shapes: dict[int, torch.Size] = {}
        self.functions: dict[tuple[str, bool, bool], Callable[..., Any]] = {}
        self.last_graphed_index: int | None = None

    def run_block(self, block: nn.Module, index: int, signature: str, /, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else None
        if torch.compiler.is_compiling() or not isinstance(x, Tensor) or not _needs_gradients(block, x):
            return block._call_impl(*args, **kwargs)
        is_static = not self.dynamic and x.shape == self.static_shapes.setdefault(index, x.shape)
        if not is_static:
            torch._dynamo.maybe_mark_dynamic(x, list(range(x.ndim)))
        is_checkpointed = any(child.grad_checkpointing for child in self.checkpointable_modules)
        is_graphed = self.cuda_graphs and is_static and x.is_cuda and not is_checkpointed
        if is_graphed:
            if self.last_graphed_index is None or index <= self.last_graphed_index:  # a new forward pass
                _copy_accumulated_gradients()
            self.last_graphed_index = index
        key = (signature, is_static, is_graphed)
        if key not in self.functions:
            self.functions[key] = self._compile_function(is_graphed)
        return self.functions[key](block, *args, **kwargs)

    def _compile_function(self, is_graphed: bool) -> Callable[..., Any]:
        # PyTorch keeps at most 8 compiled versions of a code object, so each key gets its own code object.
        function = types.FunctionType(_call_block.__code__.replace(), globals())
        # With PyTorch's own random numbers, a checkpoint's eager pass and compiled pass drop the same paths.
        options = {"triton.cudagraphs": is_graphed, "fallback_random": True}
        kwargs = dict(self.compile_kwargs)
        if not kwargs.keys() & {"backend", "mode"}:  # these exclude Inductor's options
            kwargs["options"] = options | kwargs.get("options", {})
        # By default the compiler assumes that no hook is added, and a block with hooks would reuse code without them.
        guard_hooks = torch._dynamo.config.patch(skip_nnmodule_hook_guards=False)
        return guard_hooks(torch.compile(function, dynamic=False, **kwargs))


def _copy_accumulated_gradients() -> None:
    """Autograd leaves `grad` in the CUDA graphs' memory, which all models share and the next replay overwrites."""
    for module in _compiled_modules:
        for parameter in module.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()


def _needs_gradients(block: nn.Module, x: Tensor) -> bool:
    is_trainable = x.requires_grad or any(parameter.requires_grad for parameter in block.parameters())
    return torch.is_grad_enabled() and is_trainable


def _call_block(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return block._call_impl(*args, **kwargs)
