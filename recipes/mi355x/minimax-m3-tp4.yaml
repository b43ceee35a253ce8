version: 1
name: minimax-m3-tp4
description: |
  MiniMax-M3 in bf16 with an FP8 cache, as one TP4 server on half of a node. Each card has one KV head. Every
  sparse layer selects for itself, as the model was trained to.
run_on_hardware: false  # It has been planned and rehearsed, but not run on an MI355X.

hardware:
  device: mi355x
  devices_per_node: 8

roles:
  unified:
    replicas: 1
    nodes: 1
    flags:
      tensor-parallel-size: 4
      kv-cache-dtype: fp8
      block-size: 128  # Each run that attention selects is then one block.
      max-num-seqs: 128

secrets:
  ATOMLIKE_API_KEY: {kubernetes_secret: atomlike, key: api-key}

slurm:
  time_limit: 24:00:00  # The job waits in the queue for ever if this is more than the partition allows.

kubernetes:
  cache_volume: atomlike-cache  # This claim keeps checkpoints and compiled kernels. Make it ReadWriteMany.
  tolerations: [{key: amd.com/gpu, operator: Exists, effect: NoSchedule}]

model:
  name: MiniMaxAI/MiniMax-M3
  config:  # This is used only to validate, plan and rehearse. Servers read the checkpoint's own.
    architectures: [MiniMaxM3ForCausalLM]
    model_type: minimax_m3
    dtype: bfloat16
    vocab_size: 200064
    hidden_size: 6144
    num_hidden_layers: 60
    max_position_embeddings: 1048576
    rms_norm_eps: 1.0e-6
    tie_word_embeddings: false
    hidden_act: swigluoai
    num_attention_heads: 64
    num_key_value_heads: 4
    head_dim: 128
    rope_theta: 5000000
    partial_rotary_factor: 0.5
    dense_intermediate_size: 12288
    intermediate_size: 3072
    shared_intermediate_size: 3072
    num_local_experts: 128
    num_experts_per_tok: 4
    routed_scaling_factor: 2.0
    moe_layer_freq: &after_three [0, 0, 0,
      1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
      1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]
    sparse_attention_config:
      sparse_attention_freq: *after_three
      sparse_num_index_heads: 4
      sparse_index_dim: 128
      sparse_block_size: 128
      sparse_topk_blocks: 16
      sparse_local_block: 1
