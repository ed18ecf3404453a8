"""Builds one wheel with cibuildwheel, and lets it into the wheelhouse once it passes the audit."""

import os
import signal
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from ci.files import put
from ci.host import toolchains
from ci.host.engine import Container
from ci.host.images import BuildImages
from ci.host.workshop import Workshop
from ci.matrix import Matrix, Target
from ci.wheel import audit, kernels, project, torch_builds
from ci.wheel.sources import Sources


@dataclass(frozen=True)
class Builder:
    matrix: Matrix
    sources: Sources
    images: BuildImages
    wheelhouse: Path

    def deliver(self, shop: Workshop, target: Target) -> str:
        # If this build fails, a wheel from older sources must not pass for its result.
        package, processor = target.distribution.package, target.distribution.processor
        for stale in self.wheelhouse.glob(
            f"{package}-*-{target.python_tag}-*_{processor.name}.whl"
        ):
            stale.unlink()

        wheel = self.wheel(shop, target)
        shop.log.progress("auditing")
        cuobjdump = toolchains.cuobjdump(shop.cache, shop.log, target.distribution.toolkit)
        audit.check(wheel, target, self.sources, cuobjdump)

        put(self.wheelhouse / wheel.name, wheel)
        return f"{wheel.name}, {wheel.stat().st_size / 1e6:.1f} MB"

    def wheel(self, shop: Workshop, target: Target) -> Path:
        """Returns the wheel from the cache, where it is built if any of its inputs is new."""
        container = self.images.container(shop, target)
        files = project.generate(self.sources, target)
        recipe = (
            files,
            kernels.recipe(self.sources, target.distribution.toolkit),
            container.image,
            toolchains.python_tool_pins(target.python),
            metadata.version("cibuildwheel"),
        )

        def fill(folder: Path) -> None:
            mounts = {**container.mounts, **self._provision(shop, target)}
            objects = shop.cache.entry("ccache", None, lambda _: None)
            equipped = Container(container.image, mounts, {project.CCACHE: objects})
            _run_cibuildwheel(shop, equipped, files, target, folder)

        (wheel,) = shop.cache.entry(f"wheel-{target.label}", recipe, fill).glob("*.whl")
        return wheel

    def _provision(self, shop: Workshop, target: Target) -> dict[str, Path]:
        toolkit, torch = target.distribution.toolkit, target.distribution.torch
        mounts = {
            **toolchains.host_tools(shop, toolkit),
            toolchains.PYTHON_TOOLS: toolchains.python_tools(shop.cache, shop.log, target.python),
        }
        if torch:
            mounts[project.TORCH] = torch_builds.headers(
                shop, self.matrix, torch.minor, toolkit.processor
            )
        mounts[project.KERNELS] = kernels.library(shop, self.images, self.sources, toolkit)
        return mounts


def _run_cibuildwheel(
    shop: Workshop, container: Container, files: Sources, target: Target, output: Path
) -> None:
    shop.log.progress(f"running cibuildwheel in {container.image}")
    # CIBW_ variables outrank pyproject.toml, and in GitHub Actions each wheel would add a summary.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("CIBW_", "GITHUB_"))}
    env["CIBW_CONTAINER_ENGINE"] = shop.engine.cibuildwheel_setting(container)
    env["CIBW_MANYLINUX_X86_64_IMAGE"] = container.image
    options = [f"--only={target.python_tag}-manylinux_x86_64", f"--output-dir={output}"]
    with shop.cache.scratch() as folder:
        files.write(folder)
        command = [sys.executable, "-m", "cibuildwheel", *options]
        shop.log.run(*command, env=env, cwd=folder, stop_with=signal.SIGINT)
