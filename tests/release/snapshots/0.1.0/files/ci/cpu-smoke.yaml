version: 1
cells:
  - name: cpu-smoke
    description: >-
      Conversations through the router, prefill and decode. No gate is a timing, so any machine can pass.
    recipe: ../recipes/cpu/1p1d.yaml
    workload:
      dataset-name: agentic
      agentic-turns: 2
      agentic-context-len: 32
      random-input-len: 16
      random-output-len: 8
      num-prompts: 8
      ignore-eos: true
    concurrency: [1, 4]
    gates:
      error-rate: 0
      mono: true
      bounds:
        - {figure: total_output_tokens, min: 64, max: 64}
        # A failed transfer is recomputed and gives the same answer, so only these would show it.
        - {figure: kv_transfer_bytes, min: 1}
        - {figure: kv_load_failures, max: 0}
