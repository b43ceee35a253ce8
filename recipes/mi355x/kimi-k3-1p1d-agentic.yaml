version: 1
name: kimi-k3-1p1d-agentic
description: |
  Kimi-K3 for long agentic prompts, on two nodes. A PP8 prefill pipelines the chunks of one prompt, and a
  TP8 x DCP8 decode holds each token's latent cache once, not eight times. The three P/D switches are on.
  Decode takes the standard path, because mono is refused with DCP behind a connector.
  DSpark drafts 4 tokens a step, and ReplaySSM saves keeping a recurrent state for each of them.
  Prefill keeps evicted KV and recurrent states in 1 TiB of its node's memory.
run_on_hardware: false  # It has been planned and rehearsed, but not run on an MI355X.

hardware:
  device: mi355x
  devices_per_node: 8
  host_memory_gb: 1500  # This is an assumption, which `plan` checks the host tier against. Put in your nodes' own.

roles:
  prefill:
    replicas: 1
    nodes: 1
    flags:
      pipeline-parallel-size: 8
      max-num-seqs: 32
      <<: &both
        max-model-len: 1048576
        kv-cache-dtype: fp8
        block-size: 128
        gpu-memory-utilization: 0.93
        trust-remote-code: true
        method: dspark  # Prefill loads the drafter too, because the draft's cache rows travel with the KV.
        draft-model: Inferact/Kimi-K3-DSpark
        num-speculative-tokens: 4
        kv-transfer-config: {kv_connector: mooncake, protocol: rdma}
    tiers: {host-gib: 1024}  # Sessions come back to prefill, which then loads what its GPUs have evicted.
    switches: &switches
      ATOMLIKE_ENABLE_REPLAYSSM: 1
      ATOMLIKE_KV_POLL_FRESH_WAIT_MS: 5  # A longer wait gains a little more, but holds up every stream for longer.
      ATOMLIKE_PD_EARLY_T0: 1  # Stream the first token (T0) when the KV arrives. The second is no sooner.
      ATOMLIKE_PD_PROMPT_IDS_B64: 1  # Pass prompt ids as packed int32, which matters only for long prompts.
  decode:
    replicas: 1
    nodes: 1
    flags:
      tensor-parallel-size: 8
      decode-context-parallel-size: 8
      max-num-seqs: 96
      <<: *both
    switches: *switches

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
  name: moonshotai/Kimi-K3
  config:  # This is used only to validate, plan and rehearse. Servers read the checkpoint's own.
    architectures: [KimiK3ForConditionalGeneration]
    model_type: kimi_k3
    dtype: bfloat16
    text_config:
      model_type: kimi_linear
      vocab_size: 163840
      hidden_size: 7168
      intermediate_size: 33792
      num_hidden_layers: 93
      max_position_embeddings: 1048576
      rms_norm_eps: 1.0e-5
      tie_word_embeddings: false
      hidden_act: situ
      activation_situ_beta: 4.0
      activation_situ_linear_beta: 25.0
      attn_res_block_size: 12
      num_attention_heads: 96
      num_key_value_heads: 96
      q_lora_rank: 1536
      kv_lora_rank: 512
      qk_nope_head_dim: 128
      qk_rope_head_dim: 64
      v_head_dim: 128
      mla_use_nope: true
      mla_use_output_gate: true
      linear_attn_config:
        num_heads: 96
        head_dim: 128
        short_conv_kernel_size: 4
        gate_lower_bound: -5.0
        use_full_rank_gate: true
        full_attn_layers: [4, 8, 12, 16, 20, 24, 28, 32, 36, 40, 44, 48, 52, 56, 60, 64, 68, 72, 76, 80, 84,
                           88, 92, 93]
        kda_layers: [1, 2, 3, 5, 6, 7, 9, 10, 11, 13, 14, 15, 17, 18, 19, 21, 22, 23, 25, 26, 27, 29, 30, 31,
                     33, 34, 35, 37, 38, 39, 41, 42, 43, 45, 46, 47, 49, 50, 51, 53, 54, 55, 57, 58, 59, 61,
                     62, 63, 65, 66, 67, 69, 70, 71, 73, 74, 75, 77, 78, 79, 81, 82, 83, 85, 86, 87, 89, 90, 91]
      first_k_dense_replace: 1
      num_experts: 896
      num_experts_per_token: 16
      num_shared_experts: 2
      num_expert_group: 1
      topk_group: 1
      moe_intermediate_size: 3072
      routed_expert_hidden_size: 3584
      latent_moe_use_norm: true
      moe_router_activation_func: sigmoid
      moe_renormalize: true
      routed_scaling_factor: 1.0
      quantization_config:
        quant_method: compressed-tensors
        format: mxfp4-pack-quantized
        config_groups:
          group_0:
            targets: [Linear]
            weights: {type: float, num_bits: 4, strategy: group, group_size: 32, symmetric: true}
        ignore:  # Only the routed experts are quantized.
          - 're:.*self_attn.*'
          - 're:.*shared_experts.*'
          - 're:.*mlp\.(gate|up|gate_up|down)_proj.*'
          - 're:.*block_sparse_moe\.(gate$|routed_expert_)'
          - 're:.*lm_head.*'
  draft_configs:  # The same goes for the drafter's.
    Inferact/Kimi-K3-DSpark:
      architectures: [K3DSparkModel]
      model_type: k3_dspark
      dtype: bfloat16
      vocab_size: 163840
      draft_vocab_size: 163840
      hidden_size: 7168
      intermediate_size: 14336
      num_hidden_layers: 5
      rms_norm_eps: 1.0e-5
      num_attention_heads: 64
      q_lora_rank: 1536
      kv_lora_rank: 512
      qk_nope_head_dim: 128
      qk_rope_head_dim: 64
      v_head_dim: 128
      mla_use_nope: false
      mla_use_output_gate: false
      rope_parameters: {rope_type: yarn, rope_theta: 50000, factor: 32, original_max_position_embeddings: 32768,
                        beta_fast: 32, beta_slow: 1, mscale: 1.0, mscale_all_dim: 1.0}
      target_hidden_size: 7168
      target_num_hidden_layers: 93
      target_layer_ids: [2, 23, 47, 71, 89]
      num_target_layers: 5
      mask_token_id: 163837
      markov_rank: 256
      markov_head_type: vanilla
      enable_confidence_head: true
      confidence_head_with_markov: true
