# Chooses what the DDA paper leaves open, on the last 2,000 training images. The criterion is the
# accuracy under BIM at the paper's headline budget. The test split is never read.
datasets:
  - {use: held_out.py:cifar10_held_out, root: "${HARNESS_DATA}/cifar10"}
models: [resnet18]
train: {epochs: 2, schedule: cosine}
defenses:
  - standard
  - use: dda
    attack: fgsm
    eps: [8/255, 0.1, 0.3]
    share: [0.5, 1]
    upstream: &upstream
      model: resnet18
      dataset: &images {use: imagenet, root: "${HARNESS_DATA}/imagenet", limit: 100}
  # One change at a time from the best of those.
  - &best {use: dda, label: dda-share-0.25, attack: fgsm, eps: 0.3, share: 0.25, upstream: *upstream}
  - {<<: *best, label: dda-bim, attack: bim, share: 0.5}
  - <<: *best
    label: dda-10-images
    share: 0.5
    upstream: {model: resnet18, dataset: {<<: *images, limit: 10}}
attacks:
  - {use: bim, eps: 0.003}
metrics: [accuracy]
