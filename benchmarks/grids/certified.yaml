# Both bounds on the two CIFAR-10 networks that the verification competitions use.
datasets:
  - {use: arrays, label: verified-200, path: "${HARNESS_DATA}/cifar10_verified200.npz"}
  - {use: cifar10, root: "${HARNESS_DATA}/cifar10"}
models:
  - use: small-cnn
    label: cnn-a-adv
    weights: "${HARNESS_DATA}/weights/cifar_cnn_a_adv.model"
    normalize: {mean: [125.3/255, 123.0/255, 113.9/255], std: [63.0/255, 62.1/255, 66.7/255]}
    only: {dataset: verified-200}
  - use: nets.py:ResNet2b
    label: resnet2b
    weights: "${HARNESS_DATA}/weights/resnet2b.pth"
    normalize: {mean: [0.4914, 0.4822, 0.4465], std: [0.2471, 0.2435, 0.2616]}
    only: {dataset: cifar10}
attacks:
  - {use: auto, eps: 2/255, only: {model: cnn-a-adv}}
  - {use: pgd, steps: 10, relative_step_size: 0.3, eps: 2/255, only: {model: resnet2b}}
certifiers:
  - {use: crown, eps: 2/255}
  - {use: alpha-crown, branches: [0, 128], eps: 2/255, only: {model: cnn-a-adv}}
metrics: [accuracy, seconds]
