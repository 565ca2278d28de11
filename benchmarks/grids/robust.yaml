# `auto` on four CIFAR-10 models, at budgets where AutoAttack leaves 20 to 60%.
datasets:
  - {use: cifar10, root: "${HARNESS_DATA}/cifar10", limit: 1000, pictures: true}
models:
  - {use: cifar-resnet, label: resnet20, weights: "${HARNESS_DATA}/weights/resnet20-12fca82f.th"}
  - use: small-cnn
    label: robust-cnn
    weights: "${HARNESS_DATA}/weights/cifar_cnn_a_adv.model"
    normalize: {mean: [125.3/255, 123.0/255, 113.9/255], std: [63.0/255, 62.1/255, 66.7/255]}
  - use: nets.py:ResNet2b
    label: resnet2b
    weights: "${HARNESS_DATA}/weights/resnet2b.pth"
    normalize: {mean: [0.4914, 0.4822, 0.4465], std: [0.2471, 0.2435, 0.2616]}
  - {use: small-cnn, label: trained-here, width: 24, normalize: {mean: 0.5, std: 0.25}}
defenses:
  - {use: none, only: {model: [resnet20, robust-cnn, resnet2b]}}
  - use: adversarial-training
    attack: {use: pgd, eps: 4/255, steps: 3, relative_step_size: 0.5}
    train: {epochs: 4, lr: 2e-3, schedule: cosine}
    only: {model: [trained-here]}
attacks:
  - {use: auto, eps: {linf: 0.5/255, l2: 0.1}, only: {model: [resnet20]}}
  - {use: auto, eps: {linf: 4/255, l2: 0.5}, only: {model: [robust-cnn]}}
  - {use: auto, eps: {linf: 4/255, l2: 0.35}, only: {model: [resnet2b]}}
  - {use: auto, eps: {linf: 5/255, l2: 0.75}, only: {model: [trained-here]}}
