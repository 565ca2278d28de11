# Chooses the recipe of smoothstereo-defenses-anynet.yaml from short trainings. It tests on five real
# scenes that are in no fold. The criterion is the sum of the clean and the attacked error.
datasets:
  - &mixed {use: kitti_folds.py:validation, label: mixed, root: "${HARNESS_DATA}", rendered: 0.25}
  - {<<: *mixed, label: real, rendered: 0, only: {defense: [none, direct-1e-3, direct-3e-3, direct-1e-2]}}
models:
  - {use: anynet, weights: "${HARNESS_DATA}/weights/anynet_kitti2012.tar"}
train: {epochs: 1, batch_size: 1, lr: 3e-3, schedule: cosine, eps_ramp: 0.2, freeze_batch_norm: true}
defenses:
  - {use: none, only: {dataset: real}}
  # The learning rate and the data, with 500 updates
  - &direct
    use: adversarial-training
    label: direct-3e-3
    eps: 2/255
    attack: {use: pgd, steps: 2, step_size: 1.5/255}
  - {<<: *direct, label: direct-1e-3, train: {lr: 1e-3}, only: {dataset: real}}
  - {<<: *direct, label: direct-1e-2, train: {lr: 1e-2}, only: {dataset: real}}
  # The weight of L_grad and L_h, and the variant of V2, with 250 updates
  - &smooth
    use: smoothstereo
    label: weight-3
    eps: 2/255
    attack: {use: smoothstereo, steps: 2, step_size: 1.5/255}
    terms: {gradient: 3, remainder: 3}
    train: {limit: 250}
  - {<<: *smooth, label: weight-0.1, terms: {gradient: 0.1, remainder: 0.1}}
  - {<<: *smooth, label: weight-1, terms: {gradient: 1, remainder: 1}}
  - {<<: *smooth, label: weight-10, terms: {gradient: 10, remainder: 10}}
  - &v2 {<<: *smooth, use: smoothstereo-v2, label: softplus-10}
  - {<<: *v2, label: softplus-10-original, attacked_weights: original}
  - {<<: *v2, label: swish, activation: swish}
  - {<<: *v2, label: elu, activation: elu}
attacks:
  - {use: pgd, steps: 20, relative_step_size: 0.25, eps: 2/255}
metrics: [epe]
