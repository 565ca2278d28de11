datasets: [shapes]
models: [small-fcn]
train: {epochs: 6, batch_size: 16, lr: 1e-2, schedule: cosine}
defenses:
  - standard
  - {use: adversarial-training, attack: {use: pgd, eps: 0.1, steps: 3}}
attacks:
  - {use: auto, eps: [0.05, 0.1]}
