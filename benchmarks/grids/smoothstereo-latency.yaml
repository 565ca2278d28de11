# Table VI of the SmoothStereo paper. Of its defenses, only V2's activation changes the network, and
# the weights do not affect the time. The seeds are repetitions of the measurement.
seeds: [0, 1, 2, 3]
datasets:
  - {use: street-scenes, scale: 0.19, train: 2, test: 1, pictures: false}
models:
  - {use: aanet, max_disparity: 48, train: {epochs: 1, batch_size: 2}}
defenses:
  - none
  - {use: smooth-activations, activation: [softplus, swish, elu, gelu]}
metrics:
  - {use: latency, repeats: 7, warmup: 1}
