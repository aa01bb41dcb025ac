# shellcheck shell=bash
# Shared by the scripts that work on a checkout: where its build is, and what this machine lacks.
#   GRADWIRE_BUILD_DIR  the build folder (default: build/ in the checkout)
#   GRADWIRE_DATA       a folder with Fashion-MNIST's four files, in place of the Debian package

source "$(dirname "${BASH_SOURCE[0]}")/parts/basics.sh"
build=$(realpath -m -- "${GRADWIRE_BUILD_DIR:-$root/build}")
export GRADWIRE_BUILD_DIR=$build
# Tests run in other folders.
if [[ -n ${GRADWIRE_DATA:-} ]]; then GRADWIRE_DATA=$(realpath -m -- "$GRADWIRE_DATA"); fi

# Prints an entry of the build's CMake cache, or nothing.
cached() {
  [[ ! -f $build/CMakeCache.txt ]] || sed -n "s/^$1:[A-Z]*=//p" "$build/CMakeCache.txt"
}

# python_with MODULES: prints the first interpreter that can import them.
python_with() {
  local python
  for python in python3 /usr/bin/python3; do
    "$python" -c "import sys, $1; print(sys.executable)" 2>/dev/null && return
  done
  return 1
}

# has_modules PYTHON MODULE...: finds them without the seconds that importing PyTorch takes.
has_modules() {
  "$1" -c 'import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))' "${@:2}" 2>/dev/null
}

# shellcheck disable=SC2034 # The scripts read it.
torch_test_modules=(accelerate lightning pytest torch transformers)

has_compilers() { has_command "${CXX:-c++}" && has_command "${CC:-cc}"; }

# has_header HEADER [COMPILER]
has_header() {
  printf '#if !__has_include(<%s>)\n#error\n#endif\n' "$1" | "${2:-${CXX:-c++}}" -E -x c++ - &>/dev/null
}

has_library() { [[ $("${CXX:-c++}" "-print-file-name=lib$1.so" 2>/dev/null) == /* ]]; }

has_data() {
  local folder=${GRADWIRE_DATA:-/usr/share/datasets/fashion-mnist} file
  for file in {train,t10k}-{images-idx3,labels-idx1}-ubyte; do
    [[ -r $folder/$file.gz || -r $folder/$file ]] || return 1
  done
}

# missing_packages GROUP...: prints the Debian packages whose job nothing on this machine does.
missing_packages() {
  local group
  for group; do
    case $group in
      program)
        has_compilers || echo g++
        has_command cmake || echo cmake
        has_command ninja || echo ninja-build
        has_header mpi.h mpicxx || echo libopenmpi-dev
        has_command mpirun || echo openmpi-bin
        has_library openblas || echo libopenblas-dev
        has_header lapacke.h || echo liblapacke-dev
        has_header CLI/CLI.hpp || echo libcli11-dev
        has_header nlohmann/json.hpp || echo nlohmann-json3-dev
        has_header fmt/core.h || echo libfmt-dev
        has_header zlib.h || echo zlib1g-dev
        has_data || echo dataset-fashion-mnist
        ;;
      python) # pip fetches CMake and Ninja itself.
        has_compilers || echo g++
        python_with ensurepip >/dev/null || echo python3-venv
        ;;
      tests)
        has_header gtest/gtest.h || echo libgtest-dev
        has_header gmock/gmock.h || echo libgmock-dev
        python_with 'pytest, numpy' >/dev/null || printf '%s\n' python3-pytest python3-numpy
        ;;
      cluster) missing_cluster_packages ;;
      packaging)
        has_command git || echo git
        has_command pkg-config || echo pkgconf
        has_command dpkg-shlibdeps || echo dpkg-dev
        has_command file || echo file
        ;;
      properties) has_header rapidcheck.h || echo librapidcheck-dev ;;
      fuzz)
        has_command clang++-22 || echo clang-22
        has_header sanitizer/asan_interface.h clang++-22 || echo libclang-rt-22-dev
        has_header omp.h clang++-22 || echo libomp-22-dev
        ;;
      lint)
        has_command git || echo git
        has_command clang-format-22 || echo clang-format-22
        has_command clang-tidy-22 || echo clang-tidy-22
        has_command clang++-22 || echo clang-22
        has_header omp.h clang++-22 || echo libomp-22-dev
        has_command shellcheck || echo shellcheck
        python_with ensurepip >/dev/null || echo python3-venv
        ;;
      cache) has_command ccache || echo ccache ;;
      *) die "unknown group '$group'; see launch/setup --help" ;;
    esac
  done
}
