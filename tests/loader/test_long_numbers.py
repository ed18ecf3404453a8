"""Python refuses to convert thousands of digits, with an error that names no version."""

import pytest

from fusedopt._loader.device_code import DeviceCode
from fusedopt._loader.machine import Gpu, major_minor

DIGITS = "9" * 5000


@pytest.mark.parametrize("version", [f"{DIGITS}.0", f"12.{DIGITS}"], ids=["major", "minor"])
def test_such_a_version_is_refused_in_a_few_words(version):
    with pytest.raises(ValueError, match=r"^'.{40}' is not a version$"):
        major_minor(version)


def test_such_an_arch_suits_no_gpu_and_spoils_no_other():
    gpu = Gpu(0, "A10", (8, 6))
    assert not DeviceCode("12.6", (f"sm_{DIGITS}",)).is_native_on(gpu)
    assert DeviceCode("12.6", (f"sm_{DIGITS}", "sm_86")).is_native_on(gpu)
