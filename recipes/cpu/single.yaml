version: 1
name: cpu-single
description: One small chat model on one server, with every core of this machine.
run_on_hardware: true  # It has been run on two cores of an AMD EPYC (Zen 5).

hardware:
  device: cpu

roles:
  unified:
    replicas: 1
    flags:
      max-num-seqs: 64
    switches:
      ATOMLIKE_MONO_ENABLE: 1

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
