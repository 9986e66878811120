#!/bin/sh
# Builds the core and the shim with "address" (and undefined) or "thread" sanitizers, in a copy of the tree, and tests them.
set -eu
case $1 in
  address) sanitizers=address,undefined runtime=libasan.so own_tests=tests/opinfo/test_slice.py ;;
  # TSan cannot start a thread in a forked child.
  thread) sanitizers=thread runtime=libtsan.so own_tests="--deselect tests/stress/test_briefly.py::test_loader_workers" ;;
  *) echo "usage: $0 address|thread" >&2 && exit 2 ;;
esac

tree=$PWD/build/sanitize-$1
mkdir -p "$tree"
git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents --preserve --update --target-directory "$tree"
cd "$tree"

# PyTorch and XLA are not instrumented, so the sanitizer cannot see how they order their own accesses.
export TSAN_OPTIONS="halt_on_error=1 ignore_noninstrumented_modules=1 die_after_fork=0 report_signal_unsafe=0 allocator_may_return_null=1"
export UBSAN_OPTIONS=print_stacktrace=1
make build test-c SANITIZERS=$sanitizers VENV="$VENV" JOBS="$JOBS" ARGS=

# Python frees little at exit, so leaks are left to the C tests. The C++ library must be there for exceptions to be seen.
ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
  LD_PRELOAD="$(cc -print-file-name=$runtime) $(c++ -print-file-name=libstdc++.so)" \
  "$VENV/bin/python" -m pytest --capture=sys tests/stress tests/fuzz tests/test_device_api.py tests/test_errors.py \
  tests/test_modes.py tests/test_profiler.py tests/test_recording.py tests/test_storage.py tests/test_compile.py \
  tests/test_disk_cache.py tests/test_distributed.py $own_tests
