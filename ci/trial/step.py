"""Installs each wheel by name beside its torch, and takes a step with each of its backends."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ci import FactoryError
from ci.host.workshop import Workshop
from ci.matrix import X86_64, Distribution, Matrix, Processor, Target
from ci.trial import interpreter, sandbox
from ci.trial.sandbox import InstalledTorch


@dataclass(frozen=True)
class TorchRequest:
    minor: str
    python: str
    index: str | None
    processor: Processor = X86_64


def plan(
    matrix: Matrix, targets: Sequence[Target], torch_index: str | None
) -> dict[Target, TorchRequest]:
    """Gives each target a torch, in an order that installs every torch once.

    `fusedopt` suits any torch, so it takes one that a chosen pair needs anyway: the oldest, which
    also runs on the oldest glibc.
    """

    def request(target: Target) -> TorchRequest:
        processor = target.distribution.processor
        chosen = [each.distribution for each in (target, *targets)]
        candidates = [
            each for each in (*chosen, *matrix.distributions) if each.processor == processor
        ]
        candidates += reversed(matrix.pairs())  # for a processor that has `fusedopt` alone
        pair = next(each for each in candidates if each.torch and target.python in each.pythons)
        assert pair.torch is not None
        exact = torch_index and not pair.is_on_pypi
        index = f"{torch_index}/{pair.torch.variant}" if exact else None
        return TorchRequest(pair.torch.minor, target.python, index, processor)

    requests = {target: request(target) for target in targets}
    order = list(dict.fromkeys(requests.values()))
    return dict(sorted(requests.items(), key=lambda item: order.index(item[1])))


class Stepper:
    """Keeps one torch on the disk at a time."""

    def __init__(self, matrix: Matrix, index: str, version: str, *, strict: bool) -> None:
        self._matrix, self._index, self._version, self._strict = matrix, index, version, strict
        self._current: tuple[TorchRequest, InstalledTorch] | None = None
        self._folders = ExitStack()

    def close(self) -> None:
        self._current = None
        self._folders.close()

    def step(self, shop: Workshop, target: Target, request: TorchRequest) -> str:
        distribution = target.distribution
        glibc = max(distribution.glibc, self._matrix.default_pair(request.minor).glibc)
        if not distribution.processor.is_native:
            glibc = max(glibc, interpreter.EMULATED_GLIBC)
        with sandbox.create(shop, self._torch(shop, request), glibc) as machine:
            shop.log.progress(f"pip install {distribution.name}, and steps")
            machine.install(self._index, f"{distribution.name}=={self._version}")
            strict = self._strict or request.index is not None
            bindings = check_info(distribution, machine.info(), strict=strict)
            for binding in bindings:
                report = machine.step(distribution.backends[binding])
                if report["modules"] != [f"{distribution.package}._{binding}"]:
                    raise FactoryError(f"the {binding} step ran on {report['modules']}")

        outcome = f"{' and '.join(bindings)} on torch {report['torch']}, glibc {report['glibc']}"
        if len(bindings) < len(distribution.backends):
            outcome += "; linked NOT STEPPED, as this torch has the other ABI (see --torch-index)"
        return outcome

    def _torch(self, shop: Workshop, request: TorchRequest) -> InstalledTorch:
        if self._current is None or self._current[0] != request:
            self.close()
            folder = self._folders.enter_context(shop.cache.scratch())
            torch = sandbox.install_torch(
                shop, folder, request.minor, request.python, request.index, request.processor
            )
            self._current = request, torch
        return self._current[1]


def check_info(distribution: Distribution, info: dict[str, Any], *, strict: bool) -> list[str]:
    """Holds what `info` says to the matrix, and returns the bindings that can be stepped.

    Unless `strict`, a default build that stands in for the pair's own may have another ABI.
    """
    reported = {backend["name"]: backend for backend in info["backends"]}
    toolkit, torch = distribution.toolkit, distribution.torch
    for name in distribution.backends.values():
        code = [reported.get(name, {}).get(key) for key in ("cuda", "archs", "ptx")]
        if code != [toolkit.cuda, toolkit.arch_names, toolkit.ptx_names]:
            raise FactoryError(f"info reports {code} for {name}, unlike the matrix")

    if info["torch"] is None:
        raise FactoryError("torch cannot be imported in the sandbox; the log has info's report")
    may_differ = torch and not (strict or torch.is_default)
    if torch and may_differ and info["torch"]["cxx11_abi"] != torch.cxx11_abi:
        return ["portable"]
    best = next(iter(distribution.backends.values()))
    if (info["backend"] or {}).get("name") != best:
        raise FactoryError(f"the loader passed {best} over: {reported[best]['reason']}")
    return list(distribution.backends)
