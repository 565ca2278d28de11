# Table 1 and Figure 2 of the Delta Data Augmentation paper, on the models of dda-cifar10.yaml with
# seed 0. The attacks have Foolbox's defaults, except for the 10 steps of pgd-short.
datasets:
  - {use: cifar10, root: "${HARNESS_DATA}/cifar10", limit: 200}
models: [resnet18]
train: {epochs: 5, schedule: cosine}
defenses:
  - standard
  - randaugment
  - autoaugment
  - use: dda
    upstream: {model: resnet18, dataset: {use: imagenet, root: "${HARNESS_DATA}/imagenet"}}
attacks:
  - &figure
    use: fgsm
    norm: [linf, l2]
    eps: [0.0005, 0.001, 0.0015, 0.002, 0.003, 0.005, 0.01, 0.02, 0.03, 0.1, 0.3, 0.5, 1]
  - &short {<<: *figure, use: pgd, label: pgd-short, steps: 10, norm: linf, relative_step_size: 1/30}
  - {<<: *short, norm: l2, relative_step_size: 1/40}
  - &table {<<: *figure, use: pgd, only: {defense: dda}}
  - {<<: *table, use: bim}
  - {<<: *table, use: uniform-noise}
  - {<<: *table, use: deepfool}
metrics: [accuracy]
