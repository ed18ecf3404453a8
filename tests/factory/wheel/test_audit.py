"""Each rule of the audit meets a wheel that breaks it.

The modules are real shared libraries from the host's compiler. They hold no GPU code, so a stand-in
for cuobjdump lists names planted in them; trial_first_wheel.py uses the real one.
"""

import json
import subprocess
from dataclasses import replace

import pytest

from ci import FactoryError
from ci.wheel import audit, elf, torch_builds
from factory import wheels

PACKAGE = "fusedopt_cu118_torch21"
LINKED = f"{PACKAGE}/_linked.cpython-311-x86_64-linux-gnu.so"
PORTABLE = f"{PACKAGE}/_portable.cpython-311-x86_64-linux-gnu.so"
TAGS = ["cp311-cp311-manylinux_2_17_x86_64", "cp311-cp311-manylinux2014_x86_64"]
CODE = (
    " ".join(f"k.sm_{arch}.cubin" for arch in (60, 61, 70, 75, 80, 86, 89, 90))
    + " k.sm_60.ptx k.sm_90.ptx"
)
ABI = "_use_cxx11_abi_0"

# c10::detail::torchCheckFail(const char*, const char*, unsigned, const std::string&)
OLD_ABI_CALL = "_ZN3c106detail14torchCheckFailEPKcS2_jRKSs"
NEW_ABI_CALL = (
    "_ZN3c106detail14torchCheckFailEPKcS2_jRKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
)


@pytest.fixture(scope="module")
def compile_library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")

    def link(output, source, *flags):
        command = ["cc", "-shared", "-fPIC", "-nostdlib", "-o", output, *flags, "-xc", "-"]
        subprocess.run(command, input=source.encode(), cwd=folder, check=True)
        return (folder / output).read_bytes()

    def build(
        export="PyInit__linked", code=CODE, abi=ABI, call=None, needs=None, version=None, flags=()
    ):
        if needs:
            call = call or "borrowed"
            (folder / "versions").write_text(f"{version or ''} {{ global: *; }};")
            link(needs, f"void {call}(void) {{}}", "-Wl,--version-script=versions")
            flags = [*flags, "-Wl,--no-as-needed", "-L.", f"-l:{needs}"]
        body = f"void {call}(void); {call}();" if call else ""
        source = f'const char code[] = "{code} {abi}"; void {export}(void) {{ {body} }}'
        return link("module.so", source, *flags)

    return build


@pytest.fixture(scope="module")
def good(compile_library, sources):
    requires = [f"fusedopt=={sources.version}", "torch==2.1.*"]
    files = wheels.dist_info("fusedopt-cu118-torch21", sources.version, TAGS, requires)
    files[f"{PACKAGE}/__init__.py"] = b""
    files[LINKED] = compile_library(call=OLD_ABI_CALL, needs="libc10.so")
    files[PORTABLE] = compile_library("PyInit__portable", needs="libm.so.6", version="GLIBC_2.17")
    for binding, torch, abi in (("linked", "2.1.0+cu121", False), ("portable", None, None)):
        description = {
            "name": f"cu118-torch21-{binding}",
            "binding": binding,
            "module": f"{PACKAGE}._{binding}",
            "version": sources.version,
            "cuda": "11.8",
            "archs": ["sm_60", "sm_61", "sm_70", "sm_75", "sm_80", "sm_86", "sm_89", "sm_90"],
            "ptx": ["compute_60", "compute_90"],
            "torch": torch,
            "cxx11_abi": abi,
        }
        files[f"{PACKAGE}/{binding}.backend.json"] = json.dumps(description).encode()
    return files


@pytest.fixture
def findings(tmp_path, good, first_wheel, sources):
    cuobjdump = tmp_path / "cuobjdump"
    cuobjdump.write_text('#!/bin/sh\ngrep -aoE "k\\.sm_[0-9]+\\.[a-z]+" "$3"\n')
    cuobjdump.chmod(0o755)

    def audit_with(changes, *, name=None, after_recording=None, cut_to=None):
        files = {name: content for name, content in (good | changes).items() if content is not None}
        path = tmp_path / (name or first_wheel.filename(sources.version))
        wheels.write(path, files, after_recording)
        path.write_bytes(path.read_bytes()[:cut_to])
        try:
            audit.check(path, first_wheel, sources, cuobjdump)
        except FactoryError as error:
            return str(error).split("\n- ")[1:]
        return []

    return audit_with


def assert_only(findings, fragment):
    assert len(findings) == 1, findings
    assert fragment in findings[0]


def test_a_good_wheel_passes(findings):
    assert findings({}) == []


@pytest.mark.parametrize(
    ("module", "finding"),
    [
        (
            {"code": CODE.replace("k.sm_61.cubin", "")},
            "cuobjdump lists is [60, 70, 75, 80, 86, 89, 90]",
        ),
        ({"code": "none"}, "cuobjdump cannot list its GPU code"),
        ({"code": f"k.sm_52.cubin {CODE}"}, "cuobjdump lists is [52, 60,"),
        ({"code": CODE.replace("k.sm_90.ptx", "")}, "the PTX that cuobjdump lists is [60]"),
        ({"needs": "libm.so.6", "version": "GLIBC_2.27"}, "needs GLIBC_2.27, which a system"),
        ({"needs": "libm.so.6", "version": "GLIBC_ABI_DT_RELR"}, "needs GLIBC_ABI_DT_RELR"),
        ({"needs": "libgcc_s.so.1", "version": "GCC_12.0.0"}, "needs GCC_12.0.0"),
        ({"needs": "libc10.so", "version": "GLIBCXX_3.4.29"}, "GLIBCXX_3.4.29 of the system's"),
        ({"needs": "libcudart.so.11.0"}, "needs the library libcudart.so.11.0"),
        ({"needs": "libgomp.so.1"}, "needs the library libgomp.so.1"),
        ({"flags": ["-Wl,-rpath,$ORIGIN:/build/lib"]}, "build machine: '/build/lib'"),
        ({"flags": ["-Wl,--disable-new-dtags,-rpath,/build"]}, "build machine: '/build'"),
        ({"export": "PyInit__other"}, "does not export PyInit__linked"),
        ({"flags": ["-Wl,--defsym=cudaMalloc=PyInit__linked"]}, "exports cudaMalloc"),
        ({"call": "_ZNSt13runtime_errorD1Ev"}, "link libstdc++.a ahead of torch's libraries"),
        ({"call": "_ZdlPvm"}, "it imports _ZdlPvm"),
        ({"abi": "_use_cxx11_abi_1"}, "the ABI that it was compiled with is [1] and should be [0]"),
        ({"abi": ""}, "the ABI that it was compiled with is []"),
        ({"call": NEW_ABI_CALL}, "calls a torch built with _GLIBCXX_USE_CXX11_ABI=1"),
    ],
)
def test_a_faulty_module(findings, compile_library, module, finding):
    assert_only(findings({LINKED: compile_library(**module)}), finding)


def test_a_portable_module_may_not_link_torch(findings, compile_library):
    module = compile_library("PyInit__portable", needs="libc10.so")
    assert_only(findings({PORTABLE: module}), "portable backend: it needs the library libc10.so")


def test_a_module_for_another_processor(findings, good):
    aarch64 = good[LINKED][:18] + (183).to_bytes(2, "little") + good[LINKED][20:]
    assert_only(findings({LINKED: aarch64}), "its processor is 'EM_AARCH64'")


@pytest.mark.parametrize(
    ("ending", "old", "new", "finding"),
    [
        ("METADATA", "cu118", "cu121", "the name in METADATA is 'fusedopt-cu121-torch21'"),
        ("METADATA", "\nVersion: ", "\nVersion: 9", "the version in METADATA"),
        ("METADATA", "2.1.*", "2.10.*", "Requires-Dist"),
        ("METADATA", "fusedopt==", "fusedopt>=", "Requires-Dist"),
        ("METADATA", "torch==", "torch ?", "Requires-Dist"),
        ("WHEEL", "2_17", "2_28", "Tag in WHEEL"),
        ("linked.backend.json", '"sm_61", ', "", "`archs` in its description"),
        ("linked.backend.json", "compute_90", "compute_80", "`ptx`"),
        ("linked.backend.json", '"11.8"', '"12.1"', "`cuda`"),
        ("linked.backend.json", "2.1.0", "2.10.0", "`torch`"),
        ("linked.backend.json", "false", "true", "`cxx11_abi`"),
        ("linked.backend.json", "._linked", "._portable", "`module`"),
        ("portable.backend.json", "cu118-", "", "`name`"),
        ("portable.backend.json", '"version": "', '"version": "9', "`version`"),
        ("portable.backend.json", "{", "", "its description is not a JSON object"),
    ],
)
def test_metadata_that_disagrees(findings, good, ending, old, new, finding):
    (name,) = (name for name in good if name.endswith(ending))
    assert_only(findings({name: good[name].replace(old.encode(), new.encode())}), finding)


@pytest.mark.parametrize(
    ("name", "content", "finding"),
    [
        (PORTABLE, None, f"it lacks {PORTABLE}"),
        (PORTABLE, b"text", "its module is no shared library"),
        ("fusedopt/__init__.py", b"", "fusedopt/__init__.py is outside its package"),
        (f"{PACKAGE}/libcudart.so", b"\x7fELF", "belongs to none of its backends"),
        (f"{PACKAGE}/other.backend.json", b"{}", "belongs to none of its backends"),
    ],
)
def test_a_missing_or_stray_file(findings, name, content, finding):
    assert_only(findings({name: content}), finding)


def test_a_wheel_over_the_size_limit(findings):
    assert_only(findings({f"{PACKAGE}/ballast": bytes(25_000_000)}), "the limit is 25,000,000")


def test_a_renamed_wheel(findings, first_wheel, sources):
    name = replace(first_wheel, python="3.10").filename(sources.version)
    assert_only(findings({}, name=name), "its file name is")


@pytest.mark.parametrize("name", ["__init__.py", "added.py"])
def test_a_file_changed_after_the_build(findings, name):
    changed = {f"{PACKAGE}/{name}": b"pass"}
    assert_only(findings({}, after_recording=changed), f"{name} does not match RECORD")


def test_a_truncated_wheel(findings):
    assert_only(findings({}, cut_to=1000), "not a whole zip file")


def test_only_torch_symbols_witness_its_abi():
    assert elf.string_abis([OLD_ABI_CALL]) == {False}
    assert elf.string_abis([NEW_ABI_CALL, "_ZNKSs4sizeEv"]) == {True}


@pytest.mark.parametrize(
    ("cuda", "export", "platform", "message"),
    [
        ("12.4", OLD_ABI_CALL, "manylinux1", 'torch > 2.1 > default_cuda: .* has "12.4"'),
        ("12.1", NEW_ABI_CALL, "manylinux1", "torch > 2.1 > cxx11_abi: .* has true"),
        ("12.1", OLD_ABI_CALL, "manylinux_2_28", 'torch > 2.1 > glibc: .* has "2.28"'),
    ],
)
def test_a_release_is_held_to_torchs_own_wheel(
    tmp_path, shipped, compile_library, cuda, export, platform, message
):
    (tmp_path / "version.py").write_text(f"cuda: Optional[str] = '{cuda}'\n")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libc10.so").write_bytes(compile_library(export))
    name = f"torch-2.1.0-cp310-cp310-{platform}_x86_64.whl"
    with pytest.raises(FactoryError, match=message):
        torch_builds.check_facts(shipped, shipped.default_pair("2.1"), tmp_path, name)
