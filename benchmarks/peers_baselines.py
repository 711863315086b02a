"""The torchvision detectors and segmentation_models.pytorch segmenters of `peers.py`, and their training loops."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from peers_budget import Budget
from peers_scoring import IGNORE_INDEX, Detect, Segment, read_class_indices
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import BatchSampler
from torchvision import tv_tensors
from torchvision.models import detection, mobilenet_v3_large
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN, _mobilenet_extractor
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import FrozenBatchNorm2d
from torchvision.transforms import v2

from coatformer.data.description import DataSet, Sample

RESNET, MOBILENET = "resnet18.tv_in1k", "mobilenetv3_large_100.ra_in1k"
CROP_SIZE = 256


@dataclass(frozen=True)
class Baseline:
    create_model: Callable[[int], nn.Module]
    """From the number of classes."""
    size: int
    """The short side of the input."""
    learning_rate: float
    batch_size: int = 4
    optimizer: str = "AdamW"


def load_timm_weights(model: nn.Module, timm_name: str) -> nn.Module:
    """Load the weights of the same architecture in timm, whose tensors have other names but the same order."""
    source = timm.create_model(timm_name, pretrained=True).state_dict()
    tensors = [tensor for key, tensor in source.items() if not key.endswith("num_batches_tracked")]
    for target, tensor in zip(model.state_dict().values(), tensors, strict=True):
        target.copy_(tensor.squeeze().view_as(target))
    return model


def create_mobilenet_faster_rcnn(class_count: int) -> nn.Module:
    """`fasterrcnn_mobilenet_v3_large_320_fpn`, as torchvision builds it around a pretrained backbone."""
    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=class_count + 1)
    classifier = load_timm_weights(mobilenet_v3_large(norm_layer=FrozenBatchNorm2d), MOBILENET)
    model.backbone = _mobilenet_extractor(classifier, fpn=True, trainable_layers=3)
    return model


def create_slim_faster_rcnn(class_count: int) -> nn.Module:
    """torchvision's `FasterRCNN`, with the strides, head widths, anchor sizes and RoI counts of our n recipe."""
    features = load_timm_weights(mobilenet_v3_large(norm_layer=FrozenBatchNorm2d), MOBILENET).features
    features[:4].requires_grad_(False)  # up to stride 4, as torchvision does by default for a ResNet
    channels = {"3": 24, "6": 40, "12": 112, "15": 160}  # of the last block at each stride
    layers = {name: str(level) for level, name in enumerate(channels)}
    return detection.FasterRCNN(
        BackboneWithFPN(features, layers, list(channels.values()), 48),
        rpn_anchor_generator=AnchorGenerator([(16 << level,) for level in range(5)], [(0.5, 1.0, 2.0)] * 5),
        rpn_pre_nms_top_n_train=300,
        rpn_pre_nms_top_n_test=300,
        rpn_post_nms_top_n_train=400,
        rpn_post_nms_top_n_test=300,
        box_head=TwoMLPHead(48 * 7 * 7, 256),
        box_predictor=FastRCNNPredictor(256, class_count + 1),
        box_batch_size_per_image=160,
    )


def create_smp_factory(architecture: str, encoder: str) -> Callable[[int], nn.Module]:
    def create_model(class_count: int) -> nn.Module:
        import segmentation_models_pytorch as smp

        return smp.create_model(architecture, f"tu-{encoder}", encoder_weights=True, classes=class_count)

    return create_model


DETECTORS = {
    "faster_rcnn": Baseline(create_mobilenet_faster_rcnn, 320, 3e-4, batch_size=2),
    "faster_rcnn_slim": Baseline(create_slim_faster_rcnn, 320, 1e-3, batch_size=2),
}
SEGMENTERS = {
    "unet": Baseline(create_smp_factory("Unet", RESNET), 256, 1e-3, batch_size=2),
    "fpn": Baseline(create_smp_factory("FPN", MOBILENET), 256, 1e-3),
}


def train_model(
    model: nn.Module, compute_loss: Callable[[list[Sample]], Tensor], baseline: Baseline, data: DataSet, budget: Budget
) -> None:
    model.to(memory_format=torch.channels_last).train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    options = {"momentum": 0.9, "weight_decay": 1e-4} if baseline.optimizer == "SGD" else {}
    optimizer = getattr(torch.optim, baseline.optimizer)(parameters, baseline.learning_rate, fused=True, **options)
    for indices in BatchSampler(budget.sample_indices(len(data.train)), baseline.batch_size, drop_last=True):
        budget.set_learning_rate(optimizer)
        optimizer.zero_grad()
        compute_loss([data.train[index] for index in indices]).backward()
        optimizer.step()
    model.eval().requires_grad_(False)


def read_image(path: Path) -> Tensor:
    return v2.functional.to_image(Image.open(path).convert("RGB"))


def train_detector(baseline: Baseline, dataset: DataSet, budget: Budget) -> Detect:
    names, flip = dataset.labels.names, v2.RandomHorizontalFlip()
    model: Any = baseline.create_model(len(names))
    model.transform.min_size, model.roi_heads.score_thresh = (baseline.size,), 0.02

    def load_sample(sample: Sample) -> tuple[Tensor, dict[str, Tensor]]:
        boxes = torch.tensor([annotation["bbox"] for annotation in sample.objects], dtype=torch.float32).view(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        target = {
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=sample.size[::-1]),
            "labels": torch.tensor([names.index(name) + 1 for name in sample.classes], dtype=torch.int64),
        }
        return v2.SanitizeBoundingBoxes()(*flip(read_image(sample.path) / 255, target))

    def compute_loss(samples: list[Sample]) -> Tensor:
        images, targets = zip(*map(load_sample, samples), strict=True)
        return sum(model(images, targets).values())

    def detect(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        output = model([read_image(path) / 255])[0]
        return output["boxes"].numpy(), output["scores"].numpy(), output["labels"].numpy() - 1

    train_model(model, compute_loss, baseline, dataset, budget)
    return detect


def train_segmenter(baseline: Baseline, dataset: DataSet, budget: Budget) -> Segment:
    from segmentation_models_pytorch.losses import DiceLoss

    model, dice = baseline.create_model(len(dataset.labels.names)), DiceLoss("multiclass", ignore_index=IGNORE_INDEX)
    augment = v2.Compose([v2.Resize(baseline.size), v2.RandomCrop(CROP_SIZE), v2.RandomHorizontalFlip()])
    normalize = v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)

    def compute_logits(images: Tensor) -> Tensor:
        return model(normalize(images / 255).contiguous(memory_format=torch.channels_last)).contiguous()

    def compute_loss(samples: list[Sample]) -> Tensor:
        pairs = [augment(read_image(s.path), tv_tensors.Mask(read_class_indices(s, dataset))) for s in samples]
        images, masks = map(torch.stack, zip(*pairs, strict=True))
        logits, masks = compute_logits(images), masks.long()
        return nn.functional.cross_entropy(logits, masks, ignore_index=IGNORE_INDEX) + dice(logits, masks)

    def segment(path: Path) -> np.ndarray:
        image = read_image(path)
        size = [32 * round(side * baseline.size / min(image.shape[1:]) / 32) for side in image.shape[1:]]
        logits = compute_logits(v2.functional.resize(image, size)[None])
        return nn.functional.interpolate(logits, image.shape[1:], mode="bilinear")[0].numpy().argmax(0)

    train_model(model, compute_loss, baseline, dataset, budget)
    return segment
