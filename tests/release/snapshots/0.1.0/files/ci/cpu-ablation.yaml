version: 1
cells:
  - name: cpu-ablation
    description: >-
      Each P/D switch alone, and all three, against none. Four streams keep decode stepping while short
      requests arrive one at a time.
    recipe: ../recipes/cpu/1p1d.yaml
    overrides:
      switches: {ATOMLIKE_KV_POLL_FRESH_WAIT_MS: 0, ATOMLIKE_PD_EARLY_T0: 0, ATOMLIKE_PD_PROMPT_IDS_B64: 0}
    variants:
      all-off: {}
      # The wait helps only if it outlasts the transfer, so one that does not is shown too.
      fresh-poll-1ms: {switches: {ATOMLIKE_KV_POLL_FRESH_WAIT_MS: 1}}
      fresh-poll: {switches: {ATOMLIKE_KV_POLL_FRESH_WAIT_MS: 10}}
      early-t0: {switches: {ATOMLIKE_PD_EARLY_T0: 1}}
      base64-ids: {switches: {ATOMLIKE_PD_PROMPT_IDS_B64: 1}}
      all-on:
        switches: {ATOMLIKE_KV_POLL_FRESH_WAIT_MS: 10, ATOMLIKE_PD_EARLY_T0: 1, ATOMLIKE_PD_PROMPT_IDS_B64: 1}
    decode-load: 4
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
      ratios:
        - {variant: fresh-poll, figure: landed_to_schedulable_steps, max: 0.75}
        - {variant: early-t0, figure: landed_to_first_token_ms, max: 0.9}
        - {variant: all-on, figure: landed_to_first_token_ms, max: 0.6}
