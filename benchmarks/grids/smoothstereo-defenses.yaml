# Tables V and VI and Figures 9 and 10 of the SmoothStereo paper: twelve defenses of AANet at five
# training budgets, each tested at five. It needs both KITTI sets, the authors' checkpoints and a
# GPU. The paper gives no split and no recipe; these are ours, and are untuned.
datasets:
  - {use: kitti2015, root: "${HARNESS_DATA}/kitti2015", train_scenes: 0-159, pictures: true}
  - {use: kitti2012, root: "${HARNESS_DATA}/kitti2012", train_scenes: 0-159, pictures: true}
models:
  - use: aanet
    weights: "${HARNESS_DATA}/weights/aanet_kitti15-fb2a0d23.pth"
    only: {dataset: kitti2015}
  - use: aanet
    weights: "${HARNESS_DATA}/weights/aanet_kitti12-e20bb24d.pth"
    only: {dataset: kitti2012}
train: {epochs: 5, batch_size: 2, lr: 1e-4, schedule: cosine, augment: crop, freeze_batch_norm: true}
defenses:
  - none
  - use: adversarial-training
    label: direct-fgsm
    attack: fgsm
    eps: &budgets [0.7/255, 2/255, 2.55/255, 5.1/255, 10.2/255]
  - {use: adversarial-training, label: direct-pgd, attack: {use: pgd, steps: 40}, eps: *budgets}
  - {use: adversarial-training, label: direct-i-fgsm, attack: {use: bim, steps: 40}, eps: *budgets}
  - &ours {use: smoothstereo, attack: {use: smoothstereo, steps: 40}, eps: *budgets}
  - {<<: *ours, use: smoothstereo-v2, label: softplus, beta: [1, 3, 5, 10, 15]}
  - {<<: *ours, use: smoothstereo-v2, activation: [swish, elu, gelu]}
attacks:
  - {use: fgsm, eps: *budgets}
  - &a {use: pgd, steps: 40, eps: 0.7/255, step_size: 0.01275/255}
  - &b {use: pgd, steps: 40, eps: 2/255, step_size: 0.051/255}
  - &c {use: pgd, steps: 40, eps: 2.55/255, step_size: 0.06375/255}
  - &d {use: pgd, steps: 40, eps: 5.1/255, step_size: 0.51/255}
  - &e {use: pgd, steps: 40, eps: 10.2/255, step_size: 0.765/255}
  # The paper does not say which model its test images are made against.
  - {use: fgsm, label: fgsm-transferred, transfer: undefended, eps: *budgets}
  - {<<: [*a, &transferred {label: pgd-transferred, transfer: undefended}]}
  - {<<: [*b, *transferred]}
  - {<<: [*c, *transferred]}
  - {<<: [*d, *transferred]}
  - {<<: [*e, *transferred]}
  - {use: auto, eps: *budgets}
metrics: [epe, d1, latency]
