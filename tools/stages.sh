# What tools/test and .ci/run share: timed stages, background jobs and the Python environments.
# Source it from the repository's root.

export PATH="$PWD/target/venv/bin:$PATH"

readonly NEWEST_PYTHON=3.15
readonly NEWEST_PYTHON_PREFIX=target/python-$NEWEST_PYTHON
# The peers and the fuzz targets are compiled without optimization, and share their dependencies.
readonly UNOPTIMIZED=(--locked --target-dir target/unoptimized --config profile.dev.debug=false)
readonly PEERS=(--manifest-path benches/peers/Cargo.toml --workspace "${UNOPTIMIZED[@]}")
# The models use no cipher.
readonly LOOM=(
  --locked --package ndwire-transport --lib --profile test --target-dir target/loom
  --config profile.dev.debug=false --config profile.dev.package.aws-lc-sys.opt-level=0
)

job_ids=()
job_logs=()

# run_stage NAME COMMAND...
run_stage() {
  local name=$1 started_at=$SECONDS
  shift
  echo "=== $name"
  "$@"
  printf '=== %s took %d s, and ended at %(%T)T\n' "$name" $((SECONDS - started_at)) -1
}

# start_job NAME COMMAND...: runs a stage in the background, until wait_for_jobs prints its output.
start_job() {
  local log
  log=$(mktemp)
  # A process group of its own, so that stop_jobs reaches its children.
  set -m
  run_stage "$@" </dev/null >"$log" 2>&1 &
  set +m
  job_ids+=($!)
  job_logs+=("$log")
}

# Fails if any job has.
wait_for_jobs() {
  local status=0
  while ((${#job_ids[@]})); do
    wait "${job_ids[0]}" || status=$?
    cat "${job_logs[0]}"
    rm "${job_logs[0]}"
    job_ids=("${job_ids[@]:1}")
    job_logs=("${job_logs[@]:1}")
    ((status == 0)) || return "$status"
  done
}

stop_jobs() {
  local id
  for id in "${job_ids[@]}"; do
    kill -- "-$id" 2>/dev/null || true
  done
  rm -f "${job_logs[@]}"
}
trap stop_jobs EXIT

# The command gets a core only while nothing else needs it, so it does not slow a test beside it.
run_when_idle() {
  chrt --idle 0 "$@"
}

create_venv() {
  [[ -x target/venv/bin/pip ]] || python3 -m venv target/venv
}

pip_install() {
  target/venv/bin/pip install --quiet --disable-pip-version-check "$@"
}

# uv unpacks PyTorch's CUDA libraries, without which it cannot be imported, once for both Pythons.
install_heavy_requirements() {
  pip_install uv
  uv pip install --quiet --python target/venv --requirement tools/requirements-all.txt
  if command -v micromamba >/dev/null; then
    [[ -x $NEWEST_PYTHON_PREFIX/bin/python ]] ||
      micromamba create --quiet --yes --prefix "$PWD/$NEWEST_PYTHON_PREFIX" \
        --override-channels --channel conda-forge "python=$NEWEST_PYTHON"
    uv pip install --quiet --python "$NEWEST_PYTHON_PREFIX" --requirement tools/requirements-torch.txt
  fi
}
