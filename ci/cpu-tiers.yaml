# The last cell needs the public Mooncake trace, FAST25-release/traces/conversation_trace.jsonl in the GitHub
# repository kvcache-ai/Mooncake. Its first 2,000 requests are enough. Name your copy with --dataset-path.
version: 1
x-model: &smollm2-360m {name: HuggingFaceTB/SmolLM2-360M-Instruct}
x-disk: &folder /var/tmp/atomlike-kv  # This must be on a disk, which /tmp often is not.
x-no-errors: &no-errors {figure: kv_tier_errors, max: 0}
cells:
  - name: cpu-tiers-reload
    description: >-
      Prompts of 4,096 tokens come back after the pool has been emptied. The disk tier's files are first
      dropped from the operating system's page cache.
    recipe: ../recipes/cpu/single.yaml
    overrides:
      model: *smollm2-360m
      flags: {num-kv-blocks: 1024}
    variants:
      computed: {}
      host: {tiers: {host-gib: 1}}
      disk: {tiers: {disk-path: *folder, disk-gib: 1}}
    warm-pass: true
    workload: {random-input-len: 4096, random-output-len: 1, num-prompts: 3, token-ids: true}
    concurrency: [1]
    gates:
      bounds:
        - *no-errors
        - {variant: computed, figure: total_cached_tokens, max: 0}
        # Each prompt's last block of 16 tokens is computed, because the first token needs its logits.
        - {variant: host, figure: kv_tier_loaded_tokens, min: 12240}
        - {variant: disk, figure: kv_tier_loaded_tokens, min: 12240}
      ratios:
        - {variant: host, figure: median_ttft_ms, max: 0.02}  # 50 times sooner
        - {variant: disk, figure: median_ttft_ms, max: 0.05}  # 20 times sooner

  - name: cpu-tiers-saving
    description: >-
      In each turn, four streams decode while a new prompt is prefilled, saved to host memory and to disk, and
      answered. Every step of that request is a step of the four streams too, so its end-to-end latency is the
      time that they take for a fixed number of tokens. Both tiers fill early, and evict from then on.
      The variant `same` is a second copy of the control, and shows what noise alone does.
    recipe: ../recipes/cpu/single.yaml
    overrides:
      model: *smollm2-360m
      flags: {num-kv-blocks: 512}
    variants:
      not-saving: {}
      same: {}
      # With loads on, the request would wait for its lookup on disk. The streams would make another token
      # meanwhile, and that step would be counted as time that they had lost.
      saving: {tiers: {host-gib: 0.125, disk-path: *folder, disk-gib: 0.125, load: false}}
    rounds: 108  # Each of the six orders comes 18 times.
    decode-load: 4
    workload:
      {random-input-len: 128, random-output-len: 12, num-prompts: 1, num-warmups: 2, ignore-eos: true, token-ids: true}
    concurrency: [1]
    gates:
      bounds:
        - *no-errors
        # The saving must happen while it is measured. This is 95% of 108 x 128 tokens x 40,960 bytes.
        - {variant: saving, figure: kv_host_saved_bytes, min: 537919488}
        - {variant: saving, figure: kv_disk_saved_bytes, min: 537919488}
        - {figure: kv_tier_dropped_bytes, max: 0}
      ratios:
        - {variant: same, figure: mean_e2el_ms, min: 0.97, max: 1.03}
        - {variant: saving, figure: mean_e2el_ms, max: 1.03}

  - name: cpu-tiers-trace
    description: >-
      2,000 requests of Mooncake's conversation trace, in order and at 1/32 of their length, so that a block of
      the trace is one KV block. The model is tiny and random. The pool holds a tenth of the working set, and
      the largest tier 60% of it.
    recipe: ../recipes/cpu/single.yaml
    overrides:
      flags:
        # A block is 4 KiB, and the working set is 38,000 blocks, or 0.145 GiB.
        num-kv-blocks: 3800
        load-dummy: true
        hf-overrides:
          {num_hidden_layers: 1, hidden_size: 64, intermediate_size: 64, num_attention_heads: 1, num_key_value_heads: 1}
        threads: 1
    variants:
      unbounded: {flags: {num-kv-blocks: 65536}}
      pool-only: {}
      # This model computes a block sooner than any tier can load it, so loads must not be skipped.
      host: {tiers: {host-gib: 0.087, min-load-tokens: 0}}
      host-and-disk: {tiers: {host-gib: 0.029, disk-path: *folder, disk-gib: 0.087, min-load-tokens: 0}}
    workload:
      dataset-name: mooncake
      dataset-path: conversation_trace.jsonl
      num-prompts: 2000
      trace-length-scale: 0.03125
      trace-time-scale: 0
      ignore-eos: true
      token-ids: true
    concurrency: [1]
    gates:
      bounds: [*no-errors]
      ratios:
        - {variant: pool-only, figure: total_cached_tokens, max: 0.5}  # The pool alone would fail the next gates.
        - {variant: host, figure: total_cached_tokens, min: 0.9}
        - {variant: host-and-disk, figure: total_cached_tokens, min: 0.9}
