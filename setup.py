"""Builds the native libraries with ninja. The package's metadata is in pyproject.toml."""

import importlib.machinery
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = Path("csrc")
IN_PLACE_BUILDS = Path("build", f"in-place-{sys.implementation.cache_tag}")
CXX = shlex.split(os.environ.get("CXX", "c++"))
NVCC = os.environ.get("NVCC", "nvcc")
COMMON_FLAGS = ["-std=c++20", "-O3", "-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-Wall"]
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020b000000000000"

# Listed, and so linked, from the weakest up. Of several copies of a standard-library template the
# linker keeps the first, so a kernel never calls a copy that its processor cannot run.
AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi"]
INSTRUCTION_SETS = {
    "portable": [],
    "avx2": AVX2,
    "avx512": [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"],
}


def find_torch():
    """The folder of the user's torch, which pip's build isolation hides from sys.path."""
    search = [sysconfig.get_path("platlib"), *sys.path]
    spec = importlib.machinery.PathFinder.find_spec("torch", search)
    return Path(spec.origin).parent if spec and spec.origin else None


def torch_version():
    return runpy.run_path(str(find_torch() / "version.py"))


def sources(pattern):
    return sorted(path.as_posix() for path in CSRC.glob(pattern))


def per_instruction_set(pattern):
    machine = subprocess.check_output([*CXX, "-dumpmachine"], text=True)
    return {
        f"{src}.{name}": (src, [*CXX, *COMMON_FLAGS, f"-DCDK_ISA={name}", *INSTRUCTION_SETS[name]])
        for name in (INSTRUCTION_SETS if machine.startswith("x86_64") else ["portable"])
        for src in sources(pattern)
    }


def with_torch_headers():
    return [*CXX, *COMMON_FLAGS, STABLE_ABI, "-isystem", find_torch() / "include"]


def cpu_kernels_plan():
    """(source, compile command) by object name, and the link command."""
    objects = {
        src: (src, with_torch_headers()) for src in sources("common/*.cpp") + sources("*/op.cpp")
    }
    return objects | per_instruction_set("*/cpu.cpp") | per_instruction_set("conv/*.simd.cpp"), [
        *CXX,
        f"-L{find_torch() / 'lib'}",
        "-ltorch_cpu",
    ]


def cuda_architectures():
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST") or "7.5 8.0 8.6 8.9 9.0+PTX"
    for entry in listed.replace(";", " ").split():
        if not (found := re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)):
            sys.exit(
                f"TORCH_CUDA_ARCH_LIST: expected entries such as 8.0 or 9.0+PTX, got {entry!r}"
            )
        for kind in ("sm", "compute") if found[3] else ("sm",):
            yield f"-gencode=arch=compute_{found[1]}{found[2]},code={kind}_{found[1]}{found[2]}"


def cuda_kernels_plan():
    """A library of its own, because it cannot load beside a CPU-only torch."""
    nvcc = [
        NVCC,
        "-std=c++20",
        "-O3",
        "-Xcompiler=-fPIC,-fvisibility=hidden",
        *cuda_architectures(),
    ]
    objects = {src: (src, nvcc) for src in sources("*/cuda.cu")}
    for src in [src.replace("cuda.cu", "op.cpp") for src in objects]:
        objects[src] = src, [*with_torch_headers(), "-DCDK_CUDA", "-DUSE_CUDA"]
    return objects, [NVCC, f"-L{find_torch() / 'lib'}", "-ltorch_cpu", "-ltorch_cuda"]


def arrays_plan():
    import pybind11

    headers = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
    plain = [src for src in sources("arrays/*.cpp") if not src.endswith(".simd.cpp")]
    objects = {
        src: (src, [*CXX, *COMMON_FLAGS, *headers]) for src in [*plain, "csrc/common/system.cpp"]
    }
    late_binding = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    return objects | per_instruction_set("arrays/*.simd.cpp"), [*CXX, "-pthread", *late_binding]


def missing_compiler():
    # The flags and sources are for GCC and Clang, and MinGW's libraries cannot link to torch's.
    if sys.platform == "win32":
        return "the native libraries are not built on Windows, with any compiler, but are in WSL 2"
    return None if shutil.which(CXX[0]) else f"no C++ compiler ({CXX[0]}) was found at install time"


def missing_nvcc():
    if reason := missing_compiler():
        return reason
    if not shutil.which(NVCC):
        return "no nvcc was found at install time"
    ours = re.search(r"release (\d+)", subprocess.check_output([NVCC, "--version"], text=True))[1]
    theirs = torch_version()["cuda"] or "no"
    return (
        None if theirs.split(".")[0] == ours else f"nvcc has CUDA {ours}, and torch {theirs} CUDA"
    )


# name: (its build plan, a function that gives the reason to skip it or None)
LIBRARIES = {
    "_cpu_kernels": (cpu_kernels_plan, missing_compiler),
    "_arrays": (arrays_plan, missing_compiler),
    "_cuda_kernels": (cuda_kernels_plan, missing_nvcc),
}


def shell(words):
    return shlex.join(map(str, words)).replace("$", "$$")


class NinjaBuild(build_ext):
    """Skips a library whose compiler is absent and records why. A compile error is fatal."""

    def run(self):
        skipped = {name: why for name, (_, reason) in LIBRARIES.items() if (why := reason())}
        package = Path(self.get_ext_fullpath("cdkernels._cpu_kernels")).parent
        package.mkdir(parents=True, exist_ok=True)
        (package / "_skipped_builds.json").write_text(json.dumps(skipped))
        for name, why in skipped.items():
            self.warn(f"not building {name}: {why}")
            Path(self.get_ext_fullpath(f"cdkernels.{name}")).unlink(missing_ok=True)
        self.in_place = (
            self.inplace or self.editable_mode
        )  # setuptools clears `inplace` as it builds
        self.extensions = [e for e in self.extensions if e.name.split(".")[1] not in skipped]
        super().run()

    def build_extension(self, ext):
        import ninja

        name = ext.name.split(".")[1]
        objects, link = LIBRARIES[name][0]()
        # pip gives an editable install a temporary folder, and the next build would start anew.
        folder = Path(IN_PLACE_BUILDS if self.in_place else self.build_temp, name)
        folder.mkdir(parents=True, exist_ok=True)
        cxxflags, ldflags = (
            shlex.split(os.environ.get(key, "")) for key in ("CXXFLAGS", "LDFLAGS")
        )
        arguments = shell(link[1:] if link[0] == NVCC else link[len(CXX) :] + ldflags)
        linker = shell([NVCC] if link[0] == NVCC else CXX)
        with (folder / "build.ninja").open("w") as file:
            writer = ninja.Writer(file)
            compile_line = "$command_line -MMD -MF $out.d -c $in -o $out"
            writer.rule("compile", compile_line, depfile="$out.d", deps="gcc")
            writer.rule("link", f"{linker} -shared $in -o $out {arguments}")
            for stem, (source, command) in objects.items():
                line = shell([*command, f"-I{CSRC.resolve()}", *cxxflags * (command[0] != NVCC)])
                source = str(Path(source).resolve())
                writer.build(f"{stem}.o", "compile", source, variables={"command_line": line})
            writer.build("library.so", "link", [f"{stem}.o" for stem in objects])
        subprocess.run(
            [shutil.which("ninja", path=ninja.BIN_DIR) or "ninja", "-C", folder], check=True
        )
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(folder / "library.so", target)


if find_torch():
    installed = torch_version()["__version__"]
    if tuple(map(int, installed.split(".")[:2])) < (2, 11):
        sys.exit(
            f"cdkernels needs torch 2.11 or newer, and found {installed}. Upgrade torch first."
        )

setup(
    ext_modules=[Extension(f"cdkernels.{name}", sources=[]) for name in LIBRARIES],
    cmdclass={"build_ext": NinjaBuild},
    setup_requires=[] if find_torch() or missing_compiler() else ["torch>=2.11"],
)
