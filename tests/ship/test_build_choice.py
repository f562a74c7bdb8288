"""Which GPUs a build is for, with stand-ins for nvidia-smi and nvcc."""

import subprocess

import pytest

from support.command import ROOT

NVCC = """#!/bin/sh
[ "$1" = --version ] && echo "Cuda compilation tools, release {version}, V{version}.1"
[ "$1" = --list-gpu-arch ] && printf 'compute_%s\\n' {known}
"""


class Machine:
    def __init__(self, folder):
        self.folder = folder
        project = f"cmake_minimum_required(VERSION 3.22)\nproject(choice NONE)\ninclude({ROOT}/cmake/cuda.cmake)\n"
        (folder / "CMakeLists.txt").write_text(project)

    def install(self, name, script):
        (self.folder / name).write_text(script)
        (self.folder / name).chmod(0o755)

    def configure(self, gpus, wanted="native"):
        self.install("nvidia-smi", f"#!/bin/sh\nprintf '%s\\n' {gpus}\n" if gpus else "#!/bin/sh\nexit 9\n")
        flags = [f"-DGESSO_CUDA_ARCHITECTURES={wanted}", "-DCMAKE_IGNORE_PATH=/usr/local/cuda/bin;/usr/bin;/bin"]
        flags += ["-DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF"]
        flags += ["-DCMAKE_MAKE_PROGRAM=/bin/true", "-G", "Unix Makefiles"]
        command = ["cmake", "-S", self.folder, "-B", self.folder / "build", *flags]
        env = {"PATH": f"{self.folder}:/usr/bin:/bin"}
        return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stderr.strip()


@pytest.mark.parametrize(
    ("gpus", "wanted", "said"),
    [
        ("", "native", "CPU only: nvidia-smi finds no GPU"),
        ("7.5", "native", "CPU only: the GPU's compute capability is under 8.0"),
        ("8.9 8.6", "native", "GPUs with sm_80"),
        ("9.0 7.5 12.0", "native", "GPUs with sm_90a, sm_120"),
        ("12.1", "native", "GPUs with sm_80"),  # this nvcc does not know it, so the driver compiles the PTX
        ("", "all", "GPUs with sm_80, sm_90a, sm_120"),
        ("8.9", "90a", "GPUs with sm_90a"),
    ],
)
def test_the_choice_is_said(tmp_path, gpus, wanted, said):
    machine = Machine(tmp_path)
    machine.install("nvcc", NVCC.format(version="12.8", known="80 86 89 90 100 120"))
    answer = machine.configure(gpus, wanted)
    assert answer.endswith(said) or ("CPU only" in said and said in answer)


def test_an_nvcc_that_comes_later_is_noticed(tmp_path):
    machine = Machine(tmp_path)
    assert "no nvcc 12.3 or later" in machine.configure("9.0")
    machine.install("nvcc", NVCC.format(version="11.5", known="80 86"))
    assert "no nvcc 12.3 or later" in machine.configure("9.0")
    machine.install("nvcc", NVCC.format(version="12.4", known="80 86 89 90"))
    assert machine.configure("9.0").endswith("GPUs with sm_90a")
