# Tables II and III of the SmoothStereo paper. It needs KITTI's object set with the customary split
# lists, the authors' checkpoint and a GPU. The paper gives no recipe; this one is ours, and untuned.
# Table III has each defense at the budget that it trained at.
datasets:
  - use: kitti-object
    root: "${HARNESS_DATA}/kitti_object"
    train_scenes: "${HARNESS_DATA}/kitti_object/train.txt"
    test_scenes: "${HARNESS_DATA}/kitti_object/val.txt"
    pictures: true
models:
  - {use: stereo-rcnn, weights: "${HARNESS_DATA}/weights/stereo_rcnn_12_6477.pth"}
train: {epochs: 1, batch_size: 1, optimizer: sgd, lr: 1e-4, schedule: cosine, augment: flip}
defenses:
  - none
  - {use: adversarial-training, label: direct-fgsm, attack: fgsm, eps: &budgets [0.7/255, 2/255]}
  - use: adversarial-training
    label: direct-pgd
    attack: {use: pgd, steps: 2, relative_step_size: 1}
    eps: *budgets
  - &ours {use: smoothstereo, attack: {use: smoothstereo, steps: 2}, eps: *budgets}
  - {<<: *ours, use: smoothstereo-v2, label: softplus, beta: [1, 3, 5, 10, 15]}
  - {<<: *ours, use: smoothstereo-v2, activation: [swish, elu, gelu]}
attacks:
  - {use: fgsm, eps: *budgets}
  - {use: pgd, steps: 2, relative_step_size: 1, eps: *budgets}
  - {use: auto, eps: *budgets}
metrics: [ap-2d, aos, ap-bv, ap-3d, missed-cars, phantom-cars, car-depth-error, latency]
