"""An installed gesso, used from outside the checkout as its users and their programs would."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from support.command import ROOT, Gesso
from support.serving import MODELS, Server

PLANETS = "Mercury"


def output(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(build_dir, tmp_path_factory):
    """It is moved after the installation, as a tarball's tree would be."""
    if not (build_dir / "libgesso.so").exists():
        pytest.skip("a sanitized build is not installed")
    place = tmp_path_factory.mktemp("install")
    output("cmake", "--install", build_dir, "--prefix", place / "first")
    return (place / "first").rename(place / "moved")


def check_generates_and_serves(program, env):
    assert PLANETS in Gesso(program, env).run("generate", MODELS / "tiny-diffusion", "List the planets.").out
    with Server("tiny-diffusion", program=program, **env) as server:
        assert "<title>gesso" in server.get("/").text and server.get("/web/vendor/marked.js").status == 200


def test_the_program(gesso, prefix):
    check_generates_and_serves(prefix / "bin/gesso", gesso.env)
    version = output("pkg-config", "--modversion", prefix / "lib/pkgconfig/gesso.pc")
    assert output(prefix / "bin/gesso", "--version") == f"gesso {version}"


def test_no_library_is_taken_from_the_current_folder(build_dir, prefix, tmp_path):
    (tmp_path / "libjansson.so.4").write_text("not a library")
    for program in build_dir / "gesso", build_dir / "example_chat", prefix / "bin/gesso":
        assert "libjansson.so.4 => /" in output("ldd", program, cwd=tmp_path)


def test_the_libraries_export_the_header_and_nothing_else(prefix):
    declared = set(re.findall(r"^GESSO_API [^(;]*?(\w+)\(", (prefix / "include/gesso/gesso.h").read_text(), re.M))
    assert len(declared) > 10 and all(name.startswith("gesso_") for name in declared)
    for library, flag in [("libgesso.so", "--dynamic"), ("libgesso.a", "--extern-only")]:
        assert (
            set(re.findall(r" [A-Za-z] (\w+)", output("nm", flag, "--defined-only", prefix / "lib" / library)))
            == declared
        )


def test_the_c_example_through_pkg_config_and_cmake(prefix, tmp_path):
    examples, env = prefix / "share/doc/gesso/examples", os.environ | {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    for name, form in {"shared": [], "static": ["--static"]}.items():
        flags = output("pkg-config", "--cflags", "--libs", *form, "gesso", env=env).split()
        flags = ["-l:libgesso.a" if form and flag == "-lgesso" else flag for flag in flags]
        output("cc", examples / "chat.c", *flags, "-o", tmp_path / name)
    output("cmake", "-G", "Ninja", "-S", examples, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    output("cmake", "--build", tmp_path)
    for name in ["shared", "static", "chat", "chat_static"]:
        found = {"LD_LIBRARY_PATH": str(prefix / "lib")} if name == "shared" else {}
        assert PLANETS in output(tmp_path / name, MODELS / "tiny-gemma4", env=os.environ | found)


def test_the_python_example():
    with Server("tiny-diffusion") as server:
        assert PLANETS in output(sys.executable, ROOT / "examples/chat.py", server.url)


def test_the_manual_page_has_every_flag_of_the_help(gesso, prefix):
    page = (prefix / "share/man/man1/gesso.1").read_text().replace("\\-", "-").replace("\\&", "")
    verbs = re.findall(r"^  (\w+) ", gesso.run("--help").out, re.M)
    assert re.findall(r'^\.SS "gesso (\w+)', page, re.M) == verbs
    flags = {flag for verb in verbs for flag in re.findall(r"^  (--[\w-]+)", gesso.run(verb, "--help").out, re.M)}
    assert set(re.findall(r"^\\fB(--[\w-]+)", page, re.M)) == flags


@pytest.mark.parametrize("shell", ["bash", "fish"])
def test_completion(prefix, shell):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    scripts = {
        "bash": 'source share/bash-completion/completions/gesso; read -ra COMP_WORDS <<<"$LINE"; '
        'COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _gesso; printf "%s\\n" "${COMPREPLY[@]}"',
        "fish": "source share/fish/vendor_completions.d/gesso.fish; complete -C $LINE | cut -f 1",
    }
    lines = {"tr": ["train"], "serve --api": ["--api-key"], "train --method or": ["orpo"], "fit --device cu": ["cuda"]}
    for line, offers in lines.items():
        env = os.environ | {"LINE": f"gesso {line}", "PATH": f"{prefix}/bin:{os.environ['PATH']}"}
        assert output(shell, "-c", scripts[shell], cwd=prefix, env=env).split() == offers


def test_uninstalling_leaves_no_file_but_the_neighbours(prefix, tmp_path):
    copy = shutil.copytree(prefix, tmp_path / "copy", symlinks=True)
    (copy / "bin/other").touch()
    output("make", "-C", ROOT, "uninstall", f"DESTDIR={tmp_path}", "PREFIX=/copy")
    assert [path.name for path in copy.rglob("*") if not path.is_dir()] == ["other"]


@pytest.mark.slow
def test_the_packages(gesso, build_dir, tmp_path):
    output(ROOT / "scripts/install-packages.sh", "package")
    output("cpack", "--config", build_dir / "CPackConfig.cmake", "-B", tmp_path)
    (package,), (tarball,) = tmp_path.glob("gesso_*.deb"), tmp_path.glob("*.tar.gz")
    needs = output("dpkg-deb", "--field", package, "Depends")
    assert "libmicrohttpd" in needs and "cublas" not in needs
    output("dpkg-deb", "--extract", package, tmp_path / "deb")
    output("tar", "-xf", tarball, "--strip-components=1", f"--one-top-level={tmp_path}/tar")
    for tree in ["deb/usr", "tar"]:
        check_generates_and_serves(tmp_path / tree / "bin/gesso", gesso.env)
