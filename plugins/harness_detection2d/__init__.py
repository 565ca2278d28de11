"""2D object detection: the task, COCO datasets, detectors and COCO's metrics."""

from harness import Component, components, hookimpl


@hookimpl
def harness_tasks() -> list[Component]:
    return components(__name__, ("detection2d", "2D boxes in one image", "task:detection2d"))


@hookimpl
def harness_datasets() -> list[Component]:
    return components(__name__, ("coco", "COCO, or any boxes in its JSON format", "coco:coco"))


@hookimpl
def harness_models() -> list[Component]:
    return components(
        __name__,
        (
            "torchvision-detector",
            "torchvision's Faster R-CNN, RetinaNet, FCOS or SSD",
            "models.torchvision:torchvision_detector",
        ),
        (
            "transformers-detector",
            "A Hugging Face object detector, such as DETR",
            "models.transformers:transformers_detector",
        ),
    )


@hookimpl
def harness_metrics() -> list[Component]:
    return components(
        __name__,
        ("coco-ap", "COCO's average precision of 2D boxes", "metrics:coco_ap"),
        ("coco-ar", "COCO's average recall of 2D boxes", "metrics:coco_ar"),
        ("missed-objects", "False negatives per image", "metrics:missed_objects"),
        ("false-detections", "False positives per image", "metrics:false_detections"),
    )
