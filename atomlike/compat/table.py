"""The settings of vLLM, SGLang and ATOM that are not simply ours, and what becomes of each.

`rules.py` explains the notation. After a change, `python -m tests.compat.page` rewrites docs/migrating.md.
"""

from atomlike.compat import absent, kv_table, rewrites, speculation
from atomlike.compat.rules import Ignored, JsonObject, Keep, Rewrite, Rule, Same, Sets

_USUAL = Sets({})
_KERNELS = Ignored("atomlike chooses its own kernels and collectives")
_GRAPHS = Ignored("atomlike compiles and captures its own graphs")
_SCHEDULER = Ignored("it tunes another engine's scheduler or cache")
_PROCESSES = Ignored("it tunes another engine's processes")
_LOADING = Ignored("it tunes how another engine loads a checkpoint")
_LOGS = Ignored("it tunes another engine's logs, metrics or profiler")
_DETECTED = Ignored("atomlike finds this out from the checkpoint")
_ALWAYS = Ignored("atomlike always has this on")
_TEXT_ONLY = Ignored("atomlike takes only text")

_TRANSLATED = [
    Rule("model-path: model-tag:", Same("model")),
    Rule("tokenizer-path:", Same("tokenizer")),
    Rule("served-model-name+", Rewrite("itself, with one name or several", rewrites.model_names)),
    Rule("tp= tp-size=", Same("tensor_parallel_size")),
    Rule("pp= pp-size=", Same("pipeline_parallel_size")),
    Rule("dp= dp-size=", Same("data_parallel_size")),
    Rule("dcp= dcp-size=", Same("decode_context_parallel_size")),
    Rule(
        "ep? ep-size= expert-parallel-size=",
        Rewrite("`--enable-expert-parallel` over all TP ranks, unless the size is 1", rewrites.expert_ranks),
    ),
    Rule("enable-ep-moe", Same("enable_expert_parallel")),
    Rule(
        "enable-dp-attention",
        Rewrite(
            "plain TP with a notice, but refused if `-dp` is above 1",
            rewrites.dp_attention,
            (absent.DP_ATTENTION,),
        ),
    ),
    Rule("context-length=", Same("max_model_len")),
    Rule("max-model-len=", rewrites.token_count("max_model_len"), {"-1 auto": Sets({"max_model_len": None})}),
    Rule("max-num-batched-tokens=", rewrites.token_count("max_num_batched_tokens")),
    Rule("chunked-prefill-size=", Same("max_num_batched_tokens"), {"-1": _SCHEDULER}),
    Rule("max-running-requests=", Same("max_num_seqs")),
    Rule("mem-fraction-static= device-memory-utilization=", Same("gpu_memory_utilization")),
    Rule("page-size=", Same("block_size"), {"1": _SCHEDULER}),
    Rule("num-gpu-blocks-override=", Same("num_kv_blocks")),
    Rule("max-total-tokens=", Rewrite("`--num-kv-blocks`, for that many tokens", rewrites.cache_tokens)),
    Rule("disable-radix-cache", Sets({"enable_prefix_caching": False})),
    Rule("disable-cuda-graph", Same("enforce_eager")),
    Rule("cudagraph-mode=", _GRAPHS, {"none": Sets({"enforce_eager": True})}),
    Rule("random-seed=", Same("seed")),
    Rule("shutdown-timeout=", Same("drain_timeout")),
    Rule("json-model-override-args=", Same("hf_overrides")),
    Rule("rope-scaling=", Same("hf_overrides.rope_scaling")),
    Rule("rope-theta=", Same("hf_overrides.rope_theta")),
    Rule("generation-config:", Keep(), {"vllm": Sets({"generation_config": "none"})}),
    Rule(
        "sampling-defaults=",
        absent.REQUEST_DEFAULTS,
        {"model": Sets({"generation_config": "auto"}), "openai": _USUAL},
    ),
    Rule("profiler-config=", JsonObject(_LOGS)),
    Rule("profiler-config.torch-profiler-dir:", Same("torch_profiler_dir")),
    Rule("structured-outputs-config=", JsonObject(absent.GRAMMAR_OPTIONS)),
    Rule("structured-outputs-config.reasoning-parser:", Same("reasoning_parser")),
    # Weights and number formats.
    Rule(
        "dtype=",
        Keep(),
        {
            "half fp16 float16": Sets({"dtype": "float16"}),
            "bf16 bfloat16": Sets({"dtype": "bfloat16"}),
            "float fp32 float32": Sets({"dtype": "float32"}),
        },
    ),
    Rule(
        "index-cache-dtype=",
        Rewrite(
            "nothing if it is the KV cache's type, and refused otherwise",
            rewrites.index_cache_dtype,
            (absent.INDEX_CACHE_TYPE,),
        ),
    ),
    Rule(
        "kv-cache-dtype=",
        Keep(),
        {
            "fp8_e4m3": Sets({"kv_cache_dtype": "fp8"}),
            "bfloat16": Sets({"kv_cache_dtype": "bf16"}),
            "float16 fp8_e5m2 fp8_inc fp8_ds_mla fp4_e2m1 nvfp4": absent.FORMATS,
        },
    ),
    Rule("q=", Same("quantization")),
    Rule(
        "quantization=",
        Keep(),
        {
            "none": Sets({"quantization": None}),
            "ptpc_fp8 fp8_per_channel": Sets({"quantization": "fp8"}),
            "fp8_per_block": Sets(
                {
                    "online_quant_config.global_quant_config": "per_block_fp8",
                    "online_quant_config.exclude_layer": "lm_head",
                }
            ),
            "compressed-tensors quark fbgemm_fp8 awq awq_marlin gptq gptq_marlin moe_wna16 modelopt "
            "modelopt_fp8 modelopt_fp4 petit_nvfp4": _DETECTED,
            "marlin bitsandbytes w4afp8 w8a8_int8 w8a8_fp8 fp8_per_tensor mxfp8 experts_int8 "
            "torchao": absent.FORMATS,
            "gguf": absent.LOADERS,
        },
    ),
    Rule(
        "additional-config.online-quant-config= model-loader-extra-config.online-quant-config=",
        Same("online_quant_config"),
    ),
    Rule(
        "quantization-config=",
        Rewrite(
            "`--online-quant-config`, from the keys `linear`, `moe`, `targets` and `ignore`",
            rewrites.formats_by_layer,
        ),
    ),
    Rule("load-dummy?", Keep(), {"empty zero xavier": Sets({"load_dummy": True})}),
    Rule(
        "load-format=",
        absent.LOADERS,
        {
            "dummy": Sets({"load_dummy": True}),
            "auto hf safetensors": _USUAL,
            "fastsafetensors runai_streamer instanttensor": _LOADING,
        },
    ),
    Rule("model-loader-extra-config=", JsonObject(_LOADING)),
    Rule("additional-config=", JsonObject(absent.PLUGINS)),
    # Speculative decoding.
    Rule("sc=", Same("speculative_config")),
    Rule("speculative-config=", JsonObject(absent.DRAFTERS)),
    Rule("speculative-algorithm= speculative-algo= spec-method= speculative-config.method=", Same("method")),
    Rule(
        "method=",
        absent.DRAFTERS,
        {
            "ngram ngram_gpu": Sets({"method": "ngram"}),
            "draft draft_model standalone": Sets({"method": "draft"}),
            "mtp nextn deepseek_mtp glm4_moe_mtp glm4_moe_lite_mtp mimo_mtp mimo_v2_mtp qwen3_next_mtp "
            "qwen3_5_mtp": Sets({"method": "mtp"}),
            "eagle3": Sets({"method": "eagle3"}),
            "dspark": Sets({"method": "dspark"}),
            "eagle": Rewrite(
                "`--method mtp`, as in SGLang, but refused with a draft model", speculation.eagle
            ),
        },
    ),
    Rule(
        "speculative-config.model: spec-model: speculative-draft-model-path: speculative-draft-model:",
        Same("speculative_model"),
    ),
    Rule(
        "speculative-model:",
        Rewrite(
            "`--draft-model`. Unless a method is given, it is `eagle3` or `dspark` if the checkpoint's name "
            "has that word, and otherwise `draft`",
            speculation.draft_model,
        ),
        {"ngram [ngram]": Sets({"method": "ngram"})},
    ),
    Rule("speculative-config.revision: speculative-draft-model-revision:", Same("draft_revision")),
    Rule(
        "speculative-config.num-speculative-tokens= spec-tokens= speculative-dspark-block-size=",
        Same("num_speculative_tokens"),
    ),
    Rule(
        "speculative-num-steps=",
        Rewrite("`--num-speculative-tokens`, except with DSpark", speculation.draft_steps),
    ),
    Rule(
        "speculative-num-draft-tokens=",
        Rewrite("`--num-speculative-tokens` of one less, unless that is given", speculation.verified_tokens),
    ),
    Rule(
        "speculative-eagle-topk=",
        Rewrite(
            "nothing, but refused above 1 with MTP, EAGLE3 or DSpark",
            speculation.branches,
            (absent.DRAFT_TREES,),
        ),
    ),
    Rule(
        "speculative-config.enable-adaptive-verification", Sets({"dspark_config.confidence_schedule": True})
    ),
    Rule(
        "speculative-config.rejection-sample-method=",
        Rewrite("nothing, but the `synthetic_*` keys need `synthetic`", speculation.rejection_sampling),
    ),
    Rule(
        "speculative-config.synthetic-acceptance-length=",
        speculation.synthetic("spec_decode_acceptance_length"),
    ),
    Rule(
        "speculative-config.synthetic-acceptance-rate=", speculation.synthetic("spec_decode_acceptance_rate")
    ),
    Rule(
        "speculative-config.synthetic-acceptance-rates=",
        Rewrite(
            "`--spec-decode-acceptance-length` of 1 plus their sum, which has the same mean",
            speculation.synthetic_rates,
        ),
    ),
    Rule(
        "enable-priority-scheduling",
        Rewrite(
            "nothing, if low values go first; otherwise refused",
            rewrites.priority_order,
            (absent.HIGH_FIRST,),
        ),
    ),
]

_IGNORED = [
    Rule(
        """attention-backend= prefill-attention-backend= decode-attention-backend= attention-config= ac=
        sampling-backend= moe-backend= moe-runner-backend= moe-a2a-backend= linear-backend= mamba-backend=
        linear-attn-backend= gdn-prefill-backend= fp8-gemm-backend= kernel-config= all2all-backend?
        deepep-mode= dcp-comm-backend= dcp-config= cp-kv-cache-interleave-size= dcp-kv-cache-interleave-size=
        disable-custom-all-reduce disable-cascade-attn disable-shared-experts-fusion enable-symm-mem
        enable-nccl-nvls enable-p2p-check enable-flashinfer-autotune enable-flashinfer-allreduce-fusion
        enable-aiter-allreduce-fusion triton-attention-num-kv-splits= enable-dp-lm-head moe-dense-tp-size=
        eplb-enable enable-eplb eplb-config= ep-num-redundant-experts= expert-placement-strategy=
        grammar-backend= guided-decoding-backend= structured-outputs-config.backend=""",
        _KERNELS,
    ),
    Rule(
        """compilation-config= cc= optimization-level= level= performance-mode= cudagraph-capture-sizes+
        cuda-graph-sizes+ max-cudagraph-capture-size= max-seq-len-to-capture= cuda-graph-bs+
        cuda-graph-max-bs= cuda-graph-bs-decode+ cuda-graph-max-bs-decode= cuda-graph-config=
        disable-cuda-graph-padding disable-piecewise-cuda-graph disable-prefill-cuda-graph
        enable-torch-compile torch-compile-max-bs=""",
        _GRAPHS,
    ),
    Rule("enable-tbo?", _SCHEDULER, {"prefill all": _SCHEDULER}),
    Rule(
        """async-scheduling disable-overlap-schedule enable-chunked-prefill enable-mixed-chunk
        max-prefill-tokens= long-prefill-token-threshold= attn-prefill-chunk-size= max-num-partial-prefills=
        scheduler-delay-factor= num-scheduler-steps= num-continuous-decode-steps= scheduler-recv-interval=
        schedule-policy= schedule-conservativeness= stream-interval= swap-space= preemption-mode=
        enable-dbo enable-two-batch-overlap enable-rapidserve disagg-constrained disagg-prefill-max-num-seqs=
        dp-load-balance= load-balance-method= prefix-caching-hash-algo= radix-eviction-policy=
        disable-chunked-prefix-cache disable-hybrid-kv-cache-manager swa-full-tokens-ratio= mamba-cache-mode=
        mamba-block-size= mamba-full-memory-ratio= max-mamba-cache-size= mamba-radix-cache-strategy=
        state-checkpoint-interval-tokens= use-v2-block-manager""",
        _SCHEDULER,
    ),
    Rule("distributed-executor-backend=", _PROCESSES, {"external_launcher": absent.NODES}),
    Rule(
        """api-server-count= asc= tokenizer-worker-num= disable-frontend-multiprocessing watchdog-timeout=
        dist-timeout= distributed-timeout-seconds= nccl-port= timeout-keep-alive= skip-server-warmup
        sleep-on-idle""",
        _PROCESSES,
    ),
    Rule(
        """model-impl= safetensors-load-strategy= max-parallel-loading-workers= use-tqdm-on-load
        ignore-patterns+ weight-loader-disable-mmap allow-deprecated-quantization""",
        _LOADING,
    ),
    Rule(
        """disable-log-stats uvicorn-log-level= log-level-http= disable-uvicorn-access-log
        disable-access-log-for-endpoints= decode-log-interval= show-time-cost enable-mfu-metrics
        enable-server-load-tracking enable-request-time-stats-logging mark-trace""",
        _LOGS,
    ),
    Rule(
        "disable-log-requests enable-log-requests log-requests log-requests-level= max-log-len=",
        Ignored("the log has a line for each request at the level info, and never a prompt"),
    ),
    Rule(
        """ngram-prompt-lookup-max= ngram-prompt-lookup-min=
        speculative-config.prompt-lookup-max= speculative-config.prompt-lookup-min=
        speculative-config.draft-tensor-parallel-size= speculative-config.max-model-len=
        speculative-config.enforce-eager= speculative-config.disable-by-batch-size=
        speculative-config.draft-sample-method= speculative-config.attention-backend=
        speculative-config.moe-backend= speculative-config.quantization= speculative-config.kv-cache-dtype=
        speculative-config.disable-padded-drafter-batch speculative-config.use-local-argmax-reduction
        speculative-config.dspark-draft-topk= speculative-config.num-speculative-tokens-per-batch-size=
        speculative-attention-mode= speculative-draft-attention-backend= speculative-moe-runner-backend=
        speculative-moe-a2a-backend= speculative-draft-model-quantization= speculative-draft-kv-cache-dtype=
        speculative-draft-window-size= speculative-token-map: speculative-use-rejection-sampling
        speculative-adaptive speculative-adaptive-config: speculative-dspark-sps-table-path:
        speculative-dspark-confidence-sts-path: speculative-dspark-align-verify-tokens-to-graph-tier
        enable-multi-layer-eagle""",
        speculation.DRAFTING,
    ),
    Rule("enable-linear-replayssm-spec", Ignored("ATOMLIKE_ENABLE_REPLAYSSM=1 turns ReplaySSM on")),
    Rule("chat-template-content-format=", _DETECTED),
    Rule(
        """enable-auto-tool-choice enable-reasoning enable-prompt-tokens-details enable-cache-report
        enable-metrics enable-request-id-headers is-embedding""",
        _ALWAYS,
    ),
    Rule(
        "scheduling-policy= schedule-low-priority-values-first",
        Ignored("a request's priority always counts, and the lowest goes first"),
    ),
    Rule(
        "enable-sleep-mode enable-memory-saver",
        Ignored("an engine can always sleep, and over HTTP that needs --enable-admin-routes"),
    ),
    Rule(
        """language-model-only limit-mm-per-prompt= allowed-media-domains+ mm-processor-kwargs=
        mm-processor-cache-gb= mm-processor-cache-type= mm-encoder-tp-mode= mm-attention-backend=
        skip-mm-profiling disable-mm-preprocessor-cache""",
        _TEXT_ONLY,
    ),
]

_REFUSED = [
    Rule("speculative-config.parallel-drafting speculative-dflash-block-size=", absent.DRAFTERS),
    Rule("speculative-config.speculative-token-tree=", absent.DRAFT_TREES),
    Rule(
        "speculative-accept-threshold-single= speculative-accept-threshold-acc=",
        absent.LOSSY_ACCEPTANCE,
        {"1 1.0": _USUAL},
    ),
    Rule("calculate-kv-scales quantization-param-path: torchao-config=", absent.FORMATS),
    Rule(
        "mamba-cache-dtype= mamba-ssm-cache-dtype= mamba-ssm-dtype=", absent.FORMATS, {"auto float32": _USUAL}
    ),
    Rule("cpu-offload-gb=", absent.WEIGHT_OFFLOAD, {"0 0.0": _USUAL}),
    Rule("config-format=", absent.LOADERS, {"auto hf": _USUAL}),
    Rule("hf-config-path:", absent.LOADERS),
    Rule("tokenizer-mode=", absent.TOKENIZER_MODES, {"auto hf": _USUAL, "slow": _LOADING}),
    Rule("prefill-context-parallel-size= pcp= attn-cp-size=", absent.PREFILL_CP, {"1": _USUAL}),
    Rule("nnodes=", absent.NODES, {"1": _USUAL}),
    Rule("node-rank=", absent.NODES, {"0": _USUAL}),
    Rule(
        """dist-init-addr: master-addr: master-port= headless data-parallel-size-local= data-parallel-rank=
        data-parallel-start-rank= data-parallel-address: data-parallel-rpc-port= data-parallel-hybrid-lb""",
        absent.NODES,
    ),
    Rule("base-gpu-id=", absent.DEVICES, {"0": _USUAL}),
    Rule("gpu-id-step=", absent.DEVICES, {"1": _USUAL}),
    Rule("device-ids=", absent.DEVICES),
    Rule("download-dir: hf-token? code-revision:", absent.HUB),
    Rule("enable-lora lora-modules+ lora-paths+ max-loras= max-lora-rank= max-cpu-loras=", absent.LORA),
    Rule("enable-multimodal allowed-local-media-path: enable-prompt-embeds enable-mm-embeds", absent.MEDIA),
    Rule(
        "task= runner= convert=",
        absent.POOLING,
        {"auto none generate": _USUAL, "embed embedding pooling": _ALWAYS},
    ),
    Rule("pooler-config= override-pooler-config=", absent.POOLING),
    Rule(
        """middleware: tool-parser-plugin: reasoning-parser-plugin: tool-server: logits-processors+
        enable-custom-logit-processor worker-cls: worker-extension-cls: scheduler-cls:
        weight-transfer-config=""",
        absent.PLUGINS,
    ),
    Rule("logprobs-mode=", absent.OUTPUTS, {"raw_logprobs": _USUAL}),
    Rule("enable-return-hidden-states enable-return-routed-experts", absent.OUTPUTS),
    Rule(
        "disable-sliding-window enable-fp32-lm-head enable-deterministic-inference fake-eplb", absent.NUMERICS
    ),
    Rule("response-role=", absent.REQUEST_DEFAULTS, {"assistant": _USUAL}),
    Rule(
        """return-tokens-as-token-ids enable-force-include-usage allow-auto-truncate
        preferred-sampling-params= exclude-tools-when-tool-choice-none trust-request-chat-template""",
        absent.REQUEST_DEFAULTS,
    ),
    Rule(
        "constrained-json-whitespace-pattern: constrained-json-disable-any-whitespace", absent.GRAMMAR_OPTIONS
    ),
    Rule(
        "otlp-traces-endpoint: collect-detailed-traces+ enable-trace request-log: enable-log-outputs",
        absent.TRACES,
    ),
    # The rest restrict or secure a server, so none of them may ever be ignored.
    Rule(
        """ssl-keyfile: ssl-certfile: ssl-ca-certs: ssl-cert-reqs= ssl-ciphers: ssl-keyfile-password:
        enable-ssl-refresh""",
        absent.TLS,
    ),
    Rule("grpc-mode grpc-port= uds: root-path: fastapi-root-path:", absent.LISTENERS),
    Rule("allowed-methods= allowed-headers=", absent.ACCESS, {"['*']": _USUAL}),
    Rule("admin-api-key: allow-credentials disable-fastapi-docs tokens-only", absent.ACCESS),
    Rule("max-logprobs=", absent.LIMITS, {"20": _USUAL}),
    Rule(
        """max-queued-requests= max-num-queued-reqs= max-num-queued-tokens= kv-cache-memory-bytes=
        h11-max-header-count= h11-max-incomplete-event-size=""",
        absent.LIMITS,
    ),
]

TABLE = (*_TRANSLATED, *kv_table.KV_RULES, *_IGNORED, *_REFUSED)
RULES = {name: rule for rule in TABLE for name in rule.marks}
