# Fitted to 49 published runs by benchmarks/planner_accuracy.py --fit.
matmuls: 0.8539
short_sides: 0.3401
attention: 0.4516
experts: 0.6702
quantised: 0.8858
passes: 2.3851
links: 0.6611
in_background: 0.1419
in_line: 0.6202
stragglers: 0.0048
generations:
  7x: 1.0000
  ampere: 0.9965
  blackwell: 1.0396
  cdna3: 0.9941
  hopper: 0.9432
  v4: 0.9572
  v5e: 1.0269
  v5p: 1.0586
  v6e: 0.9836
error: 0.2570
