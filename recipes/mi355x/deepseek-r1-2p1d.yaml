version: 1
name: deepseek-r1-2p1d
description: |
  DeepSeek-R1 FP8 for prompt-heavy traffic, on three nodes: two TP8 prefills feed one TP8 decode. The
  router sends a conversation back to the prefill that has its prefix. The model's MTP layer drafts 3 tokens a step.
run_on_hardware: false  # It has been planned and rehearsed, but not run on an MI355X.

hardware:
  device: mi355x
  devices_per_node: 8

roles:
  prefill:
    replicas: 2
    nodes: 1
    flags: &flags
      tensor-parallel-size: 8
      kv-cache-dtype: fp8
      block-size: 128
      max-num-seqs: 256
      method: mtp  # Prefill runs the MTP layer too, because its cache rows travel with the KV.
      num-speculative-tokens: 3
      kv-transfer-config: {kv_connector: mooncake, protocol: rdma}
    switches: &switches
      ATOMLIKE_KV_POLL_FRESH_WAIT_MS: 5  # A longer wait gains a little more, but holds up every stream for longer.
      ATOMLIKE_PD_EARLY_T0: 1  # Stream the first token (T0) when the KV arrives. The second is no sooner.
      ATOMLIKE_PD_PROMPT_IDS_B64: 1  # Pass prompt ids as packed int32, which matters only for long prompts.
  decode:
    replicas: 1
    nodes: 1
    flags: *flags
    switches: *switches

router:
  policy: prefix_affinity

secrets:
  ATOMLIKE_API_KEY: {kubernetes_secret: atomlike, key: api-key}
  ATOMLIKE_PD_SECRET: {kubernetes_secret: atomlike, key: pd-secret}

slurm:
  time_limit: 24:00:00  # The job waits in the queue for ever if this is more than the partition allows.

kubernetes:
  cache_volume: atomlike-cache  # This claim keeps checkpoints and compiled kernels. Make it ReadWriteMany.
  tolerations: [{key: amd.com/gpu, operator: Exists, effect: NoSchedule}]
  host_network: true  # RDMA needs the NICs' own addresses. With Multus, name a network under `annotations` instead.
  resources: {rdma/hca: 1}  # Use the name that your cluster's RDMA device plugin advertises.

model:
  name: deepseek-ai/DeepSeek-R1
  config:  # This is used only to validate, plan and rehearse. Servers read the checkpoint's own.
    architectures: [DeepseekV3ForCausalLM]
    model_type: deepseek_v3
    dtype: bfloat16
    vocab_size: 129280
    hidden_size: 7168
    intermediate_size: 18432
    num_hidden_layers: 61
    num_nextn_predict_layers: 1
    max_position_embeddings: 163840
    rms_norm_eps: 1.0e-6
    tie_word_embeddings: false
    hidden_act: silu
    num_attention_heads: 128
    num_key_value_heads: 128
    q_lora_rank: 1536
    kv_lora_rank: 512
    qk_nope_head_dim: 128
    qk_rope_head_dim: 64
    v_head_dim: 128
    rope_theta: 10000
    rope_scaling: {type: yarn, factor: 40, original_max_position_embeddings: 4096, beta_fast: 32, beta_slow: 1,
                   mscale: 1.0, mscale_all_dim: 1.0}
    first_k_dense_replace: 3
    n_routed_experts: 256
    num_experts_per_tok: 8
    n_shared_experts: 1
    n_group: 8
    topk_group: 4
    topk_method: noaux_tc
    scoring_func: sigmoid
    norm_topk_prob: true
    moe_intermediate_size: 2048
    routed_scaling_factor: 2.5
    quantization_config: {quant_method: fp8, fmt: e4m3, activation_scheme: dynamic, weight_block_size: [128, 128]}
