# Runs anywhere: the digits ship with scikit-learn, the streets are rendered, and the models are
# trained here.
name: example
datasets:
  - {use: digits, limit: 200}
  - {use: street-scenes, test: 8, train: 60}
models:
  - {use: small-cnn, only: {dataset: digits}}
  - use: small-stereo
    only: {dataset: street-scenes}
    train: {epochs: 6, batch_size: 4, lr: 1e-2, schedule: cosine}
train: {epochs: 10, batch_size: 64, lr: 1e-2, schedule: cosine}
defenses:
  - {use: none, only: &stereo {dataset: street-scenes}}
  - {use: standard, only: &digits {dataset: digits}}
  - {use: adversarial-training, attack: {use: pgd, eps: 0.15, steps: 3}, only: *digits}
attacks:
  - {use: pgd, eps: &budgets [0.05, 0.1], only: *digits}
  - {use: auto, eps: *budgets, only: *digits}
  - {use: pgd, eps: 2/255, steps: 10, only: *stereo}
metrics:
  - {use: accuracy, only: *digits}
  - {use: epe, only: *stereo}
  - {use: d1, only: *stereo}
  - latency
