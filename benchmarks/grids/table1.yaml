# Table 1 of the Delta Data Augmentation paper (five attacks, two norms, 13 budgets) on three
# CIFAR-10 models. docs/performance.md lists the contents of HARNESS_DATA.
datasets:
  - {use: cifar10, root: "${HARNESS_DATA}/cifar10", limit: 1000, pictures: true}
models:
  - {use: cifar-resnet, label: resnet20, weights: "${HARNESS_DATA}/weights/resnet20-12fca82f.th"}
  - {use: resnet18, train: {epochs: 2, schedule: cosine}}
  - use: small-cnn
    label: robust-cnn
    weights: "${HARNESS_DATA}/weights/cifar_cnn_a_adv.model"
    normalize: {mean: [125.3/255, 123.0/255, 113.9/255], std: [63.0/255, 62.1/255, 66.7/255]}
attacks:
  - &table
    use: fgsm
    norm: [linf, l2]
    eps: [0.0005, 0.001, 0.0015, 0.002, 0.003, 0.005, 0.01, 0.02, 0.03, 0.1, 0.3, 0.5, 1]
  - {<<: *table, use: pgd}
  - {<<: *table, use: bim}
  - {<<: *table, use: uniform-noise}
  - {<<: *table, use: deepfool}
