# None of these has been run on MI355X. The first run there needs --record, to store the baselines.
version: 1

x-1k-in: &short {random-input-len: 1024, random-output-len: 1024, random-range-ratio: 0.8, ignore-eos: true,
                 num-warmups: 16}
x-8k-in: &long {<<: *short, random-input-len: 8192}
x-agentic: &agentic
  dataset-name: agentic
  random-prefix-len: 8192
  agentic-context-len: 131072
  agentic-turns: 10
  random-input-len: 4096
  random-output-len: 512
  random-range-ratio: 0.5
  num-warmups: 2
  ignore-eos: true
x-gates: &gates
  error-rate: 0
  baseline: {throughput-drop: 0.05, latency-rise: 0.10}
# A broken drafter gives the same text, so only its counters show it.
x-drafted: &drafted {figure: spec_accepted_tokens, min: 1}
x-transferred: &transferred
  - {figure: kv_load_failures, max: 0}
  - *drafted

cells:
  - name: kimi-k3-agentic
    description: Conversations that open with 139,000 tokens, with the three P/D switches off and on.
    recipe: ../recipes/mi355x/kimi-k3-1p1d-agentic.yaml
    variants:
      switches-off:
        switches: {ATOMLIKE_KV_POLL_FRESH_WAIT_MS: 0, ATOMLIKE_PD_EARLY_T0: 0, ATOMLIKE_PD_PROMPT_IDS_B64: 0}
      switches-on:
        switches: {ATOMLIKE_KV_POLL_FRESH_WAIT_MS: 5, ATOMLIKE_PD_EARLY_T0: 1, ATOMLIKE_PD_PROMPT_IDS_B64: 1}
    workload: *agentic
    concurrency: [8, 32, 88]
    gates:
      <<: *gates
      bounds: *transferred
      ratios:
        - {figure: landed_to_first_token_ms, max: 0.6}
        - {figure: output_throughput, min: 0.97}
      gsm8k: {min: 0.94}

  - name: kimi-k3-mono
    description: One stream, on the standard path and on mono.
    recipe: ../recipes/mi355x/kimi-k3-1p1d-mono.yaml
    variants:
      standard: {roles: {decode: {switches: {ATOMLIKE_MONO_ENABLE: 0}}}}
      mono: {roles: {decode: {switches: {ATOMLIKE_MONO_ENABLE: require}}}}
    workload: *agentic
    concurrency: [1]
    gates:
      <<: *gates
      bounds: *transferred
      mono: [mono]
      ratios:
        - {figure: interactivity, min: 1.05}
      gsm8k: {min: 0.94}

  - name: deepseek-r1-tp8
    recipe: ../recipes/mi355x/deepseek-r1-fp8-tp8.yaml
    workload: *short
    concurrency: [4, 16, 64, 256]
    gates:
      <<: *gates
      bounds: [*drafted]
      gsm8k: {min: 0.94}

  - name: deepseek-r1-2p1d
    recipe: ../recipes/mi355x/deepseek-r1-2p1d.yaml
    workload: *long
    concurrency: [16, 64, 256]
    gates:
      <<: *gates
      bounds: *transferred

  - name: deepseek-v4-pro-tp8
    description: Prompts with twice as many compressed entries as the indexer keeps.
    recipe: ../recipes/mi355x/deepseek-v4-pro-tp8.yaml
    workload: *long
    concurrency: [4, 16, 64, 256]
    gates:
      <<: *gates
      bounds: [*drafted]
      gsm8k: {min: 0.94}

  - name: glm-5-tp4
    description: Prompts of four times the indexer's top-k, so that attention is sparse.
    recipe: ../recipes/mi355x/glm-5-fp8-tp4.yaml
    workload: *long
    concurrency: [4, 16, 64]
    gates:
      <<: *gates
      bounds: [*drafted]
      gsm8k: {min: 0.92}

  - name: gpt-oss-120b
    recipe: ../recipes/mi355x/gpt-oss-120b.yaml
    workload: *short
    concurrency: [8, 64, 256]
    gates:
      <<: *gates
      mono: true

  - name: minimax-m3-tp4
    recipe: ../recipes/mi355x/minimax-m3-tp4.yaml
    workload: *long
    concurrency: [4, 16, 64]
    gates: *gates

  - name: qwen3-235b-ep8
    recipe: ../recipes/mi355x/qwen3-235b-ep8.yaml
    workload: *long
    concurrency: [4, 16, 64, 256]
    gates: *gates
