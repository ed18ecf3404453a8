"""The images that wheels are built and tried in."""

import configparser
import tarfile
from importlib import resources
from pathlib import Path

from ci import FactoryError
from ci.host import conda, toolchains
from ci.host.cache import digest
from ci.host.engine import Container
from ci.host.workshop import Workshop
from ci.matrix import Target

POLICIES = ("auto", "pypa", "local")

_PYPA_NAMES = {"2.17": "manylinux2014", "2.28": "manylinux_2_28"}
_SHELL = ("bash", "coreutils", "tar", "which", "libzlib")
# conda-forge's nearest to the C++ runtimes of CentOS 7 and AlmaLinux 8, the tags' reference systems
_LIBSTDCXX = {"2.17": "7", "2.28": "8"}
_LINKS = {"bin": "/usr/local/bin", "usr/bin": "/usr/local/bin", "usr/local/bin/sh": "bash"}
_HELPER_PYTHON = "/opt/python/cp39-cp39"  # cibuildwheel runs small scripts with it; any Python does


class BuildImages:
    """PyPA's images where they can be pulled, and otherwise local ones."""

    def __init__(self, policy: str) -> None:
        self._policy = policy

    def image(self, shop: Workshop, glibc: str) -> str:
        if self._policy != "local":
            try:
                return _pull(shop, glibc)
            except FactoryError:
                if self._policy == "pypa":
                    raise
                shop.log.progress("PyPA's image cannot be pulled, so this run uses a local image")
                self._policy = "local"
        return local(shop, glibc)

    def container(self, shop: Workshop, target: Target) -> Container:
        """An image that has the target's Python where cibuildwheel looks for it."""
        image = self.image(shop, target.distribution.glibc)
        if self._policy != "local":
            return Container(image)
        python = toolchains.python(shop, target.python)
        home = f"/opt/python/{target.python_tag}-{target.python_tag}"
        return Container(image, {home: python, _HELPER_PYTHON: python})


def pinned(glibc: str) -> str:
    """The image, by digest, that the installed cibuildwheel uses."""
    pins = configparser.ConfigParser(inline_comment_prefixes=["#"])
    file = resources.files("cibuildwheel") / "resources" / "pinned_docker_images.cfg"
    pins.read_string(file.read_text())
    return pins["x86_64"][_PYPA_NAMES[glibc]]


def local(shop: Workshop, glibc: str) -> str:
    """An image with that very glibc, an old libstdc++, a shell and no compiler."""
    system = (f"sysroot_linux-64 {glibc}.*", f"libstdcxx-ng {_LIBSTDCXX[glibc]}.*")
    image = f"localhost/fusedopt-glibc-{glibc}:{digest((system, _SHELL, _LINKS))}"
    if shop.engine.has_image(image):
        return image

    shop.log.progress(f"building the local image {image}")
    libraries = conda.environment(shop.cache, shop.log, f"glibc-{glibc}", *system)
    shell = conda.environment(shop.cache, shop.log, "shell", *_SHELL, mounted_at="/usr/local")
    with shop.cache.scratch() as scratch:
        _write_root(scratch / "root.tar", libraries, shell)
        path = "--change=ENV PATH=/usr/local/bin"
        shop.log.run(shop.engine.name, "import", path, scratch / "root.tar", image)
    return image


def _pull(shop: Workshop, glibc: str) -> str:
    image = pinned(glibc)
    if not shop.engine.has_image(image):
        shop.log.progress(f"pulling {image}")
        shop.log.run(shop.engine.name, "pull", image)
    return image


def _write_root(path: Path, libraries: Path, shell: Path) -> None:
    def owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    def describe(name: str, kind: bytes, link: str = "") -> tarfile.TarInfo:
        member = tarfile.TarInfo(name)
        member.type, member.linkname, member.mode = kind, link, 0o1777
        return member

    sysroot = libraries / "x86_64-conda-linux-gnu" / "sysroot"
    shared = [
        *(sysroot / "lib64").glob("*.so*"),
        libraries / "lib" / "libstdc++.so.6",
        shell / "lib" / "libgcc_s.so.1",
        shell / "lib" / "libz.so.1",
    ]
    with tarfile.open(path, "w") as root:
        for library in filter(Path.is_file, shared):
            root.add(library.resolve(), f"lib64/{library.name}", filter=owned_by_root)
        for folder in ("bin", "lib"):
            root.add(shell / folder, f"usr/local/{folder}", filter=owned_by_root)
        for name, destination in _LINKS.items():
            root.addfile(describe(name, tarfile.SYMTYPE, destination))
        root.addfile(describe("tmp", tarfile.DIRTYPE))
