# The FGSM-trained MNIST network of Wong, Rice and Kolter (2020), at its training budget.
datasets:
  - {use: arrays, path: "${HARNESS_DATA}/mnist_test.npz", limit: 1000}
models:
  - {use: small-cnn, label: wong2020, weights: "${HARNESS_DATA}/weights/mnist_wong2020.safetensors"}
attacks:
  - {use: auto, eps: 0.3}
