"""Image classification: the task, its datasets, models and metrics."""

from harness import Component, components, hookimpl

_DATASETS = [
    ("digits", "1,797 handwritten 8x8 digits; no download", "datasets.arrays:digits"),
    ("arrays", "Images and labels in an .npz file", "datasets.arrays:arrays"),
    ("cifar10", "CIFAR-10, from a directory or downloaded", "datasets.cifar:cifar10", "2"),
    ("cifar100", "CIFAR-100, from a directory or downloaded", "datasets.cifar:cifar100", "2"),
    ("mnist", "MNIST, from a directory or downloaded", "datasets.mnist:mnist"),
    ("parquet", "Encoded images and labels in Parquet files", "datasets.parquet:parquet", "2"),
    ("image-folder", "One image directory per class", "datasets.image_folder:image_folder", "3"),
    ("imagenet", "ImageNet-1k or a subset, by WordNet id", "datasets.image_folder:imagenet", "3"),
]


@hookimpl
def harness_tasks() -> list[Component]:
    return components(__name__, ("classification", "One label per image", "task:classification"))


@hookimpl
def harness_datasets() -> list[Component]:
    return components(__name__, *_DATASETS)


@hookimpl
def harness_models() -> list[Component]:
    return components(
        __name__,
        ("small-cnn", "Two convolutions and two linear layers", "models.small:small_cnn"),
        ("cifar-resnet", "He et al.'s ResNet for 32 px images", "models.small:cifar_resnet"),
        ("resnet18", "ResNet-18, ImageNet-pretrained or not", "models.timm:resnet18"),
        ("timm", "Any timm model, by name", "models.timm:timm_model"),
        (
            "transformers",
            "A Hugging Face image classifier",
            "models.transformers:transformers_model",
        ),
        ("robustbench", "A RobustBench model, by name", "models.robustbench:robustbench_model"),
        ("onnx", "A classifier in an ONNX file", "models.onnx.component:onnx_model"),
    )


@hookimpl
def harness_metrics() -> list[Component]:
    return components(__name__, ("accuracy", "Top-1 classification accuracy", "task:accuracy"))
