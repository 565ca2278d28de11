"""Common corruptions (Hendrycks and Dietterich 2019), generated or read from released files."""

from harness import Component, components, hookimpl


@hookimpl
def harness_threat_models() -> list[Component]:
    return components(
        __name__,
        ("corruption", "Generated corruptions; eps is a severity", "norm:corruption"),
        ("released-corruption", "Released corrupted files; eps is a severity", "norm:corruption"),
    )


@hookimpl
def harness_attacks() -> list[Component]:
    return components(
        __name__,
        ("common-corruptions", "ImageNet-C's 15, for any images", "generated:common_corruptions"),
        ("cifar10-c", "The released CIFAR-10-C files", "released:cifar10_c"),
        ("imagenet-c", "The released ImageNet-C files", "released:imagenet_c"),
    )
