# A small ViT for 28 x 28 grey images, such as Fashion-MNIST. Set `data.train` and `data.eval`.
run: {dir: runs/vit-fashion, steps: 2500}
model: {family: vit, layers: 4, d_model: 96, heads: 4, mlp_dim: 192, image_size: 28, patch_size: 7, channels: 1, init_std: 0.05}
task: {augment: [flip]}
data: {batch_size: 128}
optimizer: {lr: 2e-3, min_lr: 0, weight_decay: 0.05}
checkpoint: {every: 1250}
eval: {every: 1250}
log: {every: 100}
