version: 1
name: deepseek-v4-pro-tp8
description: |
  DeepSeek-V4-Pro with its FP4 experts, its FP8 attention and an FP8 cache, as one TP8 server on one node.
  The model's MTP layer drafts 3 tokens a step.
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
  name: deepseek-ai/DeepSeek-V4-Pro
  config:  # This is used only to validate, plan and rehearse. Servers read the checkpoint's own.
    architectures: [DeepseekV4ForCausalLM]
    model_type: deepseek_v4
    dtype: bfloat16
    vocab_size: 129280
    hidden_size: 7168
    num_hidden_layers: 61
    num_nextn_predict_layers: 1
    max_position_embeddings: 1048576
    rms_norm_eps: 1.0e-6
    tie_word_embeddings: false
    hidden_act: silu
    swiglu_limit: 10.0
    hc_mult: 4
    hc_sinkhorn_iters: 20
    hc_eps: 1.0e-6
    num_attention_heads: 128
    num_key_value_heads: 1
    head_dim: 512
    qk_rope_head_dim: 64
    q_lora_rank: 1536
    o_groups: 16
    o_lora_rank: 1024
    sliding_window: 128
    # The last of these belongs to the MTP layer.
    compress_ratios: [128, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4,
                      128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4,
                      128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 0]
    index_n_heads: 64
    index_head_dim: 128
    index_topk: 1024
    rope_theta: 10000
    compress_rope_theta: 160000
    rope_scaling: {type: yarn, factor: 16, original_max_position_embeddings: 65536, beta_fast: 32, beta_slow: 1}
    n_routed_experts: 384
    num_experts_per_tok: 6
    n_shared_experts: 1
    num_hash_layers: 3
    topk_method: noaux_tc
    scoring_func: sqrtsoftplus
    norm_topk_prob: true
    moe_intermediate_size: 3072
    routed_scaling_factor: 2.5
    expert_dtype: fp4
    quantization_config: {quant_method: fp8, fmt: e4m3, activation_scheme: dynamic, scale_fmt: ue8m0,
                          weight_block_size: [128, 128]}
