"""python -m fusedopt.deepspeed enable | disable | status"""

import runpy
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from .._hooks import Switch, command
from ._hook import HOOK
from ._recognition import contracts_of, objection


def main() -> int:
    description = "Makes DeepSpeed use fusedopt's kernels in this Python environment."
    return command.run(HOOK, description, _show_ops)


def _show_ops() -> None:
    spec = find_spec("deepspeed")
    try:
        version = metadata.version("deepspeed")
    except metadata.PackageNotFoundError:
        version = None
    if not (spec and spec.origin and version):
        print("DeepSpeed is not installed.")
        return
    print(f"DeepSpeed {version}")
    is_forced = HOOK.switch() is Switch.FORCE
    unknown = "served by force" if is_forced else "not recognized"
    package = Path(spec.origin).parent
    is_for_rocm = _is_for_rocm()
    served = set()
    for contract in contracts_of(package, version):
        if contract.on_gpu and is_for_rocm:
            print(f"  {contract.op}: not served on AMD's GPUs")
            continue
        if contract.needs and contract.needs not in served:
            print(f"  {contract.op}: not served; it goes with {contract.needs}")
            continue
        reason = objection(contract, package, version)
        print(f"  {contract.op}: {f'{unknown}; {reason}' if reason else 'served'}")
        if is_forced or not reason:
            served.add(contract.op)


def _is_for_rocm() -> bool:
    """Importing torch would take seconds, and can fail while an image is being built."""
    spec = find_spec("torch")
    file = spec and spec.origin and Path(spec.origin).with_name("version.py")
    return bool(file and runpy.run_path(str(file)).get("hip"))


if __name__ == "__main__":
    sys.exit(main())
