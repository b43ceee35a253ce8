version: 1
name: gpt-oss-120b
description: gpt-oss-120b with its MXFP4 experts. It fits one card, so a node runs eight replicas behind one port.
run_on_hardware: false  # It has been planned and rehearsed, but not run on an MI355X.

hardware:
  device: mi355x
  devices_per_node: 8

roles:
  unified:
    replicas: 1
    nodes: 1
    flags:
      data-parallel-size: 8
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
  name: openai/gpt-oss-120b
  config:  # This is used only to validate, plan and rehearse. Servers read the checkpoint's own.
    architectures: [GptOssForCausalLM]
    model_type: gpt_oss
    dtype: bfloat16
    vocab_size: 201088
    hidden_size: 2880
    intermediate_size: 2880
    num_hidden_layers: 36
    max_position_embeddings: 131072
    rms_norm_eps: 1.0e-5
    tie_word_embeddings: false
    hidden_act: silu
    swiglu_limit: 7.0
    num_attention_heads: 64
    num_key_value_heads: 8
    head_dim: 64
    attention_bias: true
    sliding_window: 128  # Every other layer uses it, starting with the first.
    rope_theta: 150000
    rope_scaling: {rope_type: yarn, factor: 32.0, original_max_position_embeddings: 4096, beta_fast: 32.0,
                   beta_slow: 1.0, truncate: false}
    num_local_experts: 128
    num_experts_per_tok: 4
    quantization_config:
      quant_method: mxfp4
      modules_to_not_convert: [model.layers.*.self_attn, model.layers.*.mlp.router, model.embed_tokens, lm_head]
