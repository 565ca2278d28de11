"""A typical evaluation script that uses the peer libraries. It does not import the harness.

Usage: python baseline_script.py GRID_AS_JSON, for a timm model on an ImageNet directory. It times
what `harness.run` does: loading the model, reading the images, clean accuracy and each eps.
"""

import json
import sys
import time
from importlib import import_module

import timm
import torch
from timm.data import ImageNetInfo
from torch import nn
from torch.nn import functional as F
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

BATCH_SIZE, EOT_SAMPLES, EVALUATION_REPEATS = 16, 10, 20
RANDOM_DEFENSES = "gaussian-noise", "resize-pad"
LIBRARIES = {"uniform-noise": "foolbox", "deepfool": "foolbox", "fmn": "foolbox"}
LIBRARIES |= dict.fromkeys(("apgd", "square", "auto"), "pyautoattack")


def run_attack(library, entry, model, images, labels, eot_samples):
    """Yield the perturbed images for each eps, with the harness's default attack settings."""
    name, eps_values = entry["use"], entry["eps"]
    if library.__name__ == "foolbox":
        class_names = {"uniform-noise": "LinfAdditiveUniformNoise", "deepfool": "LinfDeepFool"}
        attack = getattr(library.attacks, f"{class_names.get(name, 'LInfFMN')}Attack")()
        wrapped = library.PyTorchModel(model, (0, 1), "cpu")
        # `run` skips Foolbox's success check, which the caller would repeat.
        minimal = None if name == "uniform-noise" else attack.run(wrapped, images, labels)
        for eps in eps_values:
            perturbed = (
                attack.run(wrapped, images, labels, epsilon=eps) if minimal is None else minimal
            )
            yield attack.distance.clip_perturbation(images, perturbed, eps)
        return
    for eps in eps_values:
        options = {"eps": eps, "device": "cpu", "seed": 0}
        if name == "auto":
            yield library.AutoAttack(model, **options).run_standard_evaluation(images, labels)[0]
        elif name == "apgd":
            yield library.autopgd_base.APGDAttack(model, **options).perturb(images, labels)
        elif name == "square":
            attack = library.square.SquareAttack(model, n_queries=entry["queries"], **options)
            yield attack.perturb(images, labels)
        elif name == "fgsm":
            yield library.FGSM(model, eps)(images, labels)
        elif name == "bim":
            yield library.BIM(model, eps, eps / 5, 10)(images, labels)
        else:
            steps = entry.get("steps", 40)
            attack_class, arguments = (
                (library.EOTPGD, [eot_samples]) if eot_samples > 1 else (library.PGD, [])
            )
            yield attack_class(model, eps, eps * 4 / 3 / steps, steps, *arguments)(images, labels)


class DefendedModel(nn.Module):
    def __init__(self, network, defense):
        super().__init__()
        config = network.pretrained_cfg
        self.network, self.normalize = network, v2.Normalize(config["mean"], config["std"])
        self.defense = defense
        for module in network.modules() if defense == "smooth-activations" else ():
            for name, child in module.named_children():
                if isinstance(child, nn.ReLU):
                    setattr(module, name, nn.Softplus(10))

    def forward(self, images):
        if self.defense == "jpeg":
            compressed = v2.functional.jpeg((images.detach() * 255).round().byte(), 75) / 255
            images = images + (compressed - images).detach()
        elif self.defense == "bit-depth":
            images = images + ((images * 15).round() / 15 - images).detach()
        elif self.defense == "gaussian-noise":
            images = v2.functional.gaussian_noise(images, sigma=0.05)
        elif self.defense == "resize-pad":
            side = images.shape[-1]
            padding = int(torch.randint(side // 10, ()))
            left, top = torch.randint(padding + 1, (2,)).tolist()
            shrunk = F.interpolate(images, side - padding, mode="bilinear")
            images = F.pad(shrunk, (left, padding - left, top, padding - top))
        return self.network(self.normalize(images))


def evaluate_grid(grid):
    [data], [entry], [defense] = grid["datasets"], grid["attacks"], grid["defenses"]
    library = import_module(LIBRARIES.get(entry["use"], "torchattacks"))
    start = time.perf_counter()
    network = timm.create_model(grid["models"][0]["name"], pretrained=True)
    model = DefendedModel(network, defense).eval().requires_grad_(False)
    cropping = v2.Resize(235, v2.InterpolationMode.BICUBIC), v2.CenterCrop(224), v2.PILToTensor()
    dataset, classes = (
        ImageFolder(data["root"], v2.Compose(cropping)),
        ImageNetInfo().label_names(),
    )
    dataset.target_transform = lambda label: classes.index(dataset.classes[label])
    eot_samples, repeats = (
        (EOT_SAMPLES, EVALUATION_REPEATS) if defense in RANDOM_DEFENSES else (1, 1)
    )
    correct = torch.zeros(1 + len(entry["eps"]))
    for pixels, labels in torch.utils.data.DataLoader(dataset, BATCH_SIZE):
        images = pixels.contiguous() / 255
        all_inputs = [images, *run_attack(library, entry, model, images, labels, eot_samples)]
        with torch.no_grad():
            for row, inputs in enumerate(all_inputs):
                correct[row] += sum(
                    (model(inputs).argmax(1) == labels).sum() for _ in range(repeats)
                )
    accuracy = float(correct[1:].mean()) / repeats / len(dataset)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "accuracy": accuracy, "library": library.__name__}


if __name__ == "__main__":
    torch.manual_seed(0)
    print(json.dumps(evaluate_grid(json.loads(sys.argv[1]))))
