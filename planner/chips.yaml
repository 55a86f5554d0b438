# The hardware catalogue. planner/chips.py explains the keys. A figure that is absent was not found.
# Rates are dense. Rates, memory, links and power come from each entry's `source`.
# Rents are list prices of 2025: of Google Cloud for TPUs (v5e and v5p as jax-ml/scaling-book quotes them), of Modal
# for the H200, B200, L4 and T4, and the middle of the quoted range for the H100, A100 and Trainium.
# The H100's purchase price is an eighth of a DGX at $400,000, which is the middle of its quoted range.

v4:
  {kinds: [TPU v4], tflops: {bf16: 275, int8: 275}, memory_gib: 32, memory_gb_per_s: 1200, links: torus, torus: 3,
   pod: 4096, link_gb_per_s: 270, fabric: dcn, network_gbit_per_s: 50, watts: 192, usd_per_hour: 1.35,
   source: "jax-ml/scaling-book; the power is the largest reported, not a rating"}
v5e:
  {kinds: [TPU v5 lite, TPU v5e], tflops: {bf16: 197, int8: 394}, memory_gib: 16, memory_gb_per_s: 820, links: torus,
   torus: 2, pod: 256, link_gb_per_s: 180, fabric: dcn, network_gbit_per_s: 25, usd_per_hour: 1.2,
   source: jax-ml/scaling-book}
v5p:
  {kinds: [TPU v5, TPU v5p], tflops: {bf16: 459, int8: 918}, memory_gib: 95, memory_gb_per_s: 2765, links: torus,
   torus: 3, pod: 6144, link_gb_per_s: 600, fabric: dcn, network_gbit_per_s: 50, usd_per_hour: 4.2,
   source: Cloud TPU documentation}
v6e:
  {kinds: [TPU v6 lite, TPU v6e], tflops: {bf16: 918, fp8: 918, int8: 1836}, matrix_side: 256, memory_gib: 32,
   memory_gb_per_s: 1638, links: torus, torus: 2, pod: 256, link_gb_per_s: 400, fabric: dcn, network_gbit_per_s: 100,
   usd_per_hour: 2.7, source: Cloud TPU documentation}
7x:
  {kinds: [TPU7x], devices: 2, tflops: {bf16: 2307, fp8: 4614}, matrix_side: 256, memory_gib: 192,
   memory_gb_per_s: 7380, links: torus, torus: 3, pod: 9216, link_gb_per_s: 600, fabric: dcn, network_gbit_per_s: 100,
   source: Cloud TPU documentation}

t4:
  {kinds: ["*T4"], tflops: {fp16: 65, int8: 130}, flash: false, memory_gib: 16, memory_gb_per_s: 320, links: pcie,
   node: 4, link_gb_per_s: 16, watts: 70, usd_per_hour: 0.59, source: "NVIDIA's figures as resellers list them; PCIe 3"}
l4:
  {kinds: ["NVIDIA L4"], tflops: {bf16: 121, fp16: 121, fp8: 242, int8: 242}, memory_gib: 22.35, memory_gb_per_s: 300,
   links: pcie, node: 8, link_gb_per_s: 32, watts: 72, usd_per_hour: 0.8,
   source: "NVIDIA's figures as resellers list them; 24 GB; PCIe 4"}
v100:
  {kinds: ["*V100-SXM*"], tflops: {fp16: 125}, flash: false, memory_gib: 32, memory_gb_per_s: 900, node: 8,
   link_gb_per_s: 150, watts: 300, source: stas00/ml-engineering}
a100:
  {kinds: ["*A100*80GB*"], generation: ampere, tflops: {bf16: 312, fp16: 312, int8: 624}, measured_tflops: 271.2,
   memory_gib: 80, memory_gb_per_s: 2039, node: 8, link_gb_per_s: 300, fabric: roce, network_gbit_per_s: 200,
   watts: 400, usd_per_hour: 1.5, source: "stas00/ml-engineering; the network is that of mosaicml/llm-foundry's runs"}
a100-40gb: {like: a100, kinds: ["*A100*40GB*"], memory_gib: 40, memory_gb_per_s: 1555}
h100:
  {kinds: ["*H100 80GB HBM3*"], generation: hopper, tflops: {bf16: 989, fp16: 989, fp8: 1979, int8: 1979},
   measured_tflops: 794.5, memory_gib: 80, memory_gb_per_s: 3350, node: 8, link_gb_per_s: 450, network_gbit_per_s: 400,
   watts: 700, usd_per_hour: 3, purchase_usd: 50000, source: stas00/ml-engineering}
h100-96gb-500w:
  {generation: hopper, memory_gib: 96, memory_gb_per_s: 2400, node: 8, network_gbit_per_s: 400, watts: 500,
   source: "pytorch/torchtitan's benchmarks, whose authors do not know its peak"}
gh200:
  {kinds: ["*GH200*"], generation: hopper, tflops: {bf16: 989, fp16: 989, fp8: 1979, int8: 1979}, memory_gib: 96,
   memory_gb_per_s: 4000, link_gb_per_s: 450, source: stas00/ml-engineering}
h200: {like: h100, kinds: [NVIDIA H200], memory_gib: 141, memory_gb_per_s: 4800, usd_per_hour: 4.54, purchase_usd: null}
b200:
  {kinds: [NVIDIA B200], generation: blackwell, tflops: {bf16: 2250, fp16: 2250, fp8: 4500, int8: 4500},
   measured_tflops: 1745, memory_gib: 180, memory_gb_per_s: 8000, node: 8, link_gb_per_s: 900, network_gbit_per_s: 400,
   watts: 1000, usd_per_hour: 6.25, source: stas00/ml-engineering}

mi250x:
  {kinds: ["*MI250*"], devices: 2, tflops: {bf16: 383, fp16: 383, int8: 383}, flash: false, memory_gib: 128,
   memory_gb_per_s: 3280, links: pairs, link_gb_per_s: 350, watts: 500, source: stas00/ml-engineering}
mi300x:
  {kinds: ["*MI300X*"], generation: cdna3, tflops: {bf16: 1307, fp16: 1307, fp8: 2610, int8: 2600},
   measured_tflops: 668.4, flash: false, memory_gib: 192, memory_gb_per_s: 5300, links: pairs, node: 8,
   link_gb_per_s: 448, fabric: roce, watts: 750, source: stas00/ml-engineering}
mi325x: {like: mi300x, kinds: ["*MI325X*"], measured_tflops: 784.9, memory_gib: 256, memory_gb_per_s: 6000, watts: 1000}

trainium1:
  {tflops: {bf16: 190, fp16: 190, fp8: 190, int8: 380}, flash: false, memory_gib: 32, memory_gb_per_s: 880, node: 16,
   fabric: roce, network_gbit_per_s: 50, usd_per_hour: 0.75, source: AWS Neuron documentation}
trainium2:
  {tflops: {bf16: 667, fp16: 667, fp8: 1299}, flash: false, memory_gib: 96, memory_gb_per_s: 2900, node: 16,
   link_gb_per_s: 512, fabric: roce, network_gbit_per_s: 200, source: AWS Neuron documentation}
gaudi2:
  {jax: false, tflops: {bf16: 432, fp8: 865}, measured_tflops: 418.7, memory_gib: 96, memory_gb_per_s: 2460,
   links: pairs, node: 8, link_gb_per_s: 262.5, fabric: roce, network_gbit_per_s: 300, watts: 600,
   source: stas00/ml-engineering}
gaudi3:
  {jax: false, tflops: {bf16: 1677, fp16: 459, fp8: 1677}, measured_tflops: 1243, memory_gib: 128,
   memory_gb_per_s: 3700, links: pairs, node: 8, link_gb_per_s: 525, fabric: roce, network_gbit_per_s: 600, watts: 900,
   source: stas00/ml-engineering}
cerebras-cs-2: {jax: false, memory_gib: 37.25, memory_gb_per_s: 2e7, source: "AnandTech; the memory is 40 GB of SRAM"}
graphcore-gc200:
  {jax: false, tflops: {fp16: 250}, memory_gib: 0.84, node: 64, network_gbit_per_s: 700,
   source: "press coverage; the memory is 0.9 GB of SRAM"}
sambanova-sn40l:
  {jax: false, tflops: {bf16: 638}, memory_gib: 64, memory_gb_per_s: 1800, node: 16, source: the SN40L paper}
