version: 1
cells:
  - &ablation
    name: cpu-ablation
    description: >-
      Each P/D switch alone, and all three, against none. Six streams keep decode stepping while short
      requests arrive one at a time. The KV moves through shared memory.
    recipe: ../recipes/cpu/1p1d.yaml
    overrides:
      switches: &none {ATOMLIKE_KV_POLL_FRESH_WAIT_MS: 0, ATOMLIKE_PD_EARLY_T0: 0, ATOMLIKE_PD_PROMPT_IDS_B64: 0}
    variants:
      all-off: {}
      fresh-poll-1ms: {switches: {ATOMLIKE_KV_POLL_FRESH_WAIT_MS: 1}}
      fresh-poll-5ms: {switches: {ATOMLIKE_KV_POLL_FRESH_WAIT_MS: 5}}
      fresh-poll-40ms: {switches: {ATOMLIKE_KV_POLL_FRESH_WAIT_MS: 40}}
      early-t0: {switches: {ATOMLIKE_PD_EARLY_T0: 1}}
      base64-ids: {switches: {ATOMLIKE_PD_PROMPT_IDS_B64: 1}}
      all-on:
        switches: {ATOMLIKE_KV_POLL_FRESH_WAIT_MS: 5, ATOMLIKE_PD_EARLY_T0: 1, ATOMLIKE_PD_PROMPT_IDS_B64: 1}
    decode-load: 6
    workload:
      # Lengths vary, so that requests reach decode at every point of its step.
      random-input-len: 48
      random-range-ratio: 0.33
      random-output-len: 6
      num-prompts: 60
      num-warmups: 2
      ignore-eos: true
    concurrency: [1]
    gates:
      error-rate: 0
      mono: true
      bounds:
        - {figure: kv_load_failures, max: 0}
        - {variant: all-on, figure: ttft_beyond_load_ms, max: 3}
      ratios:
        - {variant: fresh-poll-1ms, figure: landed_to_schedulable_steps, max: 1}
        - {variant: fresh-poll-5ms, figure: landed_to_schedulable_steps, max: 1}
        - {variant: fresh-poll-40ms, figure: landed_to_schedulable_steps, max: 0.5}
        # No switch may make it worse. Variants run one after another, and 15% is left for a machine's drift.
        - {figure: server_ttft_ms, max: 1.15}
        - {variant: early-t0, figure: landed_to_first_token_ms, max: 0.9}
        - {variant: all-on, figure: landed_to_first_token_ms, max: 0.6}

  - <<: *ablation
    name: cpu-ablation-mooncake
    description: The same comparison, with the KV moving over Mooncake's TCP.
    overrides:
      switches: *none
      secrets: {ATOMLIKE_PD_SECRET: {}}  # One is made up if the variable is not set.
      flags:
        kv-transfer-config: {kv_connector: mooncake, protocol: tcp}
