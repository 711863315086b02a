"""timm's classifier head, with an additional pooling type: `global_pool='token'`."""

from typing import Any

import torch
from timm.layers import ClassifierHead
from timm.models.cait import ClassAttn
from torch import Tensor, nn

from .alternatives import compute_head_count


class ClassToken(nn.Module):
    """Pooling by a learned token and class attention (CaiT): (b, c, h, w) → (b, c)."""

    pool_type = "token"

    def __init__(self, dim: int, **factory_kwargs: Any) -> None:
        super().__init__()
        self.token = nn.Parameter(torch.empty(1, 1, dim, **factory_kwargs))
        self.attention = ClassAttn(dim, compute_head_count(dim), qkv_bias=True, **factory_kwargs)
        self.attention.k.register_parameter("bias", None)  # the softmax would cancel it
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.token, std=0.02)

    def feat_mult(self) -> int:
        return 1

    def forward(self, x: Tensor) -> Tensor:
        token = self.token.expand(x.shape[0], -1, -1)
        return (token + self.attention(torch.cat([token, x.flatten(2).transpose(1, 2)], 1))).squeeze(1)


class Head(ClassifierHead):
    def __init__(self, dim: int, num_classes: int, pool_type: str, drop_rate: float, **factory_kwargs: Any) -> None:
        super().__init__(dim, num_classes, "avg" if pool_type == "token" else pool_type, drop_rate, **factory_kwargs)
        if pool_type == "token":
            self.global_pool = ClassToken(dim, **factory_kwargs)

    def reset_classifier(self, dim: int, num_classes: int, pool_type: str | None, **factory_kwargs: Any) -> None:
        """Create a new classifier, and a new pooling layer if `pool_type` differs from the current one."""
        if pool_type == "token" and not isinstance(self.global_pool, ClassToken):
            self.global_pool = ClassToken(dim, **factory_kwargs).train(self.training)
        self.reset(num_classes, pool_type, in_features=dim, **factory_kwargs)
