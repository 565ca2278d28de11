# Trains a small network on handwritten digits, twice, and attacks both. Nothing is downloaded.
# `harness list` shows what else there is, and `harness list attacks pgd` one entry's options.
datasets:
  - digits
  # - {use: image-folder, root: my-images}
models:
  - small-cnn
  # - {use: nets.py:build, weights: mine.pt}    # any function that returns an nn.Module
train: {epochs: 15, batch_size: 32, lr: 3e-3, schedule: cosine}
defenses:
  - standard
  - {use: adversarial-training, attack: {use: pgd, eps: 0.1, steps: 3}}
attacks:
  - {use: auto, eps: [0.05, 0.1]}    # L-infinity budgets, for pixels in [0, 1]
metrics: [accuracy, latency]
