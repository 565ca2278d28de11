# The headline rows of Tables II and III of the SmoothStereo paper, sized for a CPU: a light
# Stereo R-CNN, trained and tested on rendered scenes. The defenses' recipe is not tuned.
datasets:
  - {use: street-scenes, task: detection3d, train: 1000, test: 30, pictures: [test-000000]}
models:
  - use: stereo-rcnn
    backbone: light
    train: {epochs: 8, batch_size: 2, lr: 1.5e-3, schedule: cosine, augment: flip}
train:
  {epochs: 1, limit: 240, batch_size: 1, lr: 3e-4, schedule: cosine, eps_ramp: 0.2, freeze_batch_norm: true}
defenses:
  - none
  - use: adversarial-training
    label: direct-pgd
    eps: 2/255
    attack: {use: pgd, steps: 2, step_size: 1.5/255}
  - &smooth {use: smoothstereo, eps: 2/255, attack: {use: smoothstereo, steps: 2, step_size: 1.5/255}}
  - {<<: *smooth, use: smoothstereo-v2, label: v2, activation: softplus, beta: 10}
attacks:
  - {use: fgsm, eps: &budgets [0.7/255, 2/255]}
  - {use: pgd, steps: 2, relative_step_size: 1, eps: *budgets}
  - {use: aligned_apgd.py:aligned_apgd, label: aligned-apgd, eps: 2/255}
metrics:
  - {use: ap-2d, points: 40}
  - {use: aos, points: 40}
  - {use: ap-bv, points: 40, iou: 0.5}
  - {use: ap-3d, points: 40, iou: 0.5}
  - missed-cars
  - phantom-cars
  - car-depth-error
