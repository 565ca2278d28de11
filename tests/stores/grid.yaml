# Each folder here is a release's run of this grid. Neither the grid nor net.py may change.
datasets: [{use: digits, limit: 20}]
models: [net.py:templates]
defenses: [none, {use: bit-depth, bits: 2}]
attacks: [{use: fgsm, eps: 0.1}]
