"""Speed on a CUDA device, without downloads: the networks have random weights.

Their batch norm statistics are those of the images, the labels are their predictions, and eps is
where about half of the samples are robust. Both sides run in this process, after a warm-up. The
image counts follow from a timed gradient, so that the duration depends little on the device.
"""

import copy
import time

import pandas as pd
import pytest
import timm
import torch
from torch.nn import functional as F

import harness

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
DEVICE, SIDE, BATCH_SIZE = "cuda", 224, 128
# The peer's planned seconds, and its gradients per image; a forward pass counts as half of one.
PGD_WORK, AUTOATTACK_WORK = (40, 40), (60, 2500)
MIN_IMAGES, MAX_IMAGES, TRAINING_IMAGES = 16, 4096, 12_800


def measure_call(function):
    torch.get_device_module(DEVICE).synchronize()
    start = time.perf_counter()
    result = function()
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - start, result


def create_images(count, side):
    coarse = torch.rand(count, 3, 7, 7, generator=torch.Generator().manual_seed(0))
    return (F.interpolate(coarse, side, mode="bilinear") * 255).byte()


@torch.no_grad()
def predict_labels(model, images):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return torch.cat([model(batch).argmax(1) for batch in images.split(BATCH_SIZE)])


def compute_image_count(model, seconds, gradient_count):
    """Return the number of images on which `gradient_count` gradients each take about `seconds`."""
    images = create_images(BATCH_SIZE, SIDE).to(DEVICE).div(255).requires_grad_()
    batch_seconds = min(measure_call(lambda: model(images).sum().backward())[0] for _ in range(3))
    count = round(seconds / gradient_count / batch_seconds * BATCH_SIZE)
    return min(max(count, MIN_IMAGES), MAX_IMAGES)


def create_problem(name, work):
    """Return the model, the images on the device, their labels, and eps."""
    import torchattacks

    torch.manual_seed(0)
    model = timm.create_model(name).to(DEVICE).requires_grad_(False).eval()
    images = create_images(compute_image_count(model, *work), SIDE).to(DEVICE) / 255
    torch.optim.swa_utils.update_bn([images[:BATCH_SIZE]], model)
    labels, (low, high) = predict_labels(model.eval(), images), (1e-5, 0.1)
    batch = images[:BATCH_SIZE], labels[:BATCH_SIZE]
    for _ in range(8):
        eps = (low * high) ** 0.5
        perturbed = torchattacks.BIM(model, eps, eps / 2, 4)(*batch)
        is_small = (predict_labels(model, perturbed) == batch[1]).float().mean() > 0.5
        low, high = (eps, high) if is_small else (low, eps)
    return model, images, labels, eps


def time_grid(model, images, labels, entry, directory):
    pixels = (images * 255).round_().byte().cpu()
    grid = {
        "datasets": [{"use": (pixels, labels.cpu()), "task": "classification"}],
        "models": [{"use": model}],
        "attacks": [entry],
    }
    seconds, rows = measure_call(
        lambda: harness.run(grid, out=directory, device=DEVICE, quiet=True, debug=True)
    )
    return seconds, rows.set_index("attack")["value"][entry["use"]]


@pytest.mark.parametrize("name", ["resnet50", "vit_small_patch16_224"])
def test_pgd(compare_times, record_row, tmp_path, name):
    import torchattacks

    model, images, labels, eps = create_problem(name, PGD_WORK)
    attack = torchattacks.PGD(model, eps, eps / 30, 40)
    batches = zip(images.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True)
    peer, predictions = measure_call(
        lambda: torch.cat([predict_labels(model, attack(*batch)) for batch in batches])
    )
    accuracies = {"torchattacks": float((predictions == labels).float().mean())}
    call, result = measure_call(lambda: harness.run_attack(model, images, labels, "pgd", eps))
    accuracies["run_attack"] = float(1 - result.success_rate.mean())
    run, accuracies["run"] = time_grid(model, images, labels, {"use": "pgd", "eps": eps}, tmp_path)
    record_row("accuracy", what=f"`pgd`, {name}", images=len(labels), eps=eps, **accuracies)
    compare_times(f"`pgd` by `run_attack`, {name}", call, "torchattacks", peer)
    compare_times(f"`pgd`, {name}", run, "torchattacks", peer)
    assert max(accuracies.values()) <= accuracies["torchattacks"] + 0.01


def test_auto(compare_times, record_row, tmp_path):
    from pyautoattack import AutoAttack

    model, images, labels, eps = create_problem("resnet50", AUTOATTACK_WORK)
    ours, accuracy = time_grid(model, images, labels, {"use": "auto", "eps": eps}, tmp_path)
    attack = AutoAttack(model, eps=eps, seed=0, device=DEVICE)
    peer, (perturbed, _) = measure_call(
        lambda: attack.run_standard_evaluation(images, labels, batch_size=BATCH_SIZE)
    )
    expected = float((predict_labels(model, perturbed) == labels).float().mean())
    accuracies = {"run": accuracy, "autoattack": expected}
    record_row("accuracy", what="`auto`, resnet50", images=len(labels), eps=eps, **accuracies)
    compare_times("`auto`, resnet50", ours, "AutoAttack", peer)
    assert accuracy <= expected + 0.01


def test_adversarial_training(compare_times, tmp_path, monkeypatch):
    import torchattacks

    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path))
    images, labels = create_images(TRAINING_IMAGES, 32), torch.arange(TRAINING_IMAGES) % 10
    model = timm.create_model("resnet18", num_classes=10)
    ids = list(map(str, range(len(labels))))
    split = harness.Split(ids, lambda index: harness.Sample(images[index], int(labels[index])))
    grid = {
        "datasets": [{"use": harness.Dataset("classification", split, lambda: split), "limit": 8}],
        "models": [{"use": copy.deepcopy(model)}],
        "defenses": ["adversarial-training"],
        "train": {"epochs": 2, "batch_size": BATCH_SIZE},
    }
    harness.run(grid, out=tmp_path / "out", device=DEVICE, quiet=True, debug=True)
    ours = pd.read_csv(tmp_path / "out/training.csv").dropna(subset="epoch")["seconds"].mean()
    optimizer = torch.optim.Adam(model.to(DEVICE).parameters())
    attack = torchattacks.PGD(model, 8 / 255, 2 / 255, 10)

    def train_epoch():
        for rows in torch.randperm(len(labels)).split(BATCH_SIZE):
            batch = images[rows].to(DEVICE) / 255, labels[rows].to(DEVICE)
            optimizer.zero_grad()
            F.cross_entropy(model(attack(*batch)), batch[1]).backward()
            optimizer.step()

    peer = sum(measure_call(train_epoch)[0] for _ in range(2)) / 2
    compare_times("An epoch of `adversarial-training`, resnet18", ours, "script", peer)
