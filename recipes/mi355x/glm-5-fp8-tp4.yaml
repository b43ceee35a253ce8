version: 1
name: glm-5-fp8-tp4
description: |
  GLM-5.2 with its FP8 weights and an FP8 cache, as one TP4 server on half of a node. Each card then has 16
  heads, which fill a tile of sparse attention. The model's MTP layer drafts 3 tokens a step.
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
      max-num-seqs: 256
      method: mtp
      num-speculative-tokens: 3

secrets:
  ATOMLIKE_API_KEY: {kubernetes_secret: atomlike, key: api-key}

slurm:
  time_limit: 24:00:00  # The job waits in the queue for ever if this is more than the partition allows.

kubernetes:
  cache_volume: atomlike-cache  # This claim keeps checkpoints and compiled kernels. Make it ReadWriteMany.
  tolerations: [{key: amd.com/gpu, operator: Exists, effect: NoSchedule}]

model:
  name: zai-org/GLM-5.2-FP8
  config:  # This is used only to validate, plan and rehearse. Servers read the checkpoint's own.
    architectures: [GlmMoeDsaForCausalLM]
    model_type: glm_moe_dsa
    dtype: bfloat16
    vocab_size: 154880
    hidden_size: 6144
    intermediate_size: 12288
    num_hidden_layers: 78
    num_nextn_predict_layers: 1
    max_position_embeddings: 1048576
    rms_norm_eps: 1.0e-5
    tie_word_embeddings: false
    hidden_act: silu
    num_attention_heads: 64
    num_key_value_heads: 64
    q_lora_rank: 2048
    kv_lora_rank: 512
    qk_nope_head_dim: 192
    qk_rope_head_dim: 64
    v_head_dim: 256
    rope_theta: 8000000
    index_n_heads: 32
    index_head_dim: 128
    index_topk: 2048
    index_topk_freq: 4  # The first three layers have an indexer, and then every fourth.
    index_skip_topk_offset: 3
    index_share_for_mtp_iteration: true
    first_k_dense_replace: 3
    n_routed_experts: 256
    num_experts_per_tok: 8
    n_shared_experts: 1
    n_group: 1
    topk_group: 1
    topk_method: noaux_tc
    scoring_func: sigmoid
    norm_topk_prob: true
    moe_intermediate_size: 2048
    routed_scaling_factor: 2.5
    quantization_config: {quant_method: fp8, fmt: e4m3, activation_scheme: dynamic, weight_block_size: [128, 128]}
