"""Registers the models as soon as timm is imported.

`import coatformer` must register them, and every command imports this package. A plain import of timm would therefore
add its seconds to `--help` and `check`, which need neither timm nor PyTorch.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def register_with_timm() -> None:
    if "timm" in sys.modules:
        import_module("coatformer.models")
    else:
        sys.meta_path.insert(0, _AfterTimm())


class _AfterTimm:
    """A finder that leaves finding timm to the others, and adds one step to its loader."""

    is_searching = False

    def find_spec(self, name: str, _path: Any = None, _target: Any = None) -> ModuleSpec | None:
        if name != "timm" or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self.is_searching = False
        if spec:
            load = spec.loader.exec_module

            def load_and_register(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name:
                    import_module("coatformer.models")

            spec.loader.exec_module = load_and_register
        return spec
