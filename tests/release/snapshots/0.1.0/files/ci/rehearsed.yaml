version: 1
x-workload: &workload {random-input-len: 16, random-output-len: 4, num-prompts: 4, ignore-eos: true}
cells:
  - name: gated
    recipe: ../recipes/cpu/single.yaml
    rehearse: true
    workload: *workload
    concurrency: [1, 2]
    gates:
      mono: true
      bounds: [{figure: total_output_tokens, min: 16, max: 16}]
      baseline: {throughput-drop: 1, latency-rise: 1000000}
  - name: compared
    description: Two variants of a P/D pair.
    recipe: ../recipes/cpu/1p1d.yaml
    rehearse: true
    variants:
      late: {switches: {ATOMLIKE_PD_EARLY_T0: 0}}
      early: {}
    workload: *workload
    concurrency: [2]
    gates:
      ratios: [{figure: total_output_tokens, min: 1, max: 1}]
