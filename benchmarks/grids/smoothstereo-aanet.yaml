# The headline defenses of the SmoothStereo paper's Table V on AANet, sized for a CPU: trained from
# random weights, and tested on small rendered scenes. The defenses' recipe is not tuned.
datasets:
  - {use: street-scenes, scale: 0.125, train: 400, test: 6}
models:
  - use: aanet
    max_disparity: 24
    train: {epochs: 1, batch_size: 2, lr: 2e-3, schedule: cosine}
  - {use: constant_disparity.py:fit_constant, label: constant}
train:
  {epochs: 1, limit: 40, batch_size: 1, lr: 3e-4, schedule: cosine, eps_ramp: 0.2, freeze_batch_norm: true}
defenses:
  - none
  - use: adversarial-training
    label: direct-pgd
    eps: 2/255
    attack: {use: pgd, steps: 2, step_size: 1.5/255}
    only: &aanet {model: aanet}
  - &smooth
    use: smoothstereo
    eps: 2/255
    attack: {use: smoothstereo, steps: 2, step_size: 1.5/255}
    only: *aanet
  - {<<: *smooth, use: smoothstereo-v2, label: v2, activation: softplus, beta: 10}
attacks:
  - {use: apgd, steps: 20, eps: 2/255, only: *aanet}
metrics: [epe]
