# The arms with one seed: AutoAugment, and adversarial training, which the Delta Data Augmentation
# paper omits. The images and attacks are those of dda-cifar10.yaml.
datasets:
  - {use: cifar10, root: "${HARNESS_DATA}/cifar10", limit: 1000}
models: [resnet18]
train: {epochs: 5, schedule: cosine}
defenses:
  - autoaugment
  - use: n-fgsm
    train: {epochs: 8, optimizer: sgd, lr: 0.05, weight_decay: 5e-4, schedule: triangular, augment: flip}
attacks:
  - {use: fgsm, norm: [linf, l2], eps: 0.003}
  - {use: pgd, label: pgd-10, steps: 10, norm: [linf, l2], eps: 0.003}
  - {use: pgd, label: pgd-short, steps: 10, relative_step_size: 1/30, eps: 0.003}
  - {use: auto, eps: [0.003, 8/255]}
metrics: [accuracy]
