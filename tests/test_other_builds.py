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
    "test_ops.py::test_every_op_matches_its_twin",
    "test_same_bits.py::test_tiny_models",
    "test_same_bits.py::test_tiny_models_wide_enough_to_gate_a_prompt_group_by_group",
    "test_experts.py::test_the_kernel_matches_its_plain_twin_and_ignores_the_batch",
    "test_adapters.py::test_the_fused_adapter_matches_peft_and_ignores_chunks",
]
# For pytest's -k. Emulation is slow, so it leaves out the widest matrices and all families but one.
SANITIZED = "not tiny_models or gemma2 or glm4 or qwen3_next"
EMULATED = "not 4304 and (not tiny_models or gemma2)"
ARM = ("neon", "neon_dotprod", "neon_i8mm")
SERVER_SOURCE = str(TESTS / "native/serve_calls.cpp")

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates x86 CPUs")


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
@pytest.mark.parametrize(
    "cpu, expected_isa", [("Nehalem", "portable"), ("SandyBridge", "portable"), ("Haswell", "avx2")]
)
def test_an_older_cpu_loads_the_library_and_multiplies(tmp_path, cpu, expected_isa):
    if expected_isa not in library.supported_isas():
        pytest.skip(f"this build has no {expected_isa} kernels")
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


def test_a_build_that_lacks_an_instruction_set_says_how_to_get_it(monkeypatch):
    built = library.supported_isas()
    monkeypatch.setattr(library, "cpu_isas", lambda: ("newer", *built))
    with pytest.warns(UserWarning, match=f"no newer kernels.*native_build.*slower {built[0]}"):
        assert library.supported_isas.__wrapped__() == built
    monkeypatch.setenv("LOWBIT_ISA", "newer")
    with pytest.raises(ValueError, match="no newer kernels.*native_build"):
        library.active_isa()


def needs(option, *programs):
    return lambda test: pytest.mark.skipif(
        f"not config.getoption('{option}')", reason=f"takes minutes; pass {option}"
    )(pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {programs}")(test))


def build(name, compiler, isas, *flags):
    """To save time, nothing is unrolled, and the object files are kept for the next run."""
    folder = native_build.ROOT / "build" / name
    quick = native_build.Build(folder, compiler, ("-O1", "-DLOWBIT_UNROLL=", "-w", *flags))
    return str(quick.library(folder / "liblowbit.so", isas))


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
@pytest.mark.slow(240)
def test_under_address_and_undefined_behaviour_sanitizers(pytestconfig):
    flags = ["-fopenmp", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    # The same checks as calls, which compile a third faster than inline ones.
    flags.append("--param=asan-instrumentation-with-call-threshold=0")
    isas = library.cpu_isas()
    if pytestconfig.getoption("--brief"):
        isas = isas[:1]
        flags.append("-fno-sanitize=null,alignment,pointer-overflow,object-size")
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        "LOWBIT_LIBRARY": build("sanitized", ["g++"], isas, *flags),
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
        "LOWBIT_TUNE_FOR_AMD": "1",
    }
    run_kernel_tests(environment, "-k", SANITIZED)


@needs("--run-builds", "setarch")
def test_the_barrier_and_the_pool_under_thread_sanitizer(tmp_path):
    """With our own pool, since the sanitizer cannot see how OpenMP's threads wait."""
    sources = [native_build.CSRC / name for name in ("team.cpp", "pool_own.cpp")]
    flags = "-std=c++17", "-O1", "-pthread", "-fsanitize=thread", f"-I{native_build.CSRC}"
    program = tmp_path / "race_team"
    subprocess.check_call(["g++", *flags, TESTS / "native/race_team.cpp", *sources, "-o", program])
    # The sanitizer needs fixed addresses on kernels that randomize many of their bits.
    result = subprocess.run(["setarch", "-R", program], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout, result.stderr) == (0, "0 wrong\n", "")


@needs("--run-builds")
@pytest.mark.skipif(not Path("/usr/include/simde").is_dir(), reason="needs libsimde-dev")
@pytest.mark.skipif("avx2" not in library.cpu_isas(), reason="the stand-ins use AVX2")
@pytest.mark.slow(450)
def test_vnni_and_amx_with_stand_ins_for_their_instructions():
    flags = "-fopenmp", "-DLOWBIT_EMULATE_X86", "-mavx2", "-mfma", "-mf16c", f"-I{TESTS / 'native'}"
    lacking = sorted({"amx"} | {"avx512_vnni", "avx_vnni"} - set(library.cpu_isas()))
    built = sorted({"avx512_vnni", *lacking})
    environment = {"LOWBIT_LIBRARY": build("emulated", ["g++"], built, *flags)}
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
@pytest.mark.slow(500)
def test_arm_with_and_without_each_extension(tmp_path):
    """Built without OpenMP, so that it also tests the thread pool of Windows and macOS."""
    compiler, server = "aarch64-linux-gnu-g++", str(tmp_path / "serve_calls")
    program = [server, build("arm", [compiler], ARM)]
    subprocess.check_call([compiler, "-O1", SERVER_SOURCE, "-o", server])
    qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"]
    for cpu, found, tested in [
        # The extensions change only the multiplies.
        ("cortex-a72", "neon", "neon and kernels_matrix"),
        ("neoverse-n1", "neon_dotprod neon", "dotprod and kernels_matrix"),
        ("max", "neon_i8mm neon_dotprod neon", "i8mm"),
    ]:
        assert subprocess.check_output([*qemu, cpu, *program], input="", text=True).strip() == found
        run_remotely([*qemu, cpu, *program], "-k", f"{tested} and {EMULATED}")


@needs("--run-cross-builds", "wine")
def test_the_windows_library_under_wine(tmp_path):
    compiler, server = native_build.own_compiler("win32", "win-amd64"), str(tmp_path / "serve.exe")
    native_build.Build(tmp_path, compiler).library(
        tmp_path / "liblowbit.dll", native_build.X86_ISAS
    )
    subprocess.check_call([*compiler, "-O1", "-w", SERVER_SOURCE, "-o", server])
    wine = {"WINEPREFIX": str(tmp_path / "wine"), "WINEDEBUG": "-all"}
    command = ["wine", server, f"Z:{tmp_path / 'liblowbit.dll'}"]
    run_remotely(command, "-k", "not tiny_models or gemma2", **wine)


@needs("--run-cross-builds")
def test_the_macos_library_builds():
    built = Path(
        build("macos", native_build.zig("aarch64-macos"), native_build.ARM_ISAS)
    ).read_bytes()
    assert built.startswith(b"\xcf\xfa\xed\xfe") and b"_lowbit_run" in built
