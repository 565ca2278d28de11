# Table IV of the SmoothStereo paper: three attacks on AANet, at the paper's step sizes.
# Requires KITTI 2015, a GPU and the authors' checkpoint, which was trained on every scene.
datasets:
  - {use: kitti2015, root: "${HARNESS_DATA}/kitti2015", test_scenes: 160-199, pictures: true}
models:
  - {use: aanet, weights: "${HARNESS_DATA}/weights/aanet_kitti15-fb2a0d23.pth"}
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
  - {use: auto, eps: *budgets}
