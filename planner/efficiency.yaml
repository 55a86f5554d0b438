# Fitted to 49 published runs by benchmarks/planner_accuracy.py --fit.
products: 0.8561
attention: 0.4715
experts: 0.6175
quantised: 0.8786
passes: 2.6120
links: 0.7273
in_background: 0.1440
in_line: 0.6875
stragglers: 0.0048
generations:
  7x: 0.9968
  ampere: 0.9971
  blackwell: 1.0420
  cdna3: 0.9933
  hopper: 0.9431
  v4: 0.9604
  v5e: 1.0279
  v5p: 1.0580
  v6e: 0.9813
error: 0.2716
