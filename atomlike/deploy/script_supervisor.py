"""The Bash with which a rendered script restarts and stops its processes, as `supervisor.py` does for `up`.

It is Bash, and not a call to atomlike, because under Slurm atomlike may exist only inside a container.
Kubernetes gets it unescaped, so it must hold neither `$$` nor `$(WORD)`.
"""

import math

from atomlike.deploy.dynamo import FOLDER_VARIABLE
from atomlike.deploy.layout import LAST_LINES
from atomlike.deploy.recipe import Recipe

_EXIT_S = 15  # what a server may need to exit after it has drained

_ASK_PROCESS = """\
ask_to_stop() {
  kill -TERM "$pid" && kill -CONT "$pid"
}
"""

_ASK_STEP = """\
# srun answers SIGTERM by killing its tasks, so the signal goes to the step, if that has started.
ask_to_stop() {
  local step
  step=$(squeue --noheader --steps --jobs="${SLURM_JOB_ID:-}" --format='%i %j' | grep " $name\\$")
  if [[ $step ]]; then scancel --signal=TERM "${step% *}"; else kill -TERM "$pid"; fi
}
"""

_IS_LISTENING = """\
# A server listens only once it is ready.
is_ready() {
  timeout 2 bash -c ': < "/dev/tcp/$0/$1"' "$host" "$port"
}
"""

_IS_HEALTHY = """\
# A worker of Dynamo's listens while it is still loading.
is_ready() {
  timeout 2 bash -c 'exec 3<> "/dev/tcp/$0/$1" && printf "GET /health HTTP/1.0\\r\\n\\r\\n" >&3 &&
    read -r _ code _ <&3 && ((code == 200))' "$host" "$port"
}
"""

_DISCOVERY_FOLDER = f"""\
# Dynamo's processes find each other in this folder.
{FOLDER_VARIABLE}=$(mktemp -d)
export {FOLDER_VARIABLE}
trap 'jobs -pr | xargs -r kill || true; wait; rm -r "${FOLDER_VARIABLE}"' EXIT"""

_SUPERVISE = f"""\
# ends_within SECONDS PID
ends_within() {{
  local tenths
  for ((tenths = $1 * 10; tenths > 0; tenths--)); do
    kill -0 "$2" 2> /dev/null || return 0
    sleep 0.1
  done
  return 1
}}

# Lets the process drain if it still runs. Then it kills the children that are left, which may hold ports
# or memory. The copy of the log ends once they have all gone.
clean_up() {{
  [[ $pid ]] || return 0
  if kill -0 "$pid" 2> /dev/null; then
    # A signal to the whole process group or service has reached the process already, and a second one
    # would cut its drain short. Such a signal also ends the watcher.
    sleep 0.1
    kill -0 "$watcher" 2> /dev/null && ask_to_stop
    ends_within "$stop_limit_s" "$pid"
  fi
  ends_within 2 "$copier"
  grep -lszxF "SUPERVISOR_FILES=$files" /proc/[0-9]*/environ | cut -d/ -f3 | xargs -r kill -KILL 2> /dev/null
  ends_within 60 "$copier"
  pid=
}}

# supervise NAME HOST PORT COMMAND...: runs the command, and restarts it whenever it ends.
supervise() {{
  name=$1 host=$2 port=$3 pid='' used=0 has_served='' stopping=''
  shift 3
  files=$(mktemp -d)
  mkfifo "$files/log" "$files/copy"
  set +e
  # The watcher stops this function if the script is killed.
  bash -c 'while sleep 1 && kill -0 "$PPID"; do kill -0 "$0" || kill "$PPID"; done' \\
    "$script_pid" &> /dev/null &
  watcher=$!
  trap 'trap "" HUP INT TERM; clean_up; jobs -pr | xargs -r kill; rm -r "$files"' EXIT
  while true; do
    trap 'stopping=1' HUP INT TERM # A process that is half started could not be cleaned up.
    (
      trap '' HUP INT TERM
      tail -n {LAST_LINES} "$files/copy" > "$files/last" &
      tee -p "$files/copy" < "$files/log"
      wait
    ) &
    copier=$!
    {{ env SUPERVISOR_FILES="$files" PYTHONUNBUFFERED=1 "$@" & }} > "$files/log" 2>&1
    pid=$! ready_at=''
    trap 'exit 143' HUP INT TERM
    [[ $stopping ]] && exit 143
    echo "$name started with pid $pid at $host:$port"
    # The time that a server spends loading earns it no restarts.
    while [[ ! $ready_at ]] && sleep 0.2 && kill -0 "$pid" 2> /dev/null; do
      is_ready 2> /dev/null && ready_at=$SECONDS has_served=1
    done
    wait "$pid"
    status=$?
    [[ $ready_at ]] && ((SECONDS - ready_at > reset_after_s)) && used=0
    clean_up
    [[ $status == 0 && ! $has_served ]] && exit 0 # Somebody stopped it while it was first loading.
    if ((used == restart_limit)); then
      echo "$name exited with status $status after $used restart(s); its last lines:" >&2
      sed 's/^/  /' "$files/last" >&2
      exit $((status || !restart_limit ? status : 1))
    fi
    delay=${{delays_s[used++]:-${{delays_s[-1]}}}}
    echo "$name exited with status $status; restart $used of $restart_limit in $delay s"
    sleep "$delay" &
    wait $!
  done
}}

script_pid=$BASHPID
trap 'jobs -pr | xargs -r kill || true; wait' EXIT"""


def stop_limit_s(recipe: Recipe) -> int:
    """Returns how long the recipe's slowest server may take to end after SIGTERM."""
    return math.ceil(max(recipe.server_config(name).drain_timeout for name in recipe.roles)) + _EXIT_S


def supervisor_lines(recipe: Recipe, *, slurm: bool = False) -> list[str]:
    """Returns the lines that define `supervise`, which a script runs in the background for each process."""
    # A script that stands for one server, or for one host's part, exits as a server does when it is stopped.
    stopped_status = 143 if recipe.routed and (slurm or recipe.needs_one_host) else 0
    restarts = recipe.restarts
    delays = dict.fromkeys(f"{restarts.delay_s(number):g}" for number in range(1, max(restarts.limit, 1) + 1))
    return [
        "",
        f"restart_limit={restarts.limit} reset_after_s={restarts.reset_after_s}",
        f"delays_s=({' '.join(delays)}) # The last delay is repeated.",
        f"stop_limit_s={stop_limit_s(recipe)}",
        "",
        _ASK_STEP if slurm else _ASK_PROCESS,
        _IS_HEALTHY if recipe.uses_dynamo else _IS_LISTENING,
        _SUPERVISE,
        *([_DISCOVERY_FOLDER] if recipe.discovers_by_folder else []),
        f"trap 'exit {stopped_status}' INT TERM",
    ]
