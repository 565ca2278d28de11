# The headline defenses of the SmoothStereo paper's Table V, sized for a CPU: AnyNet at 2/255, on 20
# scenes by two-fold cross-validation. smoothstereo-recipe-anynet.yaml chose the recipe.
datasets:
  - &fold {use: kitti_folds.py:fold, label: fold-0, index: 0, root: "${HARNESS_DATA}", rendered: 0.25}
  - {<<: *fold, label: fold-1, index: 1, pictures: ["000015"]}
models:
  - {use: anynet, weights: "${HARNESS_DATA}/weights/anynet_kitti2012.tar"}
  - &constant {use: kitti_folds.py:constant, label: constant-0, index: 0, root: "${HARNESS_DATA}", only: {dataset: fold-0}}
  - {<<: *constant, label: constant-1, index: 1, only: {dataset: fold-1}}
train: {epochs: 4, batch_size: 1, lr: 3e-3, schedule: cosine, eps_ramp: 0.2, freeze_batch_norm: true}
defenses:
  - none
  - use: adversarial-training
    label: direct-pgd
    eps: 2/255
    attack: {use: pgd, steps: 2, step_size: 1.5/255}
    only: &anynet {model: anynet}
  - &smooth
    use: smoothstereo
    eps: 2/255
    attack: {use: smoothstereo, steps: 2, step_size: 1.5/255}
    terms: {gradient: 3, remainder: 3}
    only: *anynet
  - {<<: *smooth, use: smoothstereo-v2, label: v2, activation: softplus, beta: 10}
attacks:
  - &pgd {use: pgd, steps: 20, relative_step_size: 0.25, eps: 2/255, only: *anynet}
  - {<<: *pgd, label: pgd-transferred, transfer: undefended}
  - {use: auto, eps: 2/255, only: *anynet}
metrics: [epe, d1]
