run: {dir: runs/convnet, steps: 2000}
model: {family: "convnet:ConvNet", image_size: 28, channels: 1, options: {widths: [32, 64]}}
task: {name: "convnet:SmoothedClassify", options: {smoothing: 0.1}}
data: {eval: 0.1, batch_size: 64}
optimizer: {lr: 2e-3}
log: {every: 100}
