from torch import Tensor

from harness import Target, attack, magnitude, project


@attack(pooled=True, uses_gradients=False, usual_steps=0, norms=["*"])
def uniform_noise(target: Target, inputs: Tensor, eps: Tensor, *, norm: str) -> Tensor:
    """Random baseline: uniform noise scaled to the norm eps. It does not query the model."""
    if norm not in ("linf", "l2"):
        return target.random_start(inputs, eps, norm)
    noise = 2 * target.noise(inputs, "uniform") - 1
    return project(inputs + noise * (eps / magnitude(noise, norm)), inputs, eps, norm)
