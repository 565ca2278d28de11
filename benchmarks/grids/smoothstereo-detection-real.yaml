# The model of smoothstereo-detection-light.yaml on real frames, which are out of its distribution.
datasets:
  - {use: kitti-object, root: "${HARNESS_DATA}/kitti_object", pictures: ["000050"]}
  - {use: street-scenes, task: detection3d, train: 1000, test: 1}
models:
  - use: stereo-rcnn
    backbone: light
    only: {dataset: kitti-object}
    train:
      {dataset: street-scenes, epochs: 8, batch_size: 2, lr: 1.5e-3, schedule: cosine, augment: flip}
attacks:
  - {use: fgsm, eps: &budgets [0.7/255, 2/255]}
  - {use: pgd, steps: 2, relative_step_size: 1, eps: *budgets}
metrics: [{use: ap-2d, points: 40}, missed-cars, phantom-cars]
