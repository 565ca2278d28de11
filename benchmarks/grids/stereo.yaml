# docs/performance.md lists the contents of HARNESS_DATA.
datasets:
  - {use: kitti2015, root: "${HARNESS_DATA}/kitti2015", truth: noc, test_scenes: 13-20, pictures: true}
models:
  - {use: anynet, weights: "${HARNESS_DATA}/weights/anynet_kitti2012.tar"}
  - {use: stereo_nets.py:aanet, label: aanet}
  - {use: stereo_nets.py:psmnet, label: psmnet}
attacks:
  - {use: pgd, eps: 2/255}
