"""What the other engines have and atomlike lacks, each with what to do instead."""

from atomlike.compat.rules import Absent

DRAFTERS = Absent(
    "EAGLE 1 and 2, Medusa, DFlash and other ways to draft",
    "Use `--method` with `mtp`, `eagle3`, `dspark`, `draft` or `ngram`.",
)
DRAFT_TREES = Absent(
    "trees of drafts", "Drop it, and give `--num-speculative-tokens` the length of one chain."
)
LOSSY_ACCEPTANCE = Absent("thresholds that accept drafts which the model would not have chosen")
FORMATS = Absent(
    "other number formats", "docs/quantization.md lists the formats of weights. The KV cache can be `fp8`."
)
RELATIVE_TIERS = Absent(
    "a host tier that is sized in blocks or as a multiple of the KV cache",
    "Give its size with `--hicache-size`, `cpu_bytes_to_use` or `host_gib`.",
)
KV_STORES = Absent(
    "other stores of KV, and other ways to configure them",
    "Give the connector `offload` a `disk_path` or a `mooncake_master`, or use `lmcache_offload`.",
)
BOTH_ROLES = Absent("servers that are both prefill and decode", "Give `kv_producer` or `kv_consumer`.")
TRANSPORTS = Absent("NIXL and other KV transports", "Use the connector `mooncake` or `moriio`.")
WEIGHT_OFFLOAD = Absent("weight offload")
LOADERS = Absent("checkpoint formats other than Hugging Face safetensors")
TOKENIZER_MODES = Absent("built-in chat encoders", "Give a Jinja template with `--chat-template`.")
INDEX_CACHE_TYPE = Absent(
    "a separate type for sparse attention's index keys", "Drop it, and they follow `--kv-cache-dtype`."
)
DP_ATTENTION = Absent(
    "data-parallel attention over several replicas",
    "Give `-tp` the number of GPUs instead, and split an MLA cache among them with `-dcp`.",
)
PREFILL_CP = Absent("prefill context parallelism", "Use `-pp` for long prompts.")
NODES = Absent("flags for starting several nodes", "Start the same line under `torchrun` or `srun`.")
DEVICES = Absent("flags for choosing GPUs", "Set `HIP_VISIBLE_DEVICES` or `CUDA_VISIBLE_DEVICES`.")
HUB = Absent("flags for the hub's cache and token", "Set `HF_HUB_CACHE` or `HF_TOKEN`.")
LORA = Absent("LoRA adapters", "Merge the adapter into the checkpoint.")
MEDIA = Absent("images, audio and embeddings as input")
POOLING = Absent("classification, scoring and pooling overrides", "Embeddings pool as the checkpoint says.")
PLUGINS = Absent("plugins, middleware and tool servers")
OUTPUTS = Absent("hidden states, routed experts, raw logits and processed logprobs as output")
NUMERICS = Absent("switches that change the arithmetic or the routing of experts")
REQUEST_DEFAULTS = Absent(
    "other server-wide changes to requests and replies", "Set the field in each request."
)
GRAMMAR_OPTIONS = Absent("options for the whitespace and the scope of grammars")
HIGH_FIRST = Absent("priorities where the highest goes first", "Add `--schedule-low-priority-values-first`.")
TRACES = Absent("OpenTelemetry traces and logs of prompts", "Follow a request by its `X-Request-Id`.")
TLS = Absent("TLS", "Put the server behind a proxy.")
LISTENERS = Absent("gRPC, Unix sockets and a root path")
ACCESS = Absent(
    "finer access control", "There are `--api-key`, `--allowed-origins` and `--enable-admin-routes`."
)
LIMITS = Absent(
    "adjustable limits on queues, headers, logprobs and cache bytes", "`--num-kv-blocks` sizes the cache."
)
