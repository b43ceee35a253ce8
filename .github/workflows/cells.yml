name: cells

on:
  pull_request:
  push:
    branches: [main]
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      record:
        description: Record new MI355X baselines, to be committed from the artifact
        type: boolean
        default: false

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  cpu:
    runs-on: ubuntu-24.04
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install torch for the CPU
        run: pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
      - name: Checks, tests and rehearsals
        # Some tests make network namespaces, which needs root.
        run: |
          sudo env "PATH=$PATH" .ci/run
          sudo chown --recursive "$USER" .
      - name: Smoke cell
        run: .venv/bin/atomlike cells run ci/cpu-smoke.yaml --out results
      - name: Ablation cell
        # Its gates compare timings, which a shared runner should not hold against a pull request.
        if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
        run: .venv/bin/atomlike cells run ci/cpu-ablation.yaml --out results
      - name: Cells of the KV tiers
        if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
        # The third cell needs a copy of the trace.
        run: .venv/bin/atomlike cells run ci/cpu-tiers.yaml --only cpu-tiers-reload --only cpu-tiers-saving --out results
      - name: Report
        if: ${{ !cancelled() && hashFiles('results/*.json') != '' }}
        run: |
          .venv/bin/atomlike cells report results
          find results -name '*.md' -exec cat {} + >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: cpu-cells
          path: results

  # The runner can submit Slurm jobs, has ROCm torch, and shares its work folder with the GPU nodes.
  # Pull requests never reach it, because they would run their own code on the cluster.
  mi355x:
    if: vars.MI355X_RUNNER == 'true' && (github.event_name == 'schedule' || github.event_name == 'workflow_dispatch')
    runs-on: [self-hosted, mi355x]
    timeout-minutes: 1440 # an hour to build and report, 12 in the queue and 11 to run
    strategy:
      fail-fast: false
      matrix:
        include:
          - {cell: kimi-k3-agentic, nodes: 2}
          - {cell: kimi-k3-mono, nodes: 2}
          - {cell: deepseek-r1-tp8, nodes: 1}
          - {cell: deepseek-r1-2p1d, nodes: 3}
          - {cell: deepseek-v4-pro-tp8, nodes: 1}
          - {cell: glm-5-tp4, nodes: 1}
          - {cell: gpt-oss-120b, nodes: 1}
          - {cell: minimax-m3-tp4, nodes: 1}
          - {cell: qwen3-235b-ep8, nodes: 1}
    steps:
      - uses: actions/checkout@v5
      - name: Build
        run: |
          make build
          .venv/bin/pip install "lm-eval[api]" "transformers>=5" tiktoken "mooncake-transfer-engine-rocm>=0.3.14"
      - name: Run the cell in a Slurm job
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: |
          ATOMLIKE_API_KEY=$(openssl rand -hex 16)
          export ATOMLIKE_API_KEY
          mkdir -p results
          # A job that has queued for too long to end within this run's time limit is dropped.
          sbatch --parsable --wait --exclusive --mem 0 --nodes ${{ matrix.nodes }} --gpus-per-node 8 \
            --time 11:00:00 --deadline now+23hours \
            --output results/job.log --wrap ".venv/bin/atomlike cells run ci/mi355x.yaml --out results \
              --only ${{ matrix.cell }} --require-hardware ${{ inputs.record && '--record' || '' }}" \
            > "$RUNNER_TEMP/slurm-job"
      - name: Give the nodes back
        # Cancelling a run ends only `sbatch --wait`, and leaves the job running.
        if: always()
        run: |
          if [ -s "$RUNNER_TEMP/slurm-job" ]; then
            scancel --quiet "$(cut -d ';' -f 1 "$RUNNER_TEMP/slurm-job")"
          fi
      - name: Report
        if: ${{ !cancelled() }}
        run: |
          cat results/job.log
          .venv/bin/atomlike cells report results
          find results -name '*.md' -exec cat {} + >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: ${{ matrix.cell }}
          path: |
            results
            ci/baselines
