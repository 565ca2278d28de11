# `out` and `cache` are what commit c887fcc wrote for this grid. Do not change it.
datasets: [{use: digits, limit: 20, pictures: false}]
models: [../net.py:templates]
train: {epochs: 1, batch_size: 8, limit: 32}
defenses:
  - standard
  - use: dda
    attack: {use: fgsm, eps: 0.1}
    upstream: {dataset: {use: digits, limit: 8}, model: ../net.py:templates}
attacks: [{use: fgsm, eps: 0.1}]
