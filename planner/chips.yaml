# Dense peak rates for each chip, in TFLOP/s. `kinds` are patterns for JAX's `device_kind`.
# `link_gb_per_s` sums a chip's fast links (ICI, NVLink, Infinity Fabric) in one direction.
# `source` is that of the rates and the bandwidths alike.
# `devices` is how many JAX devices one chip shows, where that isn't one.
# A TPU's `torus` has so many dimensions, and its largest slice has `pod` chips.
v4: {kinds: [TPU v4], tflops: {bf16: 275, int8: 275}, memory_gib: 32, memory_gb_per_s: 1200, link_gb_per_s: 270, torus: 3, pod: 4096, source: jax-ml/scaling-book}
v5e: {kinds: [TPU v5 lite, TPU v5e], tflops: {bf16: 197, int8: 394}, memory_gib: 16, memory_gb_per_s: 820, link_gb_per_s: 180, torus: 2, pod: 256, source: jax-ml/scaling-book}
v5p: {kinds: [TPU v5, TPU v5p], tflops: {bf16: 459, int8: 918}, memory_gib: 95, memory_gb_per_s: 2765, link_gb_per_s: 600, torus: 3, pod: 6144, source: Cloud TPU documentation}
v6e: {kinds: [TPU v6 lite, TPU v6e], tflops: {bf16: 918, fp8: 918, int8: 1836}, memory_gib: 32, memory_gb_per_s: 1638, link_gb_per_s: 400, torus: 2, pod: 256, source: Cloud TPU documentation}
7x: {kinds: [TPU7x], devices: 2, tflops: {bf16: 2307, fp8: 4614}, memory_gib: 192, memory_gb_per_s: 7380, link_gb_per_s: 600, torus: 3, pod: 9216, source: Cloud TPU documentation}
v100: {kinds: ["*V100-SXM*"], tflops: {fp16: 125}, memory_gib: 32, memory_gb_per_s: 900, link_gb_per_s: 150, source: stas00/ml-engineering}
a100-40gb: {kinds: ["*A100*40GB*"], tflops: {bf16: 312, fp16: 312, int8: 624}, memory_gib: 40, memory_gb_per_s: 1555, link_gb_per_s: 300, source: stas00/ml-engineering}
a100: {kinds: ["*A100*80GB*"], tflops: {bf16: 312, fp16: 312, int8: 624}, memory_gib: 80, memory_gb_per_s: 2039, link_gb_per_s: 300, source: stas00/ml-engineering}
h100: {kinds: ["*H100 80GB HBM3*"], tflops: {bf16: 989, fp16: 989, fp8: 1979, int8: 1979}, memory_gib: 80, memory_gb_per_s: 3350, link_gb_per_s: 450, source: stas00/ml-engineering}
gh200: {kinds: ["*GH200*"], tflops: {bf16: 989, fp16: 989, fp8: 1979, int8: 1979}, memory_gib: 96, memory_gb_per_s: 4000, link_gb_per_s: 450, source: stas00/ml-engineering}
h200: {kinds: ["NVIDIA H200"], tflops: {bf16: 989, fp16: 989, fp8: 1979, int8: 1979}, memory_gib: 141, memory_gb_per_s: 4800, link_gb_per_s: 450, source: stas00/ml-engineering}
b200: {kinds: ["NVIDIA B200"], tflops: {bf16: 2250, fp16: 2250, fp8: 4500, int8: 4500}, memory_gib: 180, memory_gb_per_s: 8000, link_gb_per_s: 900, source: stas00/ml-engineering}
mi250x: {kinds: ["*MI250*"], devices: 2, tflops: {bf16: 383, fp16: 383, int8: 383}, memory_gib: 128, memory_gb_per_s: 3280, link_gb_per_s: 350, source: stas00/ml-engineering}
mi300x: {kinds: ["*MI300X*"], tflops: {bf16: 1307, fp16: 1307, fp8: 2610, int8: 2600}, memory_gib: 192, memory_gb_per_s: 5300, link_gb_per_s: 448, source: stas00/ml-engineering}
mi325x: {kinds: ["*MI325X*"], tflops: {bf16: 1307, fp16: 1307, fp8: 2610, int8: 2600}, memory_gib: 256, memory_gb_per_s: 6000, link_gb_per_s: 448, source: stas00/ml-engineering}
