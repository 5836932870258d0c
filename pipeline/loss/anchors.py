"""The three losses of YOLOv3's anchor head."""

from torch import Tensor

from pipeline.data.batch import Targets
from pipeline.loss import assign
from pipeline.loss.assign import Assignment
from pipeline.loss.losses import GlobalCounts, Loss, Terms
from pipeline.loss.overlap import complete_iou
from pipeline.loss.terms import class_errors, coordinate_errors, objectness_errors, split_fields
from pipeline.model.heads.anchors import Priors, centres_and_sizes


class AnchorLoss(Loss[Priors]):
    """CIoU, with objectness trained toward the IoU so that a score ranks boxes by their quality. Per box."""

    needs_anchors = True

    def assign(self, logits: Tensor, targets: Targets, priors: Priors) -> Assignment:
        return assign.assign_dynamic(logits, targets, priors, self.config.anchor_ratio)

    def terms(self, logits: Tensor, wanted: Assignment, priors: Priors, counts: GlobalCounts) -> Terms:
        box, objectness, classes = split_fields(logits)
        complete, quality = complete_iou(priors.decode(box), wanted.boxes)
        errors = {
            "box": (1 - complete) * wanted.weight,
            "objectness": objectness_errors(objectness, wanted, self.config.negatives, quality.detach()),
            "class": class_errors(classes, wanted),
        }
        weight = assign.BOX_WEIGHT * counts.labels.clamp(min=counts.images)  # Backgrounds alone must not explode.
        return {name: values.sum() / weight for name, values in errors.items()}


class ClassicLoss(Loss[Priors]):
    """The widely copied PyTorch port. On each level it is per prior, but the class term is per positive and class."""

    needs_anchors = True

    def count(self, targets: Targets, priors: Priors) -> Tensor:
        positives = assign.assign_best_per_level(targets, priors, self.config.ignore_iou).positive.sum(0)
        return positives.new_zeros(priors.level_counts.shape).index_add(0, priors.levels, positives)

    def assign(self, logits: Tensor, targets: Targets, priors: Priors) -> Assignment:
        return assign.assign_best_per_level(targets, priors, self.config.ignore_iou)

    def terms(self, logits: Tensor, wanted: Assignment, priors: Priors, counts: GlobalCounts) -> Terms:
        box, objectness, classes = split_fields(logits)
        level_size = counts.images * priors.level_counts[priors.levels]
        level_classes = counts.labels.clamp(min=1)[priors.levels] * classes.shape[-1]
        coordinates = (coordinate_errors(box, wanted, priors) / level_size[:, None]).sum((0, 1))
        return {
            **dict(zip("xywh", coordinates.unbind(), strict=True)),
            "objectness": (objectness_errors(objectness, wanted, self.config.negatives) / level_size).sum(),
            "class": (class_errors(classes, wanted) / level_classes).sum(),
        }


class PaperLoss(Loss[Priors]):
    """The loss whose gradient Darknet's yolo layer writes out by hand. Per image."""

    needs_anchors = True

    def assign(self, logits: Tensor, targets: Targets, priors: Priors) -> Assignment:
        return assign.assign_best_overall(logits, targets, priors, self.config.ignore_iou)

    def terms(self, logits: Tensor, wanted: Assignment, priors: Priors, counts: GlobalCounts) -> Terms:
        box, objectness, classes = split_fields(logits)
        relative_sizes = centres_and_sizes(wanted.boxes)[1] / (priors.slots.strides[0] * priors.slots.shapes[0])
        weight = 2 - relative_sizes.prod(-1, keepdim=True)
        x, y, w, h = (coordinate_errors(box, wanted, priors) * weight).sum((0, 1)).unbind()
        sums = {
            "x": x,
            "y": y,
            "w": w / 2,
            "h": h / 2,
            "objectness": objectness_errors(objectness, wanted, self.config.negatives).sum(),
            "class": class_errors(classes, wanted).sum(),
        }
        return {name: value / counts.images for name, value in sums.items()}
