"""The kernels on CPUs that this one is not, and under sanitizers."""

import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from lowbit_llm.formats import FORMATS, reference
from lowbit_llm.kernels import library, structs
from lowbit_llm.quantize.rounding import pack

TESTS = Path(__file__).parent
KERNEL_TESTS = [
    "test_kernels_matrix.py",
    "test_kernels_attention.py",
    "test_same_bits.py::test_tiny_models",
    "test_experts.py::test_the_kernel_matches_its_plain_twin_and_ignores_the_batch",
]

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


@pytest.fixture
def build(request, tmp_path):
    if not request.config.getoption("--run-builds"):
        pytest.skip("takes minutes; pass --run-builds")

    def build_with(*flags):
        compiler = [
            "g++",
            "-std=c++17",
            "-O1",
            "-DLOWBIT_UNROLL=",
            "-fPIC",
            "-fopenmp",
            "-ffp-contract=off",
            "-w",
            "-Wno-psabi",
            *flags,
        ]
        sources = sorted((TESTS.parent / "lowbit_llm/kernels/csrc").rglob("*.cpp"))
        objects = [tmp_path / f"{source.parent.name}-{source.stem}.o" for source in sources]
        commands = [
            [*compiler, "-c", source, "-o", out]
            for source, out in zip(sources, objects, strict=True)
        ]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(subprocess.check_call, commands))
        subprocess.check_call([*compiler, "-shared", *objects, "-o", tmp_path / "liblowbit.so"])
        return {"LOWBIT_LIBRARY": str(tmp_path / "liblowbit.so")}

    return build_with


def run_kernel_tests(environment, *arguments):
    command = [sys.executable, "-m", "pytest", "-qx", "--capture=sys", *KERNEL_TESTS, *arguments]
    result = subprocess.run(
        command, cwd=TESTS, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]


def test_under_address_and_undefined_behaviour_sanitizers(build):
    environment = build("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment |= {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    run_kernel_tests(environment, "-k", "not tiny_models or llama or gemma2 or glm4 or qwen3")


@pytest.mark.skipif(not Path("/usr/include/simde").is_dir(), reason="needs libsimde-dev")
@pytest.mark.skipif("avx2" not in library.supported_isas(), reason="the stand-ins use AVX2")
def test_vnni_kernels_with_stand_ins_for_their_instructions(build):
    environment = build(
        "-DLOWBIT_EMULATE_X86", "-mavx2", "-mfma", "-mf16c", f"-I{TESTS / 'native'}"
    )
    run_kernel_tests(environment, "-k", "vnni")
