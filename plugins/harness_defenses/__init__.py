"""Task-independent defenses."""

from harness import Component, components, hookimpl

_DEFENSES = [
    ("none", "No defense", "composition:none"),
    ("chain", "Several defenses in sequence", "composition:chain"),
    ("standard", "Standard training, the baseline", "augmentation:standard"),
    ("randaugment", "Training with torchvision's RandAugment", "augmentation:randaugment"),
    ("autoaugment", "Training with torchvision's AutoAugment", "augmentation:autoaugment"),
    (
        "adversarial-training",
        "Training on adversarial examples from any attack",
        "adversarial_training:adversarial_training",
    ),
    ("n-fgsm", "One-step adversarial training with noise", "adversarial_training:n_fgsm"),
    ("trades", "KL-regularized robust training (Zhang et al. 2019)", "adversarial_training:trades"),
    ("jpeg", "JPEG compression of the input", "preprocessing:jpeg"),
    ("bit-depth", "Bit-depth reduction of the input", "preprocessing:bit_depth"),
    ("resize-pad", "Random downscaling and padding of the input", "preprocessing:resize_pad"),
    ("gaussian-noise", "Gaussian noise added to the input", "preprocessing:gaussian_noise"),
]


@hookimpl
def harness_defenses() -> list[Component]:
    return components(__name__, *_DEFENSES)
