"""`python -m tests.shim [pytest's arguments]` runs the shim's tests under ASan and UBSan.

Python is started with the sanitizer's allocator, so every tensor has guarded edges.
"""

import os
import subprocess
import sys

libraries = [
    subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
    for name in ("libasan.so", "libstdc++.so")
]
os.environ["LD_PRELOAD"] = " ".join(libraries)
os.environ["ASAN_OPTIONS"] = (
    "detect_leaks=0:detect_stack_use_after_return=0:alloc_dealloc_mismatch=0"
    ":new_delete_type_mismatch=0:allocator_may_return_null=1:malloc_context_size=0"
)
# A report ends the process, so pytest must not hold back what is written to stderr.
command = [sys.executable, "-m", "pytest", "-m", "shim", "--capture=sys", *sys.argv[1:]]
os.execv(sys.executable, command)
