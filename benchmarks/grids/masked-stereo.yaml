# `auto` on stereo models that mask their gradient, beside `auto` on a hand-written surrogate.
datasets: [{use: kitti_crops.py:kitti_crops, root: "${HARNESS_DATA}/kitti2015", limit: 1}]
models:
  - &anynet
    use: masked_stereo.py:cast_anynet
    label: anynet
    is_masked: true
    weights: "${HARNESS_DATA}/weights/anynet_kitti2012.tar"
  - &raft
    use: masked_stereo.py:Raft
    label: raft
    is_masked: true
    path: "${HARNESS_DATA}/weights/raft_small.safetensors"
  - &block {use: masked_stereo.py:BlockMatcher, label: block, is_masked: true}
  - {<<: *anynet, label: anynet-surrogate, is_masked: false}
  - {<<: *raft, label: raft-surrogate, is_masked: false}
  - {<<: *block, label: block-surrogate, is_masked: false}
attacks:
  - {use: auto, eps: 2/255, only: {model: [anynet, raft, block]}}
  - {use: auto, eps: 2/255, label: by-hand, transfer: anynet-surrogate, only: {model: anynet}}
  - {use: auto, eps: 2/255, label: by-hand, transfer: raft-surrogate, only: {model: raft}}
  - {use: auto, eps: 2/255, label: by-hand, transfer: block-surrogate, only: {model: block}}
metrics: [epe, passes]
