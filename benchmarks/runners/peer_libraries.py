"""Baselines that use other libraries. Loading the model and the images is not timed."""

import time

import torch
from core_access import load_for_attack, load_for_training
from entry_point import run_function
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision import transforms

PATCH_STEPS = 20
FOOLBOX_ATTACKS = {
    "fgsm": "FastGradientAttack",
    "pgd": "ProjectedGradientDescentAttack",
    "bim": "BasicIterativeAttack",
    "uniform-noise": "AdditiveUniformNoiseAttack",
    "deepfool": "DeepFoolAttack",
}


def _time_attacks(batches, specs, run_attack):
    """`run_attack(name, norm, eps_values, images, labels)` returns an (eps, N) robustness mask."""
    cells, worst, robust_by_norm = {}, {}, {}
    start = time.perf_counter()
    for spec in specs:
        name, norm = spec.spec.label, spec.threat_model.norm
        masks = [run_attack(name, norm, spec.budgets, *batch) for batch in batches]
        robust = torch.cat(masks, 1).double()
        robust_by_norm[norm] = robust.cummin(0).values * robust_by_norm.get(norm, 1)
        for eps, cell, worst_case in zip(spec.budgets, robust, robust_by_norm[norm], strict=True):
            cells[f"{name} {norm} {eps:g}"] = float(cell.mean())
            worst[f"worst-case {norm} {eps:g}"] = float(worst_case.mean())
    return {"seconds": time.perf_counter() - start, "accuracy": cells, "worst": worst}


def time_foolbox(grid):
    import foolbox

    model, batches, specs = load_for_attack(grid)
    wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device="cpu")

    def run_attack(name, norm, eps_values, images, labels):
        attack = getattr(foolbox.attacks, norm.capitalize() + FOOLBOX_ATTACKS[name])()
        return ~attack(wrapped, images, labels, epsilons=eps_values)[2]

    return _time_attacks(batches, specs, run_attack)


def time_torchattacks(grid):
    import torchattacks

    model, batches, specs = load_for_attack(grid)

    def run_attack(name, norm, eps_values, images, labels):
        assert (name, norm) == ("pgd", "linf")
        results = [torchattacks.PGD(model, eps, eps / 30, 40)(images, labels) for eps in eps_values]
        with torch.no_grad():
            return torch.stack([model(perturbed).argmax(1) == labels for perturbed in results])

    return _time_attacks(batches, specs, run_attack)


def time_autoattack(grid):
    from pyautoattack import AutoAttack

    model, batches, specs = load_for_attack(grid)

    def find_robust(norm, eps, images, labels):
        attack = AutoAttack(model, norm=norm.capitalize(), eps=eps, seed=0, device="cpu")
        perturbed, _ = attack.run_standard_evaluation(images, labels, batch_size=len(labels))
        with torch.no_grad():
            return model(perturbed).argmax(1) == labels

    def run_attack(name, norm, eps_values, images, labels):
        return torch.stack([find_robust(norm, eps, images, labels) for eps in eps_values])

    return _time_attacks(batches, specs, run_attack)


def time_exhaustive_patches(grid):
    """PGD on the margin in a square at every location, until one of them succeeds."""
    model, batches, specs = load_for_attack(grid)
    model.requires_grad_(False)

    def compute_margins(images, label):
        logits = model(images)
        return logits.index_fill(1, label[None], -torch.inf).amax(1) - logits[:, label]

    def is_robust(image, label, side):
        starts = torch.arange(image.shape[-1] - side + 1)[:, None]
        ranges = (starts <= (pixels := torch.arange(image.shape[-1]))) & (pixels < starts + side)
        masks = (ranges[:, None, :, None] & ranges[None, :, None]).flatten(0, 1)[:, None]
        patched = image.expand(len(masks), -1, -1, -1)
        for step in range(PATCH_STEPS + 1):
            margins = compute_margins(patched := patched.detach().requires_grad_(), label)
            if margins.max() > 0:
                return False
            [gradient] = torch.autograd.grad(margins.sum(), patched)
            patched = (patched + 0.8**step * gradient.sign() * masks).clamp(0, 1)
        return True

    def run_attack(name, norm, eps_values, images, labels):
        sides = [round((eps * images.shape[-2:].numel()) ** 0.5) for eps in eps_values]
        pairs = list(zip(images, labels, strict=True))
        return torch.tensor([[is_robust(*pair, side) for pair in pairs] for side in sides])

    return _time_attacks(batches, specs, run_attack)


def time_training(grid):
    """A typical script: torchvision's transforms, a DataLoader, eager float32 and default Adam."""
    import torchattacks

    model, recipe, samples, test_batches = load_for_training(grid)
    [defense] = grid["defenses"]
    policy = {
        "randaugment": [transforms.RandAugment()],
        "autoaugment": [transforms.AutoAugment(transforms.AutoAugmentPolicy.CIFAR10)],
    }.get(defense, [])
    transform = transforms.Compose([transforms.ToPILImage(), *policy, transforms.ToTensor()])

    def compute_loss(images, labels):
        if defense == "adversarial-training":
            images = torchattacks.PGD(model, 8 / 255, 2 / 255, 10)(images, labels)
        if defense != "trades":
            return F.cross_entropy(model(images), labels)
        perturbed = torchattacks.TPGD(model, 8 / 255, 2 / 255, 10)(images)
        clean, attacked = (model(x).log_softmax(1) for x in (images, perturbed))
        divergence = F.kl_div(attacked, clean, reduction="batchmean", log_target=True)
        return F.nll_loss(clean, labels) + 6 * divergence

    class Images(torch.utils.data.Dataset):
        def __len__(self):
            return len(samples)

        def __getitem__(self, index):
            return transform(samples[index].inputs), samples[index].truth

    # No worker processes: on two cores they would only compete with the model.
    loader = DataLoader(Images(), recipe.batch_size, shuffle=True)
    optimizer = torch.optim.Adam(model.train().parameters(), recipe.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, recipe.epochs * len(loader))
    start = time.perf_counter()
    for _ in range(recipe.epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            compute_loss(images, labels).backward()
            optimizer.step()
            schedule.step()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        correct = torch.cat([model.eval()(b.inputs).argmax(1) == b.truth for b in test_batches])
    return {"seconds": seconds, "accuracy": float(correct.double().mean())}


if __name__ == "__main__":
    run_function(globals())
