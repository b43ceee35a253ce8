# atomlike on AMD's ROCm build of torch, with AITER and Mooncake. docs/docker.md says how to run it.
ARG BASE=rocm/pytorch:rocm7.2.4_ubuntu24.04_py3.12_pytorch_release_2.10.0
FROM ${BASE}

RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl g++ git ibverbs-providers libcurl4 libibverbs1 \
    && rm -rf /var/lib/apt/lists/*

# The commit that atomlike/ops/aiter follows. An empty value leaves AITER out, and Triton runs every op.
ARG AITER_COMMIT=e4048607a535ace3a2b51ded31b1c8c2d45c0879
# The HIP modules behind the adapters' calls are built now, for these GPUs, because a first start would
# otherwise wait for them. A module that fails to build here is left to that first start.
ARG AITER_ARCHS="gfx942;gfx950"
ARG AITER_MODULES="module_aiter_core module_rmsnorm_quant module_activation module_moe_asm module_quant \
    module_gemm_common module_gemm_a8w8 module_gemm_a8w8_blockscale module_gemm_a8w8_blockscale_cktile \
    module_fmha_v3_varlen_fwd module_moe_sorting_opus module_moe_fmoe_asm module_moe_topk module_mhc \
    module_top_k_per_row \
    module_moe_ck2stages_b16_b16_preshuffle_on_b16_silu_no_mulWeightStage2 \
    module_moe_ck2stages_f8_f8_preshuffle_on_b16_silu_per_token_mulWeightStage2 \
    module_moe_ck2stages_f8_f8_preshuffle_on_b16_silu_per_1x128_mulWeightStage2"
# AITER's set-up can prebuild only far larger sets, so its builder is called for each module. `import aiter`
# needs a GPU, but its `jit` package does not. The MoE variants share the settings of one module.
RUN if [ -n "$AITER_COMMIT" ]; then \
        git clone --filter=blob:none https://github.com/ROCm/aiter.git /opt/aiter \
        && cd /opt/aiter \
        && git checkout "$AITER_COMMIT" \
        && git submodule update --init --recursive \
        && python3 -m pip install --no-cache-dir -r requirements.txt \
        && AITER_USE_SYSTEM_TRITON=1 python3 setup.py develop \
        && for module in $AITER_MODULES; do \
            GPU_ARCHS="$AITER_ARCHS" python3 -c "import inspect, sys; sys.path.insert(0, '/opt/aiter/aiter'); \
                from jit import core; \
                from jit.utils.moe_recipes import get_moe_ck2stages_prebuild_variants as variants; \
                name = sys.argv[1]; \
                variant = {each['md_name']: each for each in variants(core.AITER_CSRC_DIR)}.get(name, {}); \
                settings = core.get_args_of_build('module_moe_ck2stages' if variant else name); \
                settings = {**settings, **variant, 'md_name': name}; \
                assert settings['srcs'], f'AITER has no {name}'; \
                wanted = inspect.signature(core.build_module).parameters; \
                core.build_module(**{key: settings[key] for key in wanted if key in settings})" "$module" \
            || echo "WARNING: $module is not prebuilt, so its first use will build it" >&2; \
        done \
        && rm -rf /opt/aiter/aiter/jit/build; \
    fi

# The URLs of a NIC vendor's verbs provider and of any packages that it needs, as .deb files. Ubuntu 24.04
# has no provider for AMD Pensando (ionic) NICs. libibverbs loads only providers that have a .driver file.
ARG VERBS_PROVIDER_DEBS=""
RUN if [ -n "$VERBS_PROVIDER_DEBS" ]; then \
        mkdir /tmp/verbs \
        && for url in $VERBS_PROVIDER_DEBS; do \
            curl --fail --location --output "/tmp/verbs/${url##*/}" "$url" || exit 1; \
        done \
        && apt-get update \
        && apt-get install --yes --no-install-recommends --allow-downgrades /tmp/verbs/*.deb \
        && for library in /usr/lib/*/libibverbs/lib*-rdmav*.so; do \
            name="${library##*/lib}"; name="${name%-rdmav*}"; \
            [ -e "/etc/libibverbs.d/$name.driver" ] || echo "driver $name" > "/etc/libibverbs.d/$name.driver"; \
        done \
        && rm -rf /tmp/verbs /var/lib/apt/lists/*; \
    fi

# Another build of Mooncake in place of PyPI's ROCm wheel: anything that `pip install` takes.
ARG MOONCAKE_WHEEL=""
COPY . /opt/atomlike
RUN if [ -n "$MOONCAKE_WHEEL" ]; then \
        python3 -m pip install --no-cache-dir "/opt/atomlike[remote-code]" "$MOONCAKE_WHEEL"; \
    else \
        python3 -m pip install --no-cache-dir "/opt/atomlike[mooncake-rocm,remote-code]"; \
    fi \
    && python3 -c "import torch, triton; assert torch.version.hip, 'the ROCm torch was replaced'"

# The release of Dynamo's runtime and frontend, such as 1.6.1, for recipes whose router is Dynamo's. Their
# dependencies are left out, because they would downgrade pydantic and only Dynamo's other programs need them.
ARG DYNAMO_VERSION=""
RUN if [ -n "$DYNAMO_VERSION" ]; then \
        python3 -m pip install --no-cache-dir --no-deps \
            "ai-dynamo==$DYNAMO_VERSION" "ai-dynamo-runtime==$DYNAMO_VERSION" \
        && python3 -m dynamo.frontend --help > /dev/null; \
    fi

# Checkpoints and compiled kernels: keep this volume, and only the first start compiles. AITER loads a module
# without checking what it was built from, so each commit has a folder of its own.
ENV HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton AITER_JIT_DIR=/cache/aiter/${AITER_COMMIT}
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["atomlike"]
CMD ["doctor"]
