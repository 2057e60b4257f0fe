"""Builds csrc/ once per instruction set. The package loads one of the libraries at import."""

import os
import platform
from pathlib import Path

from setuptools import Extension, setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi2", "-mprfchw"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86 = {"avx512": AVX512, "avx2": AVX2, "baseline": []}
TARGETS = {"x86_64": X86, "aarch64": {"neon": []}, "arm64": {"neon": []}}
FLAGS = [
    "-std=c++20",
    "-O3",
    "-g0",
    "-Wall",
    "-Wno-psabi",
    "-fno-math-errno",
    "-fno-wrapv",  # Python's own flags ask for -fwrapv, which keeps loops from being vectorised.
    "-fvisibility=hidden",
    "-DTORCH_TARGET_VERSION=0x020b000000000000",
]


class BuildEachTarget(BuildExtension):
    """Keeps the targets' object files apart, since they come from the same sources."""

    def build_extension(self, extension: Extension) -> None:
        shared = self.build_temp
        self.build_temp = os.path.join(shared, extension.name)
        try:
            super().build_extension(extension)
        finally:
            self.build_temp = shared


def libraries() -> list[Extension]:
    targets = TARGETS.get(platform.machine(), {"baseline": []})
    extra = os.environ.get("TLO_BUILD_FLAGS", "").split()
    if only := os.environ.get("TLO_BUILD_ISA"):
        targets = {name: targets[name] for name in only.split(",") if name != "none"}
    return [
        CppExtension(
            f"torch_lookup_ops._kernels_{name}",
            sources=sorted(map(str, Path("csrc").rglob("*.cpp"))),
            depends=sorted(map(str, Path("csrc").rglob("*.h"))),
            include_dirs=[str(Path("csrc").resolve())],
            extra_compile_args=[*FLAGS, *flags, *extra],
            extra_link_args=extra,
            py_limited_api=True,
        )
        for name, flags in targets.items()
    ]


setup(
    ext_modules=libraries(),
    cmdclass={"build_ext": BuildEachTarget},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
