# Sourced by the checks that are too slow for every commit. They keep their environment and their
# builds under build/, so that a second run compiles only what has changed.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export NUMR_JAX_CUDA=OFF PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1

python3 -m venv build/venv
source build/venv/bin/activate
mapfile -t requirements < <(python -c '
import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")')
pip install "${requirements[@]}" cmake ninja

# install_build NAME [pip options]: installs the package, unstripped and with its test extra.
install_build() {
  pip install ".[test]" --no-build-isolation -Cbuild-dir="build/$1" -Cinstall.strip=false "${@:2}"
}

# build_self_check NAME TARGET [CMake options]: builds tests/native in build/NAME.
build_self_check() {
  cmake -B "build/$1" -GNinja -DCMAKE_BUILD_TYPE=Release -DNUMR_JAX_SELF_CHECK=ON "${@:3}"
  cmake --build "build/$1" --target "$2"
}

instruction_sets() {
  python -c 'from numr_jax._library import SUPPORTED_INSTRUCTION_SETS as s; print(*s[::-1])'
}
