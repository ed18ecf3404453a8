"""Every reader gives any tensor the same result, or the same refusal."""

import importlib
import importlib.util
import shutil
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fusedopt._compat import STORAGE_METHOD
from fusedopt._engine import Columns, Scheme, Update, rules, update
from fusedopt._engine.backend import admit, current_backend
from fusedopt._loader.backends import find_backends
from fusedopt._loader.loading import try_backend

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Of torch's, about prototypes.

ROLES = ["param", "grad", "exp_avg", "step"]
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64]
SETTINGS = rules.LION.settings(Scheme(rules.LION.keys))
NO_MEMORY = "has no memory; its storage has been freed or shrunk"
LAZY = "is a conjugated or negated view"
EXCHANGE = "__dlpack_c_exchange_api__"


def fresh_portable_reader(folder):
    """A copy of the module, which looks at torch anew."""
    usable = [each for each in find_backends() if not each.linked and not try_backend(each, ())]
    copy = shutil.copy(importlib.import_module(usable[0].module).__file__, folder)
    spec = importlib.util.spec_from_file_location(f"{folder.name}._portable", copy)
    reader = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(reader)
    return reader


@pytest.fixture(scope="module")
def readers(device, tmp_path_factory):
    """The one in use, the portable one, and that again as on a torch without the exchange."""
    admit([] if device == "cpu" else [0])
    portable = fresh_portable_reader(tmp_path_factory.mktemp("portable"))
    with mock.patch.object(torch.Tensor, EXCHANGE, None, create=True):
        asking = fresh_portable_reader(tmp_path_factory.mktemp("asking"))
    return [current_backend(), portable, asking]


def outcome(reader, tensors):
    """The refusals, or else the values after an update."""
    columns = [Columns(0, [0], {role: [tensor] for role, tensor in tensors.items()})]
    with mock.patch.object(update, "current_backend", return_value=reader):
        step = Update([0.25], [SETTINGS], columns=columns)
    if step.refusals:
        return [(key, fault) for _, key, fault in step.refusals]
    step.plan()
    step.run()
    return {role: tensor.tolist() for role, tensor in tensors.items()}


def around(tensor, role, shape, dtype, device):
    """Plain tensors in all the other roles."""
    shape, dtype = ((3,), torch.float32) if role == "step" else (shape, dtype)
    plain = {each: torch.ones(shape, dtype=dtype, device=device) for each in ROLES}
    return {**plain, "step": torch.zeros((), dtype=torch.float64, device=device), role: tensor}


@pytest.mark.needs_torch(2, 11)
@pytest.mark.parametrize("has_exchange", [True, False])
def test_the_portable_reader_uses_the_exchange_where_torch_has_it(
    tmp_path, monkeypatch, has_exchange
):
    asked = mock.Mock(wraps=torch.Tensor.data_ptr)
    monkeypatch.setattr(torch.Tensor, "data_ptr", asked)
    if not has_exchange:
        monkeypatch.setattr(torch.Tensor, EXCHANGE, None)
    tensors = around(torch.ones(2), "grad", (2,), torch.float32, "cpu")
    assert outcome(fresh_portable_reader(tmp_path), tensors)["param"] == [0.75, 0.75]
    assert asked.called != has_exchange


class View(NamedTuple):
    dtype: torch.dtype
    dims: list  # Each a size and a stride. No stride stands for the row-major one.
    offset: int
    spare_bytes: int  # In the storage, past the last element.
    lazy: str = ""

    def make(self, device):
        sizes = [size for size, _ in self.dims]
        usual = torch.empty(sizes).stride()
        strides = [own if given is None else given for (_, given), own in zip(self.dims, usual)]
        end = self.offset + 1 + sum(max(n - 1, 0) * stride for n, stride in zip(sizes, strides))
        base = (torch.arange(end, device=device) - 5.0).to(self.dtype)
        tensor = base.as_strided(sizes, strides, self.offset)
        if self.lazy:
            tensor = torch._neg_view(tensor) if self.lazy == "neg" else tensor.conj()
        size = max(0, end * base.element_size() + self.spare_bytes)
        getattr(base, STORAGE_METHOD)().resize_(size)
        return tensor


VIEWS = st.builds(
    View,
    st.sampled_from(FLOATS),
    st.lists(st.tuples(st.sampled_from([2, 1, 3, 0]), st.none() | st.integers(0, 12)), max_size=3),
    st.integers(0, 9),
    st.sampled_from([0, 0, 0, 1, 64, -1, -8, -10_000]),
    st.sampled_from(["", "", "", "", "neg", "conj"]),
)


@settings(max_examples=400)
@given(view=VIEWS, role=st.sampled_from(ROLES))
@example(view=View(torch.float32, [(4, None)], 0, 0, "neg"), role="grad")
@example(view=View(torch.float32, [(2, 1), (3, 7)], 5, -1), role="param")
@example(view=View(torch.float32, [], 1, -1), role="step")
def test_any_view_of_any_storage(readers, device, view, role):
    def run(reader, tensor):
        return outcome(reader, around(tensor, role, tensor.shape, view.dtype, device))

    first, *others = [run(reader, view.make(device)) for reader in readers]
    assert others == [first] * len(others)

    tensor = view.make(device)
    if tensor.is_neg() or tensor.is_conj():
        assert first == [(role, LAZY)]
    elif view.spare_bytes < 0 and tensor.numel():
        assert first == [(role, NO_MEMORY)]
    elif isinstance(first, dict):
        assert first == run(readers[0], tensor.contiguous().clone())
    else:
        assert role != "grad", "a gradient may have any strides"
        assert first[0][1] not in (LAZY, NO_MEMORY)


class Plain(torch.Tensor):
    pass


class Dispatching(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def leaked_from(transform, tensor):
    leaked = []
    transform(lambda inside: leaked.append(inside) or inside.sum())(tensor)
    return leaked[0]


def in_inference_mode(tensor):
    with torch.inference_mode():
        return tensor.clone()


# From a 2 x 2 matrix of float32, with whether the kernels can use the result.
KINDS = {
    "parameter": (torch.nn.Parameter, True),
    "subclass": (lambda x: x.as_subclass(Plain), True),
    "inference": (in_inference_mode, True),
    "copy on write": (lambda x: torch._lazy_clone(x), True),
    "dlpack": (lambda x: torch.from_dlpack(x), True),
    "number": (lambda x: 1.0, False),
    "dispatching": (lambda x: torch.Tensor._make_subclass(Dispatching, x), False),
    "meta": (lambda x: x.to("meta"), False),
    "negated meta": (lambda x: torch._neg_view(x.to("meta")), False),
    "negated integers": (lambda x: torch._neg_view(x.int()), False),
    "imaginary part": (lambda x: x.cfloat().conj().imag, False),
    "rebound to negated": (lambda x: setattr(x, "data", torch._neg_view(x)) or x, False),
    "coo": (lambda x: x.to_sparse(), False),
    "coo of integers": (lambda x: x.int().to_sparse(), False),
    "empty coo": (lambda x: x[:0].to_sparse(), False),
    "csr": (lambda x: x.to_sparse_csr(), False),
    "mkldnn": (lambda x: x.cpu().to_mkldnn(), False),
    "nested": (lambda x: torch.nested.nested_tensor(list(x)), False),
    "empty nested": (lambda x: torch.nested.nested_tensor(list(x[:, :0])), False),
    "jagged": (lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged), False),
    "quantized": (lambda x: torch.quantize_per_tensor(x, 1.0, 0, torch.qint8), False),
    "zero": (lambda x: torch._efficientzerotensor(x.shape, device=x.device), False),
    "view of zero": (lambda x: torch._efficientzerotensor((3, 2), device=x.device)[1:], False),
    "functional": (lambda x: torch._to_functional_tensor(x), False),
    "batched": (lambda x: leaked_from(torch.func.vmap, x[None]), False),
    "tracked": (lambda x: leaked_from(torch.func.grad, x), False),
}


@pytest.mark.parametrize("kind", KINDS)
def test_any_kind_of_tensor(readers, device, kind):
    make, is_usable = KINDS[kind]
    for role in ROLES[:3]:
        sources = [torch.ones(2, 2, device=device) for _ in readers]
        try:
            tensors = list(map(make, sources))
        except (AttributeError, RuntimeError) as error:
            pytest.skip(f"this torch cannot make one: {error}")
        first, *others = [
            outcome(reader, around(tensor, role, (2, 2), torch.float32, device))
            for reader, tensor in zip(readers, tensors)
        ]
        assert others == [first] * len(others)
        assert isinstance(first, dict) if is_usable else first[0][0] == role
        if kind == "copy on write":
            assert all((source == 1).all() for source in sources)


def test_any_dtype(readers, device):
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    accepted = set()
    for dtype in (each for each in dtypes if not str(each).startswith(("torch.q", "torch.bits"))):
        for role in ROLES:
            tensor = torch.zeros(16, dtype=torch.uint8, device=device).view(dtype)[:1]
            column = {each: [tensor] for each in ROLES[:3]} | {"step": [torch.zeros(0)]}
            plain = around(tensor, role, (1,), torch.float32, device)
            for tensors in (column, {key: [value] for key, value in plain.items()}):
                natives = [reader.Update([SETTINGS]) for reader in readers]
                for native in natives:
                    native.add_columns(0, [0], tensors, 0)
                first, *others = [native.refusals for native in natives]
                assert others == [first] * len(others), dtype
                if tensors is column and first[0][1] == "step":
                    accepted.add(dtype)
    assert accepted == {*FLOATS, torch.complex32, torch.complex128}
