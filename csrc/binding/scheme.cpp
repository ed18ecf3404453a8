#include "binding/scheme.h"

namespace fusedopt {
namespace {

bool spells(pybind11::handle text, const char* name) {
  return PyUnicode_Check(text.ptr()) && PyUnicode_CompareWithASCIIString(text.ptr(), name) == 0;
}

DType dtype_named(pybind11::handle name) {
  for (size_t i = 0; i < std::size(kDTypeNames); ++i) {
    if (spells(name, kDTypeNames[i])) return DType(i);
  }
  throw pybind11::value_error("the kernels have no such dtype");
}

int copy_keys(pybind11::handle tuple, int most, PyObject** keys) {
  if (!PyTuple_Check(tuple.ptr()) || PyTuple_GET_SIZE(tuple.ptr()) > most) {
    throw pybind11::value_error("a scheme's keys must be a tuple that the table has room for");
  }
  const int count = int(PyTuple_GET_SIZE(tuple.ptr()));
  for (int i = 0; i < count; ++i) keys[i] = PyTuple_GET_ITEM(tuple.ptr(), i);
  return count;
}

}  // namespace

Scheme::Scheme(pybind11::handle scheme) {
  static PyObject* const param_key = PyUnicode_InternFromString("param");
  static PyObject* const grad_key = PyUnicode_InternFromString("grad");
  const auto fields = fields_of<SchemeFields>(scheme);
  keys[kParam] = param_key;
  keys[kGrad] = grad_key;
  if (!fields.count_key.is_none()) keys[kCount] = fields.count_key.ptr();
  if (!fields.average_key.is_none()) keys[kAverage] = fields.average_key.ptr();
  moment_arrays = uint8_t(copy_keys(fields.moment_keys, kMostMomentArrays, &keys[kFirstMoment]));
  if (!fields.moment_dtype.is_none()) moment_dtype = dtype_named(fields.moment_dtype);
  if (moment_dtype == DType::kInt8) {
    PyObject* block_keys[2];
    if (moment_arrays < 1 || moment_arrays > 2 ||
        copy_keys(fields.block_keys, 2, block_keys) != 2) {
      throw pybind11::value_error("8-bit moments are one or two, with headers and a length");
    }
    keys[kBlockHeaders] = block_keys[0];
    keys[kCodedLength] = block_keys[1];
  }
  float_keys = fields.float_keys.cast<pybind11::tuple>();
  widens = fields.widens.cast<bool>();
  on_host = fields.on_host.cast<bool>();
  stochastic_rounding = fields.stochastic_rounding.cast<bool>();

  const int extras = copy_keys(fields.weight_keys, kMostWeightKeys, &keys[kFirstExtra]);
  for (int role = kFirstExtra; role < kFirstExtra + extras; ++role) {
    bool is_known = false;
    for (size_t i = 0; i < extra_roles.size(); ++i) {
      if (!spells(keys[role], kExtraArrays[i].key)) continue;
      extra_roles[i] = Role(role);
      mirror = mirror || kExtraArrays[i].format == Weights::kMirror;
      is_known = true;
    }
    if (!is_known) throw pybind11::value_error("the kernels have no such format of weights");
  }
}

}  // namespace fusedopt
