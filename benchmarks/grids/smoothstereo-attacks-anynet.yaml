# Table IV of the SmoothStereo paper, sized for a CPU: AnyNet, on a window of five scenes.
# The attacks have the paper's step sizes, except those labelled as defaults.
datasets:
  - use: kitti_crops.py:kitti_crops
    root: "${HARNESS_DATA}/kitti2015"
    scene_numbers: [3, 7, 11, 15, 19]
models:
  - {use: anynet, weights: "${HARNESS_DATA}/weights/anynet_kitti2012.tar"}
attacks:
  - {use: fgsm, eps: &budgets [0.7/255, 2/255, 2.55/255, 5.1/255, 10.2/255]}
  - &a {use: pgd, steps: 40, eps: 0.7/255, step_size: 0.01275/255}
  - &b {use: pgd, steps: 40, eps: 2/255, step_size: 0.051/255}
  - &c {use: pgd, steps: 40, eps: 2.55/255, step_size: 0.06375/255}
  - &d {use: pgd, steps: 40, eps: 5.1/255, step_size: 0.51/255}
  - &e {use: pgd, steps: 40, eps: 10.2/255, step_size: 0.765/255}
  - {<<: *a, use: smoothstereo}
  - {<<: *b, use: smoothstereo}
  - {<<: *c, use: smoothstereo}
  - {<<: *d, use: smoothstereo}
  - {<<: *e, use: smoothstereo}
  - {<<: [&remainder {use: smoothstereo, label: remainder-only, task_weight: 0}, *a]}
  - {<<: [*remainder, *b]}
  - {<<: [*remainder, *c]}
  - {<<: [*remainder, *d]}
  - {<<: [*remainder, *e]}
  - {use: pgd, label: pgd-default, eps: *budgets}
  - {use: smoothstereo, label: smoothstereo-default, eps: *budgets}
metrics: [epe]
