version: 1
name: cpu-1p1d
description: |
  A prefill server, a decode server and the router on one machine, with KV passed through shared memory and
  the three P/D switches on. Each server has one core; raise `threads` on a larger machine.
run_on_hardware: true  # It has been run on two cores of an AMD EPYC (Zen 5).

hardware:
  device: cpu

roles:
  prefill:
    replicas: 1
    flags: &flags
      threads: 1
      max-num-seqs: 64
      num-kv-blocks: 4096
      kv-transfer-config: {kv_connector: shm}
    switches: &switches
      ATOMLIKE_KV_POLL_FRESH_WAIT_MS: 5  # A longer wait gains a little more, but holds up every stream for longer.
      ATOMLIKE_PD_EARLY_T0: 1  # Stream the first token (T0) when the KV arrives. The second is no sooner.
      ATOMLIKE_PD_PROMPT_IDS_B64: 1  # Pass prompt ids as packed int32, which matters only for long prompts.
  decode:
    replicas: 1
    flags: *flags
    switches: *switches

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  config:  # This is used only to validate, plan and rehearse. Servers read the checkpoint's own.
    architectures: [LlamaForCausalLM]
    model_type: llama
    dtype: bfloat16
    vocab_size: 49152
    hidden_size: 576
    intermediate_size: 1536
    num_hidden_layers: 30
    max_position_embeddings: 8192
    rms_norm_eps: 1.0e-5
    tie_word_embeddings: true
    hidden_act: silu
    num_attention_heads: 9
    num_key_value_heads: 3
    rope_theta: 100000
