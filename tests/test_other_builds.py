"""The kernels on CPUs that this one is not, and under sanitizers."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import native_build
from lowbit_llm.formats import FORMATS, reference
from lowbit_llm.kernels import library, structs
from lowbit_llm.quantize.rounding import pack

TESTS = Path(__file__).parent
KERNEL_TESTS = [
    "test_kernels_matrix.py",
    "test_kernels_attention.py",
    "test_same_bits.py::test_tiny_models",
    "test_same_bits.py::test_tiny_models_wide_enough_to_gate_a_prompt_group_by_group",
    "test_experts.py::test_the_kernel_matches_its_plain_twin_and_ignores_the_batch",
    "test_adapters.py::test_the_fused_adapter_matches_peft_and_ignores_chunks",
]
# For pytest's -k. Emulation is slow, so it leaves out the widest matrices and all families but one.
SANITIZED = "not tiny_models or gemma2 or glm4 or qwen3_moe"
EMULATED = "not 4304 and (not tiny_models or gemma2)"
ARM = ("neon", "neon_dotprod", "neon_i8mm")
ALL_ISAS = [source.parent.name for source in native_build.SOURCES]
SERVER_SOURCE = str(TESTS / "native/serve_calls.cpp")

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates x86 CPUs")


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
@pytest.mark.parametrize(
    "cpu, expected_isa", [("Nehalem", "portable"), ("SandyBridge", "portable"), ("Haswell", "avx2")]
)
def test_an_older_cpu_loads_the_library_and_multiplies(tmp_path, cpu, expected_isa):
    weight, inputs = (
        pack([[torch.randn(40, 200)]], FORMATS["int4"], torch.rand(200) + 0.5),
        torch.randn(9, 200),
    )
    (tmp_path / "matrix").write_bytes(bytes(weight.to_struct()))
    (tmp_path / "weight").write_bytes(weight.data.numpy().tobytes())
    (tmp_path / "inputs").write_bytes(inputs.numpy().tobytes())
    script = TESTS / "native/multiply_without_torch.py"
    command = [
        "qemu-x86_64",
        "-cpu",
        cpu,
        sys.executable,
        "-S",
        script,
        library.library_path(),
        structs.__file__,
        tmp_path,
    ]
    assert subprocess.check_output(command, text=True).strip() == expected_isa
    assert (tmp_path / "output").read_bytes() == reference.linear(weight, inputs).numpy().tobytes()


def needs(option, *programs):
    return lambda test: pytest.mark.skipif(
        f"not config.getoption('{option}')", reason=f"takes minutes; pass {option}"
    )(pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {programs}")(test))


def build(compiler, output, isas, *flags):
    """To save time, nothing is unrolled, and instruction sets that will not run are left empty."""
    sources = []
    for source in native_build.SOURCES:
        isa = source.parent.name
        if source.name == "target.cpp" and isa not in isas:
            table = f"k{isa.title().replace('_', '')}Target"
            text = f'#include "{source.parents[2]}/target.h"\nconst Target {table}{{}};\n'
            (source := output.with_name(f"{isa}.cpp")).write_text(text)
        sources.append(source)
    native_build.build(compiler, output, ("-O1", "-DLOWBIT_UNROLL=", "-w", *flags), sources)
    return str(output)


def run_kernel_tests(environment, *arguments):
    command = [sys.executable, "-m", "pytest", "-qx", "--capture=sys", *KERNEL_TESTS, *arguments]
    result = subprocess.run(
        command, cwd=TESTS, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]


@pytest.mark.skipif("avx512_vnni" not in library.supported_isas(), reason="needs AVX-512 VNNI")
@pytest.mark.parametrize("for_amd", "01")
def test_both_tunings_of_avx512(for_amd):
    names = "every_stored_format or largest_sums or ignores_its_batch"
    run_kernel_tests({"LOWBIT_TUNE_FOR_AMD": for_amd}, "-k", f"avx512_vnni and ({names})")


@needs("--run-builds")
def test_under_address_and_undefined_behaviour_sanitizers(tmp_path, pytestconfig):
    flags = ["-fopenmp", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    # The same checks as calls, which compile a third faster than inline ones.
    flags.append("--param=asan-instrumentation-with-call-threshold=0")
    isas = supported = library.supported_isas()
    if pytestconfig.getoption("--brief"):
        isas = supported[:1]
        flags.append("-fno-sanitize=null,alignment,pointer-overflow,object-size")
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        "LOWBIT_LIBRARY": build(["g++"], tmp_path / "lib.so", isas, *flags),
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
        "LOWBIT_TUNE_FOR_AMD": "1",
    }
    not_built = "".join(f" and not {isa}" for isa in supported if isa not in isas)
    run_kernel_tests(environment, "-k", f"({SANITIZED}){not_built}")


@needs("--run-builds")
@pytest.mark.skipif(not Path("/usr/include/simde").is_dir(), reason="needs libsimde-dev")
@pytest.mark.skipif("avx2" not in library.supported_isas(), reason="the stand-ins use AVX2")
def test_vnni_and_amx_with_stand_ins_for_their_instructions(tmp_path):
    flags = "-fopenmp", "-DLOWBIT_EMULATE_X86", "-mavx2", "-mfma", "-mf16c", f"-I{TESTS / 'native'}"
    lacking = {"amx"} | {"avx512_vnni", "avx_vnni"} - set(library.supported_isas())
    environment = {"LOWBIT_LIBRARY": build(["g++"], tmp_path / "lib.so", lacking, *flags)}
    run_kernel_tests(environment, "-k", f"({' or '.join(lacking)}) and {EMULATED}")
    if "avx512_vnni" in lacking:
        for_intel = environment | {"LOWBIT_TUNE_FOR_AMD": "0"}
        run_kernel_tests(for_intel, "-k", "avx512_vnni and largest_sums")
    refused = subprocess.run(
        [sys.executable, "-m", "lowbit_llm", "info"],
        env=os.environ | environment | {"LOWBIT_EMULATE_REFUSAL": "1"},
        capture_output=True,
        text=True,
    )
    assert "Instruction set: avx512_vnni" in refused.stdout
    assert refused.stderr.count("refused amx") == 1


def run_remotely(command, *arguments, **environment):
    environment |= {"REMOTE_LIBRARY": json.dumps(command), "PYTHONPATH": str(TESTS)}
    run_kernel_tests(environment, "-p", "remote_library", *arguments)


@needs("--run-builds", "aarch64-linux-gnu-g++", "qemu-aarch64")
def test_arm_with_and_without_each_extension(tmp_path):
    """Built without OpenMP, so that it also tests the thread pool of Windows and macOS."""
    compiler, server = "aarch64-linux-gnu-g++", str(tmp_path / "serve_calls")
    program = [server, build([compiler], tmp_path / "liblowbit.so", ARM)]
    subprocess.check_call([compiler, "-O1", SERVER_SOURCE, "-o", server])
    qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"]
    for cpu, found, tested in [
        # The extensions change only the multiplies.
        ("cortex-a72", "neon portable", "neon and kernels_matrix"),
        ("neoverse-n1", "neon_dotprod neon portable", "dotprod and kernels_matrix"),
        ("max", "neon_i8mm neon_dotprod neon portable", "i8mm"),
    ]:
        assert subprocess.check_output([*qemu, cpu, *program], input="", text=True).strip() == found
        run_remotely([*qemu, cpu, *program], "-k", f"{tested} and {EMULATED}")


@needs("--run-cross-builds", "wine")
def test_the_windows_library_under_wine(tmp_path):
    compiler, server = native_build.own_compiler("win32", "win-amd64"), str(tmp_path / "serve.exe")
    native_build.build(compiler, tmp_path / "liblowbit.dll")
    subprocess.check_call([*compiler, "-O1", "-w", SERVER_SOURCE, "-o", server])
    wine = {"WINEPREFIX": str(tmp_path / "wine"), "WINEDEBUG": "-all"}
    command = ["wine", server, f"Z:{tmp_path / 'liblowbit.dll'}"]
    run_remotely(command, "-k", "not tiny_models or gemma2", **wine)


@needs("--run-cross-builds")
@pytest.mark.parametrize("target", ["aarch64-macos", "x86_64-macos"])
def test_the_macos_library_builds(tmp_path, target):
    built = Path(build(native_build.zig(target), tmp_path / "lib.dylib", ALL_ISAS)).read_bytes()
    assert built.startswith(b"\xcf\xfa\xed\xfe") and b"_lowbit_run_layers" in built
