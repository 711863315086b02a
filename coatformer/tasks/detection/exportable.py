"""A Mask R-CNN or Cascade Mask R-CNN in a form that ONNX can hold."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import roi_align

from .suppression import suppress_boxes


class ExportableDetector(nn.Module):
    """mmdet's prediction for one image, on its own layers, with no branch that depends on the data.

    Gives boxes (n, 4), scores (n), labels (n) and, with a mask head, masks (n, 28, 28), best first. If any layer gives
    a value that is not finite, n is at least 1 and every score is NaN.
    """

    score_threshold: Tensor

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.backbone, self.neck, self.rpn, self.cfg = model.backbone, model.neck, model.rpn_head, model.test_cfg
        head = model.roi_head
        self.box_stages = _create_stages(head.bbox_roi_extractor, head.bbox_head)
        self.mask_stages = _create_stages(head.mask_roi_extractor, head.mask_head) if head.with_mask else []
        self.pad_value = model.data_preprocessor.pad_value
        self.register_buffer("score_threshold", torch.tensor([float(self.cfg.rcnn.score_thr)]))

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        feature_maps, image_size = self.neck(self.backbone(image)), _find_unpadded_size(image, self.pad_value)
        checked_tensors = [
            image,
            *feature_maps,
        ]  # the steps add their layers' outputs, before a comparison can drop a NaN
        boxes, scores, labels = self._detect_objects(
            feature_maps, self._propose_boxes(feature_maps, image_size, checked_tensors), image_size, checked_tensors
        )
        masks = [self._predict_masks(feature_maps, boxes, labels, checked_tensors)] if self.mask_stages else []
        finite = torch.stack([values.sum() for values in checked_tensors]).sum().abs() < torch.inf
        (rows,) = torch.where(_is_not_padding_row(scores) | ~finite)
        return tuple(values[rows] for values in (boxes, scores.where(finite, torch.nan), labels, *masks))

    def _propose_boxes(
        self, feature_maps: Sequence[Tensor], image_size: Tensor, checked_tensors: list[Tensor]
    ) -> Tensor:
        cfg, levels = self.cfg.rpn, []
        for level, (logits, deltas) in enumerate(zip(*self.rpn(feature_maps), strict=True)):
            checked_tensors += [logits, deltas]
            anchors = self.rpn.prior_generator.single_level_grid_priors(logits.shape[2:], level, device=logits.device)
            logits = logits.permute(0, 2, 3, 1).reshape(-1, self.rpn.cls_out_channels)
            # Not `sigmoid`: ONNX Runtime's rounds to steps of 1e-7, and the ties would reorder weak proposals.
            scores = _zero_non_finite(
                (1 / (1 + (-logits).exp()) if self.rpn.use_sigmoid_cls else logits.softmax(1))[:, 0]
            )
            scores, best = _select_best(scores, cfg.get("nms_pre", 0))
            deltas = deltas.permute(0, 2, 3, 1).reshape(-1, 4)
            levels.append((anchors[best], deltas[best], scores, torch.full_like(scores, level)))
        anchors, deltas, scores, groups = map(torch.cat, zip(*levels, strict=True))
        boxes = _decode_boxes(self.rpn.bbox_coder, anchors, deltas, image_size)
        large = (boxes[:, 2:] - boxes[:, :2]).amin(1) > cfg.get("min_bbox_size", -1)
        return boxes[suppress_boxes(boxes, scores.where(large, -2), groups, torch.tensor(-1.0), cfg)]

    def _detect_objects(
        self, feature_maps: Sequence[Tensor], boxes: Tensor, image_size: Tensor, checked_tensors: list[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each stage but the last moves a box as its best class says. The last gives one box for each class."""
        stage_logits = []
        for stage in self.box_stages:
            (logits, deltas), head = stage(feature_maps, boxes), stage.head
            checked_tensors += [logits, deltas]
            stage_logits.append(logits)
            boxes = _decode_boxes(head.bbox_coder, boxes, deltas, image_size).unflatten(1, (-1, 4))
            if stage is not self.box_stages[-1]:
                boxes = _select_class(boxes, logits[:, :-1].argmax(1))
        scores = _zero_non_finite(torch.stack(stage_logits).mean(0).softmax(1)[:, :-1])
        scores = scores.where(_is_not_padding_row(scores)[:, None], -torch.inf).flatten()
        boxes = boxes.expand(-1, head.num_classes, -1).flatten(0, 1)
        labels = torch.arange(scores.shape[0]) % head.num_classes
        keep_indices = suppress_boxes(boxes, scores, labels, self.score_threshold, self.cfg.rcnn)
        return boxes[keep_indices], scores[keep_indices], labels[keep_indices]

    def _predict_masks(
        self, feature_maps: Sequence[Tensor], boxes: Tensor, labels: Tensor, checked_tensors: list[Tensor]
    ) -> Tensor:
        logits = torch.stack([_select_class(stage(feature_maps, boxes), labels) for stage in self.mask_stages])
        checked_tensors.append(logits)
        return logits.sigmoid().mean(0)


class _Stage(nn.Module):
    """A head, on the features of each box from the level that suits its size."""

    def __init__(self, extractor: Any, head: Any) -> None:
        super().__init__()
        self.extractor, self.head = extractor, head

    def forward(self, feature_maps: Sequence[Tensor], boxes: Tensor) -> Any:
        rois = torch.cat([torch.zeros_like(boxes[:, :1]), boxes], 1)
        levels = self.extractor.map_roi_levels(rois, self.extractor.num_inputs)
        features: list[Tensor] = []
        order: list[Tensor] = []
        for level, layer in enumerate(self.extractor.roi_layers):
            order += torch.where(levels == level)
            sampling = layer.output_size, layer.spatial_scale, layer.sampling_ratio, layer.aligned
            features.append(roi_align(feature_maps[level], rois[order[-1]], *sampling))
        inverse_order = torch.zeros_like(levels).scatter(
            0, torch.cat(order), torch.arange(sum(i.shape[0] for i in order))
        )
        return self.head(torch.cat(features)[inverse_order])


def _select_best(scores: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Return the `limit` best scores and their indices, or all without a limit.

    Too few scores are padded with -2, which NMS discards. So k is a constant, whatever the input's size.
    """
    if limit <= 0:
        return scores, torch.arange(scores.shape[0])
    scores, indices = torch.cat([scores, scores.new_full([limit], -2)]).topk(limit)
    return scores, indices.where(scores >= 0, 0)


def _create_stages(extractors: Any, heads: Any) -> Any:
    pairs = zip(extractors, heads, strict=True) if isinstance(heads, nn.ModuleList) else [(extractors, heads)]
    return nn.ModuleList(_Stage(*pair) for pair in pairs)


def _find_unpadded_size(image: Tensor, pad_value: float) -> Tensor:
    """(width, height) without the last columns and rows that hold only padding. mmdet clips boxes to that."""
    used = (image[0] != pad_value).float().amax(0)
    return torch.stack([(line * torch.arange(1, line.shape[0] + 1)).amax(0) for line in (used.amax(0), used.amax(1))])


def _decode_boxes(coder: Any, boxes: Tensor, deltas: Tensor, image_size: Tensor) -> Tensor:
    """(n, 4) boxes moved by (n, 4k) deltas."""
    from mmdet.models.task_modules.coders.delta_xywh_bbox_coder import delta2bbox

    clamp = {"add_ctr_clamp": coder.add_ctr_clamp, "ctr_clamp": coder.ctr_clamp}
    decoded = _zero_non_finite(delta2bbox(boxes, deltas, coder.means, coder.stds, **clamp))
    return decoded.clamp(min=0).minimum(image_size.repeat(decoded.shape[1] // 2)) if coder.clip_border else decoded


def _zero_non_finite(values: Tensor) -> Tensor:
    """Sorting and RoIAlign are undefined on NaN. `nan_to_num` takes three times as many operators."""
    return values.where(values.abs() < torch.inf, 0)


def _select_class(values: Tensor, labels: Tensor) -> Tensor:
    """From (n, classes, ...), each row's own class. A class-agnostic head has only one."""
    rows, classes = values.shape[:2]
    return values[:, 0] if classes == 1 else values.flatten(0, 1)[torch.arange(rows) * classes + labels]


def _is_not_padding_row(rows: Tensor) -> Tensor:
    """False for the last row, which `suppress_boxes` adds."""
    return torch.arange(rows.shape[0]) < rows.shape[0] - 1
