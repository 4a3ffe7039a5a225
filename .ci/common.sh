# Sourced by aarch64, windows and oldest. Their installations persist between runs, outside the checkout.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

ci_cache=${FASTRNN_CI_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/fastrnn-ci}
mkdir -p "$ci_cache"

# install_debian_packages COMMAND PACKAGE...: install the packages unless COMMAND exists.
install_debian_packages() {
    command -v "$1" >/dev/null && return
    local sudo=()
    [ "$(id -u)" = 0 ] || sudo=(sudo)
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${@:2}" >/dev/null
}

# Unlike pip, uv resolves for another platform and for the lowest versions.
run_uv() {
    if [ ! -x "$ci_cache/tools/bin/uv" ]; then
        python3 -m venv "$ci_cache/tools"
        "$ci_cache/tools/bin/pip" install --quiet uv
    fi
    "$ci_cache/tools/bin/uv" --quiet "$@"
}

# install_once DIRECTORY FUNCTION: call FUNCTION on an empty DIRECTORY, unless an earlier call completed there.
install_once() {
    [ -e "$1/.installed" ] && return
    rm -rf "$1"
    "$2"
    touch "$1/.installed"
}

# Set python_arguments from the command line: a count of random configurations, or arguments for python.
parse_arguments() {
    if [[ "$*" =~ ^[0-9]+$ ]]; then
        python_arguments=(-m tests.configurations "$1")
    else
        python_arguments=("$@")
    fi
}
