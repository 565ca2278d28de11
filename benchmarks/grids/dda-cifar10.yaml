# The comparison of the Delta Data Augmentation paper, with three seeds and a noise control. The
# paper trains for 30 epochs. docs/performance.md lists the contents of HARNESS_DATA.
seeds: [0, 1, 2]
datasets:
  - {use: cifar10, root: "${HARNESS_DATA}/cifar10", limit: 1000}
models: [resnet18]
train: {epochs: 5, schedule: cosine}
defenses:
  - standard
  - randaugment
  - &dda
    use: dda
    upstream: {model: resnet18, dataset: {use: imagenet, root: "${HARNESS_DATA}/imagenet"}}
  - {<<: *dda, use: dda-noise}
attacks:
  # The paper's headline budget. pgd-short has Foolbox's step size, and moves only a third of it.
  - {use: fgsm, norm: [linf, l2], eps: 0.003}
  - {use: pgd, label: pgd-10, steps: 10, norm: [linf, l2], eps: 0.003}
  - {use: pgd, label: pgd-short, steps: 10, relative_step_size: 1/30, eps: 0.003}
  - {use: auto, eps: [0.003, 8/255]}
metrics: [accuracy]
