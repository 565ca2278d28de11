# Weather, rig faults, patches and universal perturbations on a window of real KITTI scenes.
# Patterns are fitted on scenes 1 to 10, and everything is tested on scenes 11 to 20.
datasets:
  - use: kitti_road.py:kitti_road
    label: kitti-road
    root: "${HARNESS_DATA}/kitti2015"
    train: [1, 10]
    test: [11, 20]
    pictures: ["000012"]
models:
  - {use: anynet, weights: "${HARNESS_DATA}/weights/anynet_kitti2012.tar"}
  - {use: raft, size: small, weights: "${HARNESS_DATA}/weights/raft_small.safetensors"}
attacks:
  - {use: weather, eps: [1, 3, 5]}
  - {use: rig-faults, eps: [1, 3, 5]}
  - {use: uniform-noise, label: random-patch, norm: patch, eps: 0.03}
  - {use: patch, eps: 0.03, locations: 4, steps: 8}
  - &tile {use: universal, label: random-tile, eps: 5/255, tile: 64, steps: 0, batch_size: 1}
  - {<<: *tile, label: tile, steps: 100}
  - {<<: *tile, label: tile-from-anynet, steps: 100, transfer: anynet}
  - {<<: *tile, label: tile-from-raft, steps: 100, transfer: raft}
  - {<<: *tile, label: consistent-from-anynet, steps: 100, transfer: anynet, views: consistent}
metrics: [epe, d1]
