# What the driving report's threat models look like, on a rendered scene.
datasets:
  - {use: street-scenes, test: 2, train: 2, scale: 0.5, pictures: [test-000001]}
models:
  - {use: anynet, weights: "${HARNESS_DATA}/weights/anynet_kitti2012.tar"}
attacks:
  - {use: weather, name: rain, eps: 5}
  - {use: rig-faults, name: exposure_mismatch, eps: 5}
  - {use: patch, eps: 0.03, locations: 1, steps: 4}
metrics: [epe]
