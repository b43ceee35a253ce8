version: 1
name: qwen3-235b-ep8
description: Qwen3-235B-A22B in bf16 on one node. Attention is TP8, and each card holds 16 whole experts a layer.
run_on_hardware: false  # It has been planned and rehearsed, but not run on an MI355X.

hardware:
  device: mi355x
  devices_per_node: 8

roles:
  unified:
    replicas: 1
    nodes: 1
    flags:
      tensor-parallel-size: 8
      enable-expert-parallel: true
      kv-cache-dtype: fp8
      max-num-seqs: 256

secrets:
  ATOMLIKE_API_KEY: {kubernetes_secret: atomlike, key: api-key}

slurm:
  time_limit: 24:00:00  # The job waits in the queue for ever if this is more than the partition allows.

kubernetes:
  cache_volume: atomlike-cache  # This claim keeps checkpoints and compiled kernels. Make it ReadWriteMany.
  tolerations: [{key: amd.com/gpu, operator: Exists, effect: NoSchedule}]

model:
  name: Qwen/Qwen3-235B-A22B-Instruct-2507
  config:  # This is used only to validate, plan and rehearse. Servers read the checkpoint's own.
    architectures: [Qwen3MoeForCausalLM]
    model_type: qwen3_moe
    dtype: bfloat16
    vocab_size: 151936
    hidden_size: 4096
    intermediate_size: 12288
    num_hidden_layers: 94
    max_position_embeddings: 262144
    rms_norm_eps: 1.0e-6
    tie_word_embeddings: false
    hidden_act: silu
    num_attention_heads: 64
    num_key_value_heads: 4
    head_dim: 128
    rope_theta: 5000000
    decoder_sparse_step: 1
    num_experts: 128
    num_experts_per_tok: 8
    norm_topk_prob: true
    moe_intermediate_size: 1536
