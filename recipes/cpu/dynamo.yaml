version: 1
name: cpu-dynamo
description: |
  Two workers behind Dynamo's frontend, which sends each prompt to the one that has most of it cached.
  Each keeps evicted KV in host memory. Dynamo opens ports on every interface, so use a private network.
run_on_hardware: true  # It has been run on two cores of an AMD EPYC (Zen 5).

hardware:
  device: cpu

roles:
  unified:
    replicas: 2
    flags: {threads: 1, max-num-seqs: 64, num-kv-blocks: 1024}
    tiers: {host-gib: 1}

router:
  kind: dynamo
  policy: kv_aware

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
