"""The training loop: optimizer, schedule, validation and a checkpoint after each epoch."""

import time
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from harness.acceleration.search_passes import EAGER_PASS, create_tf32_pass
from harness.acceleration.training_layers import use_training_layers
from harness.data.batching import Batch
from harness.errors import Violation
from harness.models.modes import freeze_statistics
from harness.tasks.task import Task
from harness.training.precision import bind_loss, use_autocast, uses_bfloat16
from harness.training.recipe import Recipe
from harness.utils.files import replace_atomically
from harness.utils.rng import derive_seed, seed_globals

_STEPS_BETWEEN_CHECKS = 20  # reading the loss makes the host wait for a GPU

Loss = Callable[[nn.Module, Batch], Tensor]


@dataclass(frozen=True)
class TrainingLoop:
    model: nn.Module
    task: Task
    recipe: Recipe
    seed: int
    loss: Loss
    batches: Callable[[int], Iterator[Batch]]
    validation_batches: Callable[[], Iterator[Batch]]
    sample_count: int
    advance_progress: Callable[[int], None]
    set_eps_scale: Callable[[float], None]

    def run(self, probe: Batch, checkpoint: Path) -> dict[str, Any]:
        """Train, from the checkpoint if there is one, and return the history."""
        is_bfloat16 = uses_bfloat16(self.model, self.task, self.recipe, probe)
        device, allows_tf32 = probe.inputs.device, self.recipe.precision != "float32"
        with (
            use_training_layers(self.model, bind_loss(self.task, probe), probe.inputs),
            (create_tf32_pass(device) if allows_tf32 else EAGER_PASS).use_precision(),
        ):
            optimizer = self._create_optimizer()
            epochs: list[dict[str, float]] = []
            best_state: dict[str, Tensor] = {}
            if saved := _read_checkpoint(checkpoint):
                self.model.load_state_dict(saved["model"])
                optimizer.load_state_dict(saved["optimizer"])
                epochs, best_state = saved["epochs"], saved["best"]
            self.advance_progress(len(epochs) * self.sample_count)
            for epoch_index in range(len(epochs), self.recipe.epochs):
                start_time = time.perf_counter()
                epoch = {"loss": self._train_epoch(optimizer, epoch_index, is_bfloat16)}
                if self.recipe.validation:
                    epoch["validation"] = self._compute_validation_loss()
                    if all(epoch["validation"] < past["validation"] for past in epochs):
                        best_state = copy_state_dict(self.model)
                epochs.append(epoch | {"seconds": time.perf_counter() - start_time})
                state = {"model": self.model.state_dict(), "optimizer": optimizer.state_dict()}
                with replace_atomically(checkpoint) as temporary_path:
                    torch.save(state | {"epochs": epochs, "best": best_state}, temporary_path)
        if best_state:
            self.model.load_state_dict(best_state)
        seconds = sum(epoch["seconds"] for epoch in epochs)
        precision = "bfloat16" if is_bfloat16 else "float32"
        return {"epochs": epochs, "seconds": seconds, "precision": precision}

    def _train_epoch(self, optimizer: Optimizer, epoch_index: int, is_bfloat16: bool) -> float:
        recipe = self.recipe
        seed_globals(derive_seed(f"{self.seed}/epoch/{epoch_index}"))  # identical after a resume
        self.model.train()
        if recipe.freeze_batch_norm:
            freeze_statistics(self.model)
        loss_sum, trained_count = torch.zeros(()), 0
        for step, batch in enumerate(self.batches(epoch_index)):
            fraction = (epoch_index + trained_count / self.sample_count) / recipe.epochs
            optimizer.param_groups[0]["lr"] = recipe.compute_lr(fraction)
            self.set_eps_scale(recipe.compute_eps_scale(fraction))
            with use_autocast(batch.inputs.device, is_bfloat16):
                loss = self.loss(self.model, batch).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss_sum = loss_sum + loss.detach().float() * len(batch.ids)
            trained_count += len(batch.ids)
            self.advance_progress(len(batch.ids))
            if step % _STEPS_BETWEEN_CHECKS == 0 and not loss_sum.isfinite():
                break
        self.set_eps_scale(1)  # validation losses must be comparable between epochs
        # Divergence in the last step appears only in the weights.
        is_loss_finite = loss_sum.isfinite()
        if not (is_loss_finite and all(p.isfinite().all() for p in self.model.parameters())):
            cause = "the weights became NaN" if is_loss_finite else f"the loss became {loss_sum:g}"
            raise Violation(f"training failed: {cause} in epoch {epoch_index + 1}; try a lower lr")
        return float(loss_sum) / trained_count

    def _compute_validation_loss(self) -> float:
        self.model.eval()
        batches = self.validation_batches()
        losses = [self.loss(self.model, batch).detach().reshape(-1) for batch in batches]
        return float(torch.cat(losses).mean().nan_to_num(torch.inf))

    def _create_optimizer(self) -> Optimizer:
        recipe = self.recipe
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        if not parameters:
            raise Violation("the model has no weights to train; are they all frozen?")
        options: dict[str, Any] = {"lr": recipe.lr, "weight_decay": recipe.weight_decay}
        if recipe.optimizer == "sgd":
            return SGD(parameters, momentum=recipe.momentum, fused=True, **options)
        return (AdamW if recipe.optimizer == "adamw" else Adam)(parameters, fused=True, **options)


def _read_checkpoint(path: Path) -> dict[str, Any] | None:
    """Return None if `path` is missing or corrupt, so that training restarts."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify the CRCs
            is_intact = archive.testzip() is None
    except (OSError, zipfile.BadZipFile):
        return None
    return torch.load(path, map_location="cpu", weights_only=True) if is_intact else None


def copy_state_dict(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict()
    return {key: value.clone(memory_format=torch.contiguous_format) for key, value in state.items()}
