import pytest

from fusedopt.bench.step.workloads import WORKLOADS


@pytest.mark.parametrize(
    ("name", "tensors", "parameters"),
    [
        ("resnet50", 161, 25_557_032),
        ("lora-7b", 448, 19_988_480),
        ("gpt2", 148, 124_439_808),
        ("bert-large", 391, 335_141_888),
        ("llama-1b", 146, 1_235_814_400),
        ("flat-500m", 1, 500_000_000),
    ],
)
def test_workload_has_the_size_of_its_model(name, tensors, parameters):
    assert (len(WORKLOADS[name].shapes), WORKLOADS[name].parameters) == (tensors, parameters)
