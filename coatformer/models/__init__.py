"""The network and its timm registration. Needs torch and timm only."""

from .attention import CompositeAttention, DynamicChannelAttention, EfficientSpatialAttention
from .blocks import CoAtFormerBlock, Design
from .coatformer import VARIANTS, format_no_weights_message
from .layers import ConvEncoder
from .network import CoAtFormer

__all__ = [
    "VARIANTS",
    "CoAtFormer",
    "CoAtFormerBlock",
    "CompositeAttention",
    "ConvEncoder",
    "Design",
    "DynamicChannelAttention",
    "EfficientSpatialAttention",
    "format_no_weights_message",
]
